"""A run that has had no gradient by its tenth step is stopped, since it would end with the model that it began with."""

from forktune.engine.distributed.updater import Updater
from forktune.engine.errors import RunFailure
from forktune.engine.store.folder import RunFolder
from forktune.engine.store.state import RunState

_STEPS_ALLOWED = 10


def has_come(folder: RunFolder, state: RunState) -> bool:
    """Say whether any of a resumed run's steps had one. The last may be saved, and not yet logged."""
    logged = (record for record in folder.records("metrics.jsonl") if record["step"] <= state.step)
    return any(metrics.get("grad_norm") for metrics in (state.metrics, *logged))


def note(updater: Updater, step: int, grad_norm: float) -> None:
    updater.has_had_gradient |= bool(grad_norm)
    if not updater.has_had_gradient:
        stop_if_overdue(step, "Check that the loss depends on the policy's log-probs.")


def stop_if_overdue(step: int, advice: str) -> None:
    """Call this at a step that has no gradient, where none before it had one."""
    if step >= _STEPS_ALLOWED:
        raise RunFailure(f"None of the first {step} steps had a gradient, so the model has learned nothing. {advice}")
