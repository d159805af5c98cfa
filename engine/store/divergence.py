"""The ways on for a run whose loss was not finite.

Where the user's own loss or reward was at fault, the run resumes as any other does. Where the learning rate was, the
last weights are ruined already, so the run may take another rate, and then goes back to an earlier checkpoint.
"""

from forktune.engine.config import schema
from forktune.engine.store import checkpoints
from forktune.engine.store.folder import RunFolder, saved_steps


def mark(folder: RunFolder, train: schema.Train, finished_steps: int) -> str:
    """Let the run take another learning rate, and return the advice to give."""
    folder.update_record(not_finite_after_step=finished_steps)
    limit = _first_ruined_step(folder)
    intact = [step for step in saved_steps(folder.checkpoints) if step < limit]
    if not intact and folder.summary:  # it was extended, and has no checkpoint left to go back to
        return (
            "If your own loss or reward is at fault, fix it first. Otherwise start a new run with a lower "
            f"train.learning_rate and model.name={folder.final}."
        )
    where = f"goes back to step {intact[0]}" if intact else "starts again"
    lower = " ".join(f"{key}={rate / 10:g}" for key, rate in train.learning_rates.items())
    return (
        "If your own loss or reward is at fault, fix it first. Otherwise add a lower rate, such as "
        f"{lower}, with which the run {where}."
    )


def is_marked(folder: RunFolder) -> bool:
    return folder.record.not_finite_after_step is not None


def go_back_before(folder: RunFolder, train: schema.Train) -> int | None:
    """Return the first step whose checkpoint is not to be resumed with these settings, or None if any may be."""
    if not is_marked(folder) or folder.config().train.learning_rates == train.learning_rates:
        return None
    return _first_ruined_step(folder)


def discard_ruined_steps(folder: RunFolder, train: schema.Train, steps_done: int) -> None:
    """Call this before the new config is written, since the old one then says what the rate was."""
    if go_back_before(folder, train) is None:
        return
    for step in saved_steps(folder.checkpoints):
        if step > steps_done:
            checkpoints.discard(folder.checkpoints, step)
    changes = [change for change in folder.record.learning_rate_changes if change["after_step"] < steps_done]
    if steps_done:
        rates = {"from": folder.config().train.learning_rate, "to": train.learning_rate}
        changes.append({"after_step": steps_done, **rates})
    # The trackers' runs hold steps that will now come out differently, so the next start makes new ones.
    folder.update_record(learning_rate_changes=changes, tracker_runs={})


def _first_ruined_step(folder: RunFolder) -> int:
    """A run that had finished before it was extended goes back no further than that."""
    return max(folder.record.not_finite_after_step or 0, folder.summary.get("steps", 0) + 1)
