"""The step with the best held-out value of `train.keep_best`. It is worked out from the log, so it needs no state."""

from collections.abc import Collection, Iterable
from typing import Any

from forktune.data.errors import InputError, nearest
from forktune.engine.config import Config
from forktune.engine.held_out.figures import HIGHER, LOWER, NEITHER, describe


class BestStep:
    """Without `train.keep_best`, no step is ever the best."""

    def __init__(self, config: Config) -> None:
        given = config.train.keep_best or ""
        self.key = given and "eval/" + given.lstrip("+-").removeprefix("eval/")
        self._better = {"+": HIGHER, "-": LOWER}.get(given[:1]) or describe(self.key, config).better
        self._patience = config.train.patience
        self.step: int | None = None
        self.metrics: dict[str, float] = {}  # that step's held-out ones
        self._evaluations_since = 0

    def check_is_measured(self, at_start: dict[str, float]) -> None:
        if self.key and self.key not in at_start:
            raise InputError(f"train.keep_best: this run has no metric {self.key}. {nearest(self.key, at_start)}")
        if self.key and self._better == NEITHER:
            raise InputError(
                f"train.keep_best: say which {self.key} is best, with +{self.key} for the highest or -{self.key} for "
                "the lowest."
            )

    def is_beaten_by(self, metrics: dict[str, float]) -> bool:
        """Of equal steps, the earliest stays the best."""
        if self.key not in metrics:
            return False
        return self.step is None or self._better * (metrics[self.key] - self.metrics[self.key]) > 0

    def improves_on(self, metrics: dict[str, float]) -> bool:
        return self.key not in metrics or self._better * (self.metrics[self.key] - metrics[self.key]) > 0

    def note(self, step: int, metrics: dict[str, float], is_saved: bool = True) -> None:
        if is_saved and self.is_beaten_by(metrics):
            self.step = step
            self.metrics = {key: value for key, value in metrics.items() if key.startswith("eval/")}
            self._evaluations_since = 0
        elif self.key in metrics:
            self._evaluations_since += 1

    def catch_up(self, log: Iterable[dict[str, Any]], saved_steps: Collection[int]) -> None:
        for record in log if self.key else ():
            self.note(record["step"], record, is_saved=record["step"] in saved_steps)

    @property
    def is_out_of_patience(self) -> bool:
        return self._patience is not None and self.step is not None and self._evaluations_since >= self._patience
