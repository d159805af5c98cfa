"""The ways on for a run whose loss was not finite.

Where the user's own loss or reward was at fault, the run resumes as any other does. Where the learning rate was, the
last weights are ruined already, so the run may take another rate, and then goes back to an earlier checkpoint.
"""

from forktune.engine.config import Config
from forktune.engine.store import checkpoints
from forktune.engine.store.folder import RunFolder
from forktune.engine.trainer import trackers

_MARK = "not_finite_after_step"  # in run.json
_CHANGES = "learning_rate_changes"


def mark(folder: RunFolder, config: Config, finished_steps: int) -> str:
    """Let the run take another learning rate, and return the advice to give."""
    folder.describe(**{_MARK: finished_steps})
    limit = _first_ruined_step(folder)
    sound = [step for step in checkpoints.saved_steps(folder.checkpoints) if step < limit]
    if not sound and folder.read("summary.json"):  # it was extended, and has no checkpoint left to go back to
        return (
            "If your own loss or reward is at fault, mend it first. Otherwise start a new run with a lower "
            f"train.learning_rate and model.name={folder.final}."
        )
    where = f"goes back to step {sound[0]}" if sound else "starts again"
    rate = float(config.train.learning_rate) / 10
    return (
        "If your own loss or reward is at fault, mend it first. Otherwise add a lower rate, such as "
        f"train.learning_rate={rate:g}, with which the run {where}."
    )


def is_marked(folder: RunFolder) -> bool:
    return folder.read("run.json").get(_MARK) is not None


def go_back_before(folder: RunFolder, config: Config) -> int | None:
    """Return the first step whose checkpoint is not to be resumed with this config, or None if any may be."""
    if not is_marked(folder) or folder.config().train.learning_rate == config.train.learning_rate:
        return None
    return _first_ruined_step(folder)


def discard_ruined_steps(folder: RunFolder, config: Config, steps_done: int) -> None:
    """Call this before the new config is written, since the old one then says what the rate was."""
    if go_back_before(folder, config) is None:
        return
    for step in checkpoints.saved_steps(folder.checkpoints):
        if step > steps_done:
            checkpoints.discard(folder.checkpoints, step)
    changes = [change for change in folder.read("run.json").get(_CHANGES, []) if change["after_step"] < steps_done]
    if steps_done:
        rates = {"from": folder.config().train.learning_rate, "to": config.train.learning_rate}
        changes.append({"after_step": steps_done, **rates})
    folder.describe(**{_CHANGES: changes})
    trackers.forget(folder)


def unmark(folder: RunFolder) -> None:
    if is_marked(folder):
        folder.describe(**{_MARK: None})


def _first_ruined_step(folder: RunFolder) -> int:
    """A run that had finished before it was extended goes back no further than that."""
    return max(folder.read("run.json")[_MARK], folder.read("summary.json").get("steps", 0) + 1)
