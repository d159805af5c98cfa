"""What follows each step: the evaluation, the caller's `on_step`, the best step, the log, and any early end."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from forktune.data.log import log
from forktune.data.rows import Rows
from forktune.engine.config import schema
from forktune.engine.evaluation.evaluator import AtStart, Evaluator
from forktune.engine.methods.base import Result, SampleRecord
from forktune.engine.metrics.definitions import Metrics
from forktune.engine.store import outcome
from forktune.engine.store.best_step import BestStep, reported
from forktune.engine.store.state import EarlyEnd, RunState
from forktune.engine.trainer import schedule
from forktune.engine.trainer.recorder import Recorder
from forktune.engine.trainer.saver import Saver

OnStep = Callable[[int, Metrics], Any]


@dataclass
class Monitor:
    settings: schema.Train
    state: RunState  # which the loop keeps up to date
    last_step: int
    evaluator: Evaluator
    eval_rows: Rows | None  # the held-out rows, but for those that choose the best step
    recorder: Recorder
    saver: Saver
    best: BestStep
    on_step: OnStep | None
    early_end: EarlyEnd | None  # why the run ends before `last_step`

    def evaluate_start(self) -> None:
        result = self._evaluate()
        self.best.check_is_measured(result.metrics)
        self.state.eval_before = reported(result.metrics)
        self.recorder.log(0, result)

    def note_finished_step(self, samples: list[SampleRecord]) -> None:
        self.evaluator.method.rewards.state.move_to(self.state.step, self.last_step)
        self.recorder.log_samples(self.state.step, samples)

    def evaluate_and_log(self) -> None:
        state = self.state
        is_due = self.early_end is not None or schedule.is_evaluated(self.settings, state.step, self.last_step)
        result = self._evaluate() if is_due else Result({})
        if self._caller_ends_run(state.metrics | result.metrics) and not is_due:
            self.saver.save()
            result = self._evaluate()
        state.eval_after = reported(result.metrics) or state.eval_after

        # The log says which step is the best, so a new best is saved before it is logged and noted.
        if self.best.is_beaten_by(result.metrics):
            self.saver.save()
        self.recorder.log(state.step, dataclasses.replace(result, metrics=state.metrics | result.metrics))
        self.best.note(state.step, result.metrics)
        self.end_if_out_of_patience()
        if self.early_end:
            self.saver.save()

    def end_if_out_of_patience(self) -> None:
        patience = self.settings.patience
        if patience and self.best.is_out_of_patience and self.state.step < self.last_step and not self.early_end:
            self.early_end = EarlyEnd(by="train.patience", planned_steps=self.last_step, patience=patience)
            log.info(f"Ending early, as {patience} evaluation(s) have not beaten step {self.best.step}.")

    def _caller_ends_run(self, metrics: Metrics) -> bool:
        step = self.state.step
        if self.on_step is None or self.early_end:
            return False
        if not self.recorder.processes.on_any_rank(bool(self.on_step(step, metrics))) or step == self.last_step:
            return False
        self.early_end = EarlyEnd(by="on_step", planned_steps=self.last_step)
        log.warning(
            f"Ending at step {step} of {self.last_step}, as on_step returned a true value. If that was not meant, as "
            "with tqdm's update(), have it return None. To go on, raise train.steps."
        )
        return True

    def _evaluate(self) -> Result:
        if self.eval_rows is None:
            return Result({})
        result = self.evaluator.run(self.eval_rows, self._at_start(choosing=False), self.settings.eval_samples)
        if self.recorder.choosing is None:
            return result
        choice = self.evaluator.run_for_choice(self.recorder.choosing, self._at_start(choosing=True))
        records = result.row_records + choice.row_records
        return Result(result.metrics | choice.metrics, result.samples, row_records=records)

    def _at_start(self, choosing: bool) -> AtStart | None:
        return functools.partial(outcome.records, self.recorder.folder, 0, choosing) if self.state.step else None
