"""Write a run's tuned model, merged, with its processor, a model card and a Modelfile, and perhaps upload it."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from forktune.data.errors import InputError
from forktune.data.log import log
from forktune.data.storage import atomic_new, is_absent_or_empty
from forktune.engine.commands import parsing
from forktune.engine.config import Config
from forktune.engine.errors import Stopped
from forktune.engine.store.opening import explaining_damage, make_ready, open_run
from forktune.engine.store.pins import Pins
from forktune.engine.store.saved_step import SavedStep, find_model


def main(arguments: parsing.Arguments = None) -> None:
    parser = parsing.parser("export", __doc__)
    parser.add_argument("run", help=parsing.RUN_HELP)
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parsing.add_overrides(parser)
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16"), default="float32", help="bfloat16 halves the size, and rounds"
    )
    parser.add_argument("--push-to-hub", metavar="REPO", help="also upload it, to a private repository")
    parser.add_argument("--public", action="store_true", help="make that repository public")
    parsing.add_trust_code(parser)
    given = parser.parse_intermixed_args(arguments)
    if given.public and not given.push_to_hub:
        raise InputError("--public goes with --push-to-hub REPO.")
    saved, config = open_run(given.run, given.overrides, ["model.name"])
    if given.overrides and saved.is_final:
        raise InputError("override: model.name: this is for a checkpoint whose starting model has moved. Remove it.")
    if not is_absent_or_empty(given.out):
        raise InputError(f"{given.out} exists already and is not an empty folder. Name a new one.")
    make_ready(saved, config, given.trust_code)
    from forktune.engine.commands import uploading
    from forktune.engine.interruptions import explaining_a_full_disk

    repo = given.push_to_hub and uploading.checked_repo(given.push_to_hub, given.public)
    out = given.out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    with (
        _unwinding_on_sigterm(),
        explaining_damage(saved),
        explaining_a_full_disk(),
        atomic_new(out, last="config.json") as draft,
    ):
        _write(saved, config, draft, repo or out.name, given.dtype)
    log.info(f"Wrote the model of step {saved.step} to {given.out}.")
    if repo:
        uploading.upload(given.out, repo, given.public, saved.step)


def _write(saved: SavedStep, config: Config, folder: Path, name: str, dtype: str) -> None:
    import torch

    from forktune.engine.reports.card import model_card
    from forktune.engine.store.opened_model import original_model, trained_dtype
    from forktune.models.io.export import export, ready_to_generate
    from forktune.models.io.modelfile import modelfile

    location = find_model(str(saved.model), trust_remote_code=config.model.trust_remote_code)
    original = original_model(location, config.model.revision, Pins.of(saved.folder).commits)
    trained_in = getattr(torch, trained_dtype(saved.folder))
    options = saved.folder.render_options(config)
    model, renderer = ready_to_generate(location, options, config.model.quantize, trained_in)
    exported = export(model.to(getattr(torch, dtype)), renderer, location, original, folder)
    if config.spec.head != "reward" and not renderer.placeholders and not renderer.transcribes:
        text, limits = modelfile(renderer, model.generation_config, config.data.system, config.rollout.stop)
        (folder / "Modelfile").write_text(text, encoding="utf-8")
        for limit in limits:
            log.info(limit)
    card = model_card(saved, name, location.config(), *exported)
    (folder / "README.md").write_text(card, encoding="utf-8")


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Python would end at once, and leave a draft as large as the model."""

    def stop(number: int, frame: object) -> None:
        raise Stopped(number, "Stopped.")

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, stop))
        yield


if __name__ == "__main__":
    sys.exit(parsing.exit_status(main))
