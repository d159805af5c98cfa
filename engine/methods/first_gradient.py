"""A run that has had no gradient by its tenth step is stopped, since it would end with the model that it began with."""

from forktune.engine.errors import RunFailure
from forktune.engine.store.folder import RunFolder
from forktune.engine.trainer.resume import Progress

_STEPS_ALLOWED = 10


def has_come(folder: RunFolder, progress: Progress) -> bool:
    """Say whether any of a resumed run's steps had one. The last may be saved, and not yet logged."""
    logged = (record for record in folder.records("metrics.jsonl") if record["step"] <= progress.step)
    return any(metrics.get("grad_norm") for metrics in (progress.metrics, *logged))


def stop_if_overdue(step: int, advice: str) -> None:
    """Call this at a step that has no gradient, where none before it had one."""
    if step >= _STEPS_ALLOWED:
        raise RunFailure(f"None of the first {step} steps had a gradient, so the model has learned nothing. {advice}")
