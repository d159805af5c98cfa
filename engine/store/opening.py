"""A run as the commands open it again."""

import json
from collections.abc import Sequence

from forktune.data.errors import InputError
from forktune.data.log import log
from forktune.engine.config import Config
from forktune.engine.config.loading import is_under
from forktune.engine.store import consent, provenance
from forktune.engine.store.saved_step import SavedStep, step_at


def open_run(path: str, overrides: Sequence[str] = (), allowed: Sequence[str] = ()) -> tuple[SavedStep, Config]:
    """Return the step that a path stands for, and its run's config. `overrides` may set what is under `allowed`."""
    saved = step_at(path)
    if saved is None:
        raise InputError(f"{path} is not a run's folder. Give the output_dir of a run, or one of its checkpoints.")
    folder = saved.folder
    named_reference = folder.config().model.reference is not None
    if saved.is_final and folder.was_extended:
        log.warning(
            f"This uses the model of step {saved.step}, where the run last finished. It was then extended, and "
            f"stopped after step {folder.last_logged_step}. For the later weights, name one of {folder.checkpoints}."
        )
    elif not saved.is_final:
        log.info(f"This uses the checkpoint of step {saved.step}.")
    # These names work from any directory, unlike those in the config.
    record = provenance.read(folder.final) if saved.is_final else folder.record.origin
    if not record:
        raise InputError(f"{folder.final} is incomplete, as it has no forktune.json. Copy the run again.")
    model_overrides = [f"model.name={json.dumps(record['start'])}"]
    if named_reference:
        model_overrides.append(f"model.reference={json.dumps(record['reference'])}")
    if folder.config().rollout.server is not None:  # the server is only for training, and is probably gone
        model_overrides.append("rollout.server=null")
    config = folder.config([*model_overrides, *overrides])
    if config.rollout.server is not None:
        raise InputError("override: rollout.server: only training samples from a server. Remove it.")
    for override in overrides:
        key, _, _ = override.partition("=")
        if not is_under(key, allowed):
            raise InputError(f"override: {key}: this command would ignore it. It reads {', '.join(allowed)}.")
    return saved, config


def make_ready(
    saved: SavedStep, config: Config, trusts_code: bool, plugin_overrides: Sequence[str] | None = None
) -> None:
    """Ask before any of the run's code runs, and then see that the step has a model."""
    consent.require(saved, config, trusts_code, plugin_overrides)
    if not saved.is_final:
        saved.make_model(config.model.trust_remote_code, config.model.name)
        consent.remember_model(saved, config)
