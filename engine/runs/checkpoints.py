"""Checkpoints: the trained weights, the optimizer and the loop's state, whole or absent.

    step-N/state.json              the format version, the step, the method's state, and the other files' digests
    step-N/weights.safetensors     trained parameters by name, unsharded, so that any number of ranks can read them
    step-N/optimizer.safetensors   "<parameter name>/<slot>"

No random state is stored, because all randomness is drawn from the seed, the step and the row.
"""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from forktune.data.errors import InputError
from forktune.data.storage import atomic, digest, file_digest, remove
from forktune.engine.console import log
from forktune.engine.errors import RunFailure
from forktune.engine.training.updater import Updater
from forktune.models import placement

FORMAT = 1
_WEIGHTS, _OPTIMIZER, _STATE = "weights.safetensors", "optimizer.safetensors", "state.json"


def save(root: Path, updater: Updater, state: dict[str, Any], keep: int) -> None:
    """Every rank calls this. `state` has the step and anything else that JSON can hold."""
    is_main = updater.cluster.is_main
    slots = [
        (f"{name}/{slot}", value)
        for name, parameter in updater.parameters.items()
        for slot, value in updater.optimizer.state.get(parameter, {}).items()
        if value is not None
    ]
    files = {
        _WEIGHTS: placement.gathered(updater.parameters.items(), is_main),
        _OPTIMIZER: placement.gathered(slots, is_main),
    }
    if not is_main:
        return
    root.mkdir(exist_ok=True)
    with atomic(root / f"step-{state['step']}", durable=True) as draft:
        draft.mkdir()
        for name, tensors in files.items():
            save_file({key: value.contiguous() for key, value in tensors.items()}, draft / name)
        record = {"format": FORMAT, **state, "digests": {name: file_digest(draft / name) for name in files}}
        (draft / _STATE).write_text(json.dumps({**record, "checksum": digest(record)}, indent=2), encoding="utf-8")
    for old in [folder for folder in _newest_first(root) if _step(folder) <= state["step"]][keep:]:
        remove(old.rename(old.with_name(f".{old.name}.partial")))  # renamed first, so it is never seen half removed


def latest(root: Path) -> tuple[Path, dict[str, Any]] | None:
    """Return the newest undamaged checkpoint and its state, or None if none was ever saved."""
    folders = _newest_first(root)
    for folder in folders:
        try:
            record = json.loads((folder / _STATE).read_text(encoding="utf-8"))
            version, checksum = record["format"], record.pop("checksum", None)
            whole = version > FORMAT or (
                checksum == digest(record)
                and all(file_digest(folder / name) == expected for name, expected in record["digests"].items())
            )
        except (OSError, ValueError, KeyError, TypeError):
            whole = False
        if whole and version > FORMAT:
            raise InputError(f"{folder} has format {version}, and this version reads up to {FORMAT}. Upgrade Forktune.")
        if whole:
            return folder, record
        log.warning(f"{folder} is damaged, and is passed over.")
    if folders:
        raise RunFailure(f"Every checkpoint in {root} is damaged. Restore one, or choose a new output_dir.")
    return None


@torch.no_grad()
def restore(folder: Path, updater: Updater) -> None:
    parameters = updater.parameters
    with safe_open(folder / _WEIGHTS, "pt") as weights:
        if different := set(weights.keys()) ^ parameters.keys():
            raise InputError(f"{folder} does not fit this model, at {min(different)}. Choose a new output_dir.")
        for name, parameter in parameters.items():
            parameter.copy_(placement.laid_out_like(weights.get_tensor(name), parameter))
    with safe_open(folder / _OPTIMIZER, "pt") as slots:
        for key in slots.keys():  # noqa: SIM118 (this is no dict)
            name, _, slot = key.rpartition("/")
            parameter, value = parameters[name], slots.get_tensor(key)
            value = (
                value.to(parameter.device, copy=True) if slot == "step" else placement.laid_out_like(value, parameter)
            )
            updater.optimizer.state[parameter][slot] = value


def _step(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def _newest_first(root: Path) -> list[Path]:
    return sorted((path for path in root.glob("step-*") if path.name[5:].isdecimal()), key=_step, reverse=True)
