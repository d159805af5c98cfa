"""When a run is saved: on its schedule, and first of all when anything ends it early."""

import time
from dataclasses import dataclass

from safetensors import SafetensorError

from forktune.data.errors import first_line
from forktune.data.progress import task
from forktune.engine.config import schema
from forktune.engine.distributed.updater import Updater
from forktune.engine.store import checkpoints
from forktune.engine.store.best_step import BestStep
from forktune.engine.store.folder import RunFolder, saved_steps
from forktune.engine.store.state import RunState

_SECONDS_BETWEEN_SAVES = 600


@dataclass
class Saver:
    folder: RunFolder
    settings: schema.Train
    updater: Updater
    state: RunState  # which the loop keeps up to date
    best: BestStep

    def __post_init__(self) -> None:
        self._processes = self.updater.processes
        self._saved_step = self.state.step
        self._last_save = time.monotonic()
        self._is_saving = self._is_ending = False
        self.note_finished_step()

    def note_finished_step(self) -> None:
        """Keep a copy, since a failure in the next step must still save this one."""
        self._finished = self.state.model_copy(deep=True)
        self._updates = self.updater.updates_begun

    @property
    def can_be_interrupted(self) -> bool:
        """Say whether an exception that was raised right now would lose no finished step."""
        return self._can_save and not self._is_ending and not self._processes.is_exchanging

    @property
    def _can_save(self) -> bool:
        """Say whether the weights are still those of the last finished step, and within reach."""
        is_changed = self.updater.updates_begun != self._updates or self.updater.policy.start_weights.are_swapped
        return not (is_changed or self._is_saving or self._ranks_are_tied_up)

    @property
    def _ranks_are_tied_up(self) -> bool:
        """In a sharded pass the other ranks wait for this one's weights, and can be told nothing else."""
        return self._processes.sharded and self.updater.batcher.is_in_passes

    @property
    def is_due(self) -> bool:
        every = self.settings.save_every
        if every == "auto":  # the ranks' clocks differ, and they must save together
            return self._processes.on_any_rank(time.monotonic() - self._last_save > _SECONDS_BETWEEN_SAVES)
        return self._finished.step % every == 0

    def save(self) -> None:
        """Every rank calls this, perhaps more than once for a step."""
        if (self._processes.sharded or self._processes.is_main) and self._saved_step != self._finished.step:
            self._write(self.settings.keep_checkpoints)
        self._last_save = time.monotonic()

    @task("Waiting for the other processes to stop")
    def save_after(self, error: BaseException) -> str:
        """Save the finished steps, if the error has left that possible. Return a sentence on where the run stands.

        Unsharded, each rank has all the weights and saves alone. Sharded, it first has the others stop and join in.
        """
        step = self._finished.step
        obstacle = "its weights were in the middle of an update, a pass or a save"
        self._is_ending = True
        can_save = self._can_save
        try:
            if self._processes.sharded and not self._ranks_are_tied_up:
                self._processes.stop_the_others(error)
                can_save = not self._processes.on_any_rank(not can_save)
            if can_save and step > self._saved_step:
                self._write(self.settings.keep_checkpoints + 1)  # this one must not push out a regular one
        except (OSError, RuntimeError, MemoryError, SafetensorError) as second_error:  # the first is the one to report
            obstacle = first_line(second_error)

        newest = max((saved for saved in saved_steps(self.folder.checkpoints) if saved <= step), default=0)
        if step == 0:
            return "No step had finished."
        if newest == step:
            return f"The run is saved at step {step}, and the same command resumes it."
        way_on = f"resumes from step {newest}" if newest else "starts again"
        return f"Step {step} could not be saved ({obstacle}). The same command {way_on}."

    def _write(self, keep: int) -> None:
        self._is_saving = True
        save = checkpoints.save_sharded if self._processes.sharded else checkpoints.save_whole
        with task(f"Saving step {self._finished.step}"):
            self.folder.flush_logs()
            kept = checkpoints.Retention(keep, self.best.step)
            save(self.folder.checkpoints, self.updater, self._finished.model_dump(), kept)
        self._saved_step = self._finished.step
        self._is_saving = False
