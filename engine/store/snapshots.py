"""A checkpoint as a plain model or adapter, in RUN/snapshots/step-N.

It is kept apart from the checkpoint, which the run may discard while another run still builds on these weights.
"""

import torch
from filelock import FileLock

from forktune.data import progress
from forktune.data.errors import InputError
from forktune.data.log import log
from forktune.data.storage import atomic, digest, read_json
from forktune.engine.store import checkpoints, provenance
from forktune.engine.store.folder import saved_steps
from forktune.engine.store.opened_model import open_start, trained_dtype
from forktune.engine.store.saved_step import SavedStep
from forktune.engine.store.trainable import trainable_of
from forktune.models.build import build_model
from forktune.models.io import saving
from forktune.models.options import Runtime


def write_if_missing(saved: SavedStep, trust_remote_code: bool, start: str | None) -> None:
    if _is_current(saved):
        return
    if not saved.checkpoint.exists():
        steps = ", ".join(map(str, reversed(saved_steps(saved.folder.checkpoints)))) or "none"
        raise InputError(f"{saved.folder.path} has no checkpoint of step {saved.step}. Its saved steps are: {steps}.")
    saved.model.parent.mkdir(exist_ok=True)
    with progress.task(f"Writing {saved.model}"), FileLock(saved.model.parent / ".lock"):  # one rank does it for all
        if not _is_current(saved):
            _write(saved, trust_remote_code, start)


def _is_current(saved: SavedStep) -> bool:
    """A run that went back to an earlier checkpoint has other weights at this step than it once had.

    An earlier final/ names no checkpoint. A run never goes back past one.
    """
    record = provenance.read(saved.model)
    state = saved.checkpoint / "state.json"
    if "checkpoint" not in record or not state.exists():
        return bool(record)
    return record["checkpoint"] == digest(read_json(state).get("digests"))


def _write(saved: SavedStep, trust_remote_code: bool, start: str | None) -> None:
    folder = saved.folder
    checkpoint = checkpoints.intact(saved.checkpoint)
    if checkpoint is None:
        raise InputError(f"{saved.checkpoint} is damaged. Copy it again, or name another of the run's checkpoints.")
    config = folder.config()
    origin = folder.record.origin
    origin["start"] = start or origin["start"]
    location, renderer = open_start(folder, trust_remote_code, start)
    runtime = Runtime(torch.device("cpu"), getattr(torch, trained_dtype(folder)))
    trainable = trainable_of(config, location, renderer, saved=checkpoints.trained_shapes(checkpoint))
    model = build_model(location, trainable, runtime, config.spec.head)
    folder.check_started_from(location)
    trained = {name: weight for name, weight in model.scorer.named_parameters() if weight.requires_grad}
    checkpoints.restore_weights(checkpoint, trained)

    with atomic(saved.model, durable=True) as draft:
        draft.mkdir()
        saving.save_model(model, saving.gather_weights(model, keep=True), draft, renderer.end_of_turn)
        renderer.processor.save_pretrained(draft)
        source = digest(checkpoint.state["digests"])
        provenance.write(draft, config, origin, folder.record.rendering, saved.step, checkpoint=source)
    log.info(f"Wrote the weights of step {saved.step} as a model, to {saved.model}.")
