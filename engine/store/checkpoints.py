"""Checkpoints: the trained weights, the optimizer and the loop's state, whole or absent.

    step-N/state.json              the format, the step, the method's state, and the other files' digests
    step-N/weights.safetensors     format 1: the trained parameters by name
    step-N/optimizer.safetensors   format 1: "<parameter name>/<slot>"
    step-N/shard-*.safetensors     format 2, of a sharded run: each rank's parts of the same tensors

Any number of ranks can read either format. No random state is stored, because all randomness is drawn from the seed,
the step and the row.
"""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock
from safetensors.torch import save_file
from torch import Tensor

from forktune.data import progress
from forktune.data.errors import InputError
from forktune.data.log import log
from forktune.data.storage import atomic, digest, remove, stream_digest
from forktune.engine.distributed.process_group import ProcessGroup
from forktune.engine.distributed.updater import Updater
from forktune.engine.errors import RunFailure
from forktune.engine.store import shards
from forktune.engine.store.folder import saved_steps

_WHOLE_FORMAT = 1
_SHARDED_FORMAT = 2
_NEWEST_FORMAT = _SHARDED_FORMAT
_WEIGHTS = "weights.safetensors"
_OPTIMIZER = "optimizer.safetensors"
# A file that only cannot be read now, as for its permissions, is no reason to go back to an earlier step.
_MISSING = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_STATE = "state.json"


class Checkpoint(NamedTuple):
    folder: Path
    state: dict[str, Any]


class Retention(NamedTuple):
    """The checkpoints that a new one leaves in place."""

    newest: int  # so many, the new one included
    best_step: int | None = None


def save_whole(root: Path, updater: Updater, state: dict[str, Any], keep: Retention) -> None:
    """One rank is enough for this, and any will do. `state` has the step and anything else that JSON can hold."""
    root.mkdir(exist_ok=True)
    folder = root / f"step-{state['step']}"
    has_peers = updater.processes.size > 1  # after a failure, each of them comes to save the same step
    with FileLock(root.with_name(".save.lock")) if has_peers else contextlib.nullcontext():
        if has_peers and _verified_state(folder) is not None:
            return
        files: dict[str, Mapping[str, Tensor]] = {_WEIGHTS: updater.parameters, _OPTIMIZER: _slots(updater)}
        with atomic(folder, durable=True) as draft:
            draft.mkdir()
            for name, tensors in files.items():
                save_file({key: value.detach().cpu().contiguous() for key, value in tensors.items()}, draft / name)
            _write_state(draft, _WHOLE_FORMAT, state, {name: _digest_of(draft / name) for name in files})
        _keep_newest(root, state["step"], keep)


def save_sharded(root: Path, updater: Updater, state: dict[str, Any], keep: Retention) -> None:
    """Every rank calls this, and writes its own part. Rank 0 gives the folder its name once all are on disk."""
    processes = updater.processes
    with contextlib.ExitStack() as on_rank_0:
        drafts = []
        if processes.is_main:
            drafts.append(on_rank_0.enter_context(atomic(root / f"step-{state['step']}", durable=True)))
            drafts[0].mkdir(parents=True)
        (draft,) = processes.all_gather(drafts)
        shards.write(draft, {**updater.parameters, **_slots(updater)}, processes.size)

        # On a network's file system, a rank may not yet see the files of other machines.
        visible = [path.name for path in draft.iterdir()]
        names = sorted(set(processes.all_gather(visible)))
        digests = [(name, _digest_of(draft / name)) for name in names[processes.rank :: processes.size]]
        digests = processes.all_gather(digests)
        if processes.is_main:
            _write_state(draft, _SHARDED_FORMAT, state, dict(sorted(digests)))
    if processes.is_main:
        _keep_newest(root, state["step"], keep)
    processes.barrier()


def _slots(updater: Updater) -> dict[str, Tensor]:
    """Return the optimizer's state as named tensors.

    bitsandbytes counts steps in an int, and shares two tables among all weights, both of which safetensors refuses.
    """
    return {
        f"{name}/{slot}": torch.as_tensor(value).clone() if slot in ("step", "qmap1", "qmap2") else value
        for name, parameter in updater.parameters.items()
        for slot, value in updater.optimizer.state.get(parameter, {}).items()
        if value is not None
    }


def _write_state(folder: Path, version: int, state: dict[str, Any], digests: dict[str, str]) -> None:
    record = {"format": version, **state, "digests": digests}
    (folder / _STATE).write_text(json.dumps({**record, "checksum": digest(record)}, indent=2), encoding="utf-8")


def _digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return stream_digest(file)


def _keep_newest(root: Path, step: int, keep: Retention) -> None:
    up_to_this_step = [earlier for earlier in saved_steps(root) if earlier <= step]
    for old in up_to_this_step[keep.newest :]:
        if old != keep.best_step:
            discard(root, old)


def discard(root: Path, step: int) -> None:
    folder = root / f"step-{step}"
    remove(folder.rename(root / f".{folder.name}.partial"))  # renamed first, so it is never seen half removed


def latest(root: Path, processes: ProcessGroup, before: int | None = None) -> Checkpoint | None:
    """Return the newest undamaged checkpoint, or None if none was saved. The ranks share the checking."""
    steps = [step for step in saved_steps(root) if before is None or step < before]
    for step in steps:
        checkpoint = intact(root / f"step-{step}", processes)
        if checkpoint is not None:
            return checkpoint
        log.warning(f"{root / f'step-{step}'} is damaged, and is passed over.")
    if steps:
        raise RunFailure(f"Every checkpoint in {root} is damaged. Restore one, or choose a new output_dir.")
    return None


def intact(folder: Path, processes: ProcessGroup | None = None) -> Checkpoint | None:
    """Return None if the checkpoint is damaged or missing. Given `processes`, all ranks call this."""
    with progress.task(f"Checking {folder}"):
        state = _verified_state(folder, slice(processes.rank, None, processes.size) if processes else slice(None))
    if (processes and processes.on_any_rank(state is None)) or state is None:
        return None
    if state["format"] > _NEWEST_FORMAT:
        raise InputError(
            f"{folder} has format {state['format']}, and this version reads up to {_NEWEST_FORMAT}. Upgrade Forktune."
        )
    return Checkpoint(folder, state)


def _verified_state(folder: Path, which_files: slice = slice(None)) -> dict[str, Any] | None:
    """Return None if any of the checkpoint's files is damaged. A later format cannot be verified, and is returned."""
    try:
        state = json.loads((folder / _STATE).read_text(encoding="utf-8"))
        if state["format"] > _NEWEST_FORMAT:
            return state
        checksum = state.pop("checksum")
        files = list(state["digests"].items())[which_files]
        files_match = all(_digest_of(folder / name) == expected for name, expected in files)
        has_others = any(path.name not in state["digests"] for path in folder.glob("shard-*.safetensors"))
    except (*_MISSING, ValueError, KeyError, TypeError):
        return None
    return state if files_match and not has_others and checksum == digest(state) else None


def trained_shapes(checkpoint: Checkpoint) -> dict[str, torch.Size]:
    """Return the shape of each parameter that the run trains, by name."""
    return {key: shape for key, shape in shards.Reader(checkpoint.folder).shapes.items() if "/" not in key}


def restore(checkpoint: Checkpoint, updater: Updater) -> None:
    """Each rank reads only its own part of each tensor."""
    parameters = updater.parameters
    restore_weights(checkpoint, parameters)
    reader = shards.Reader(checkpoint.folder)
    slots = {}
    for key in sorted(reader.shapes.keys() - parameters.keys()):
        name, _, slot = key.rpartition("/")
        parameter = parameters[name]
        shape, dtype = reader.shapes[key], reader.dtypes[key]
        if slot != "step" and shape == parameter.shape:  # then it is sharded as its weight is
            slots[key] = torch.zeros_like(parameter, dtype=dtype)
        else:
            slots[key] = torch.zeros(shape, dtype=dtype, device=parameter.device)
    with progress.task(f"Loading the optimizer from {checkpoint.folder}"):
        reader.read_into(slots)
    for key, value in slots.items():
        name, _, slot = key.rpartition("/")
        updater.optimizer.state[parameters[name]][slot] = int(value) if value.dtype == torch.long else value


def restore_weights(checkpoint: Checkpoint, parameters: Mapping[str, Tensor]) -> None:
    reader = shards.Reader(checkpoint.folder)
    different = {key for key in reader.shapes if "/" not in key} ^ parameters.keys()
    if different:
        raise InputError(f"{checkpoint.folder} does not fit this model, at {min(different)}. Choose a new output_dir.")
    with progress.task(f"Loading {checkpoint.folder}"):
        reader.read_into({name: parameter.detach() for name, parameter in parameters.items()})
