"""The step with the best held-out value of `train.keep_best`. It is worked out from the log, so it needs no state."""

import math
from collections.abc import Collection

from forktune.data.errors import InputError, nearest
from forktune.engine.config import Config
from forktune.engine.metrics.definitions import HIGHER, LOWER, NEITHER, describe
from forktune.engine.store.folder import RunFolder, saved_steps
from forktune.migration import best_step as migrated


def reported(metrics: dict[str, float]) -> dict[str, float]:
    """Return the held-out metrics, without those of the rows that choose the step."""
    return {key: value for key, value in metrics.items() if key.startswith("eval/")}


class BestStep:
    """Without `train.keep_best`, no step is ever the best."""

    def __init__(self, config: Config) -> None:
        given = config.train.keep_best or ""
        self.key = given and "eval/" + given.lstrip("+-").removeprefix("eval/")
        self._better = {"+": HIGHER, "-": LOWER}.get(given[:1]) or describe(self.key, config).better
        self._patience = config.train.patience
        self.step: int | None = None
        self.metrics: dict[str, float] = {}  # that step's, on the rows that report on it
        self._value = -math.inf
        self._evaluations_since = 0

    def check_is_measured(self, names: Collection[str]) -> None:
        """`names` are those of an evaluation's metrics."""
        if not self.key:
            return
        # A share of unscored answers is not logged where it is 0, so the best steps could not compete.
        measured = [name for name in names if name.startswith("eval/") and "/unscored/" not in name]
        if self.key not in measured:
            raise InputError(f"train.keep_best: this run has no metric {self.key}. {nearest(self.key, measured)}")
        if self._value_in(dict.fromkeys(names, 0.0)) is None:
            raise InputError(
                f"train.keep_best: the half of the held-out rows that chooses the step has no {self.key}. Hold out "
                "more with data.eval, or name another metric."
            )
        if self._better == NEITHER:
            raise InputError(
                f"train.keep_best: say which {self.key} is best, with +{self.key} for the highest or -{self.key} for "
                "the lowest."
            )

    def _value_in(self, metrics: dict[str, float]) -> float | None:
        """Return the metric by which a step competes, signed so that more is better."""
        value = metrics.get(migrated.choice_key(self.key, metrics))
        return None if value is None else self._better * value

    def is_beaten_by(self, metrics: dict[str, float]) -> bool:
        """Of equal steps, the earliest stays the best."""
        value = self._value_in(metrics)
        return value is not None and (self.step is None or value > self._value)

    def improves_on(self, metrics: dict[str, float]) -> bool:
        if self.key not in metrics or self.key not in self.metrics:
            return True
        return self._better * (self.metrics[self.key] - metrics[self.key]) > 0

    def note(self, step: int, metrics: dict[str, float], is_saved: bool = True) -> None:
        value = self._value_in(metrics)
        if value is None:
            return
        if is_saved and self.is_beaten_by(metrics):
            self.step = step
            self.metrics = reported(metrics)
            self._value = value
            self._evaluations_since = 0
        else:
            self._evaluations_since += 1

    @property
    def is_out_of_patience(self) -> bool:
        return self._patience is not None and self.step is not None and self._evaluations_since >= self._patience


def best_so_far(folder: RunFolder, config: Config) -> BestStep:
    """Go through the log. A step whose checkpoint has gone cannot be the best."""
    best, on_disk = BestStep(config), saved_steps(folder.checkpoints)
    for record in folder.records("metrics.jsonl") if best.key else ():
        best.note(record["step"], record, is_saved=record["step"] in on_disk)
    return best
