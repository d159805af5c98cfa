"""Write a run's tuned model, merged, with its processor and a model card. transformers alone loads it."""

import sys
from pathlib import Path

from forktune.data.errors import InputError
from forktune.data.log import log
from forktune.data.storage import atomic_folder, is_absent_or_empty
from forktune.engine.commands import parsing
from forktune.engine.report.card import model_card
from forktune.engine.runs.damage import explaining_damage
from forktune.engine.runs.opening import make_ready, open_run


def main(arguments: parsing.Arguments = None) -> None:
    parser = parsing.parser("export", __doc__)
    parser.add_argument("run", help=parsing.RUN_HELP)
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16"), default="float32", help="bfloat16 halves the size, and rounds"
    )
    parsing.add_trust_code(parser)
    given = parser.parse_args(arguments)
    saved, config = open_run(given.run)
    if not is_absent_or_empty(given.out):
        raise InputError(f"{given.out} exists already and is not an empty folder. Name a new one.")
    make_ready(saved, config, given.trust_code)
    from forktune.engine.runs.ancestry import original_model
    from forktune.engine.runs.interruptions import explaining_a_full_disk
    from forktune.models import families
    from forktune.models.io import locate
    from forktune.models.io.export import export

    out = given.out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    with explaining_damage(saved.model), explaining_a_full_disk(), atomic_folder(out, last="config.json") as draft:
        location = locate.find(str(saved.model), trust_remote_code=config.model.trust_remote_code)
        original = original_model(location, config.model.revision)
        exported = export(location, original, draft, given.dtype, saved.folder.render_options(config))
        card = model_card(saved, out.name, families.takes_media(location.config()), *exported)
        (draft / "README.md").write_text(card, encoding="utf-8")
    log.info(f"Wrote the model of step {saved.step} to {given.out}.")


if __name__ == "__main__":
    sys.exit(parsing.exit_status(main))
