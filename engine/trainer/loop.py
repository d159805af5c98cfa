"""The training loop, for every method. What happens within a step is in the method's own `step`."""

import time
from dataclasses import dataclass

import torch

from forktune.data import progress
from forktune.data.loader import DataLoader
from forktune.data.randomness import random_stream
from forktune.engine.config import schema
from forktune.engine.distributed.updater import Updater
from forktune.engine.errors import Stopped
from forktune.engine.interruptions import StopRequest
from forktune.engine.methods import trouble
from forktune.engine.methods.base import Method
from forktune.engine.store.state import RunState
from forktune.engine.trainer import live, schedule
from forktune.engine.trainer.monitor import Monitor
from forktune.engine.trainer.saver import Saver


@dataclass
class TrainingLoop:
    settings: schema.Train
    seed: int
    state: RunState
    last_step: int
    source: DataLoader  # of given answers, or of rollouts
    method: Method
    updater: Updater
    saver: Saver
    monitor: Monitor

    def run(self, stop: StopRequest) -> None:
        if self.monitor.early_end:
            return
        state = self.state
        steps = range(state.step + 1, self.last_step + 1)
        with progress.task("step", self.last_step, done=state.step) as shown:
            for step in steps:
                tokens_a_second = self.step(step)
                shown.done, shown.note = step, live.headline(state.metrics, tokens_a_second)
                # The ranks meet first, so that one's failure is known before a save begins.
                if self._signal_on_any_rank(stop) or self.saver.is_due or step == self.last_step:
                    self.saver.save()  # before the evaluation, in which the process may yet be killed
                self.monitor.evaluate_and_log()

                is_last = step == self.last_step or self.monitor.early_end
                if is_last or step == steps[0]:
                    progress.report(shown)
                if is_last:
                    return
                if signal_number := self._signal_on_any_rank(stop):
                    raise Stopped(signal_number, "Stopped.")

    def step(self, step: int) -> float:
        """Take the next batch, update the weights, and bring `state` up to date. Return the tokens a second."""
        state, updater = self.state, self.updater
        started = time.perf_counter()
        rate = schedule.learning_rate(self.settings, step, self.last_step)
        updater.set_learning_rate(rate)
        # Only LoRA's dropout, and perhaps a user's reward, draw from torch's global stream.
        torch.manual_seed(random_stream(self.seed, "dropout", step, updater.processes.rank).integers(2**63))

        batch = next(self.source)  # an online method samples and rewards here
        result = self.method.step(batch, updater, step)

        trouble.note_gradient(updater, step, result.metrics["grad_norm"])
        self.method.models.end_batch()
        updater.processes.wait_for_device()
        seconds = time.perf_counter() - started
        state.train_seconds += seconds
        state.step, state.cursor, state.method = step, self.source.cursor, self.method.state()
        state.loss_scale = updater.loss_scale
        state.metrics = {"loss": result.metrics["loss"], **result.metrics, "learning_rate": rate}
        self.saver.note_finished_step()
        self.monitor.note_finished_step(result.samples)
        return self.method.tokens_in(batch) / seconds

    def _signal_on_any_rank(self, stop: StopRequest) -> int:
        return self.updater.processes.all_reduce_max(stop.signal_number)
