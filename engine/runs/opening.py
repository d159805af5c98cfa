"""A run as the commands open it again."""

import json
from collections.abc import Sequence

from forktune.data.errors import InputError
from forktune.data.log import log
from forktune.engine.config import Config
from forktune.engine.config.loading import is_under
from forktune.engine.runs import provenance
from forktune.engine.runs.folder import RunFolder


def open_finished(path: str, overrides: Sequence[str] = (), allowed: Sequence[str] = ()) -> tuple[RunFolder, Config]:
    """Return a finished run's folder and config. `overrides` may set the `allowed` keys, and those under them."""
    folder = RunFolder(path)
    if folder.path.name == "final" and (folder.path.parent / "run.json").exists():
        folder = RunFolder(folder.path.parent)
    named_reference = folder.config().model.reference is not None
    if not folder.final.exists():
        raise InputError(f"{folder.path} has not finished. Run its training command again, which resumes it.")
    if folder.was_extended:
        log.warning(
            f"This uses the model of step {folder.final_step}, where the run last finished. It was then extended, and "
            f"stopped after step {folder.last_logged_step}. For the later weights, resume it to its end."
        )
    # These names work from any directory, unlike those in the config.
    record = provenance.read(folder.final)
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
    return folder, config
