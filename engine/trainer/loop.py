"""The training loop, for every method. What happens within a step is in the method's own `step`."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from forktune.data.batching import prefetch, step_rows
from forktune.data.cache import Dependencies
from forktune.data.log import log
from forktune.data.progress import report, task
from forktune.data.randomness import random_stream
from forktune.data.rows import Rows
from forktune.engine.config import Config
from forktune.engine.distributed.accumulator import Metrics
from forktune.engine.distributed.micro_batches import WEIGHTS_ADVICE
from forktune.engine.distributed.process_group import Cluster
from forktune.engine.distributed.updater import Updater
from forktune.engine.errors import NotFinite, Stopped
from forktune.engine.evaluation.evaluator import evaluate, evaluate_for_choice
from forktune.engine.inputs import choosing_rows
from forktune.engine.inputs.splits import Inputs
from forktune.engine.interruptions import StopRequest, explaining_a_full_disk, explaining_a_lack_of_memory
from forktune.engine.loading import memory
from forktune.engine.loading.models import load_models
from forktune.engine.loading.user_code import UserCode, load_user_code
from forktune.engine.methods import first_gradient
from forktune.engine.methods.base import Method, Result, build_method
from forktune.engine.metrics.changes import RowRecord
from forktune.engine.store import checkpoints, divergence, outcome
from forktune.engine.store.best_step import BestStep, reported
from forktune.engine.store.folder import RunFolder
from forktune.engine.trainer import rate_checks, resume, schedule
from forktune.engine.trainer.recorder import Recorder
from forktune.engine.trainer.resume import Progress
from forktune.engine.trainer.saver import Saver
from forktune.migration import records as migrated
from forktune.models.options import Optimizations

OnStep = Callable[[int, Metrics], Any]


@dataclass
class TrainingLoop:
    config: Config
    cluster: Cluster
    inputs: Inputs
    reporting: Rows | None  # the held-out rows, but for those that choose the best step
    method: Method
    updater: Updater
    recorder: Recorder
    progress: Progress
    steps: int
    best: BestStep
    is_unlogged: bool  # the step that the run goes on from was saved, but not yet evaluated and logged
    on_step: OnStep | None
    early_end: dict[str, Any] | None  # why the run ends before `steps`, as the summary has it

    def run(self) -> dict[str, Any]:
        """Train from the step after `progress.step` to the last, and return the summary."""
        progress = self.progress
        self._tell_rewards_the_step()
        if progress.step == 0:
            held_out = self._evaluate()
            self.best.check_is_measured(held_out.metrics)
            progress.eval_before = reported(held_out.metrics)
            self.recorder.log(0, held_out)

        saver = Saver(self.recorder.folder, self.config.train, self.method, self.updater, progress, self.best)
        with StopRequest(alone=self.cluster.size == 1, can_interrupt=lambda: saver.can_be_interrupted) as stop:
            try:
                self._train(saver, stop)
            except BaseException as error:  # whatever ends the run, its finished steps are saved first
                error.add_note(saver.save_after(error))
                if isinstance(error, NotFinite | FloatingPointError):
                    error.add_note(divergence.mark(self.recorder.folder, self.config, progress.step))
                raise
            with task("Writing the model and the report"):
                return self.recorder.finish(progress, self.best, self.early_end)

    def _train(self, saver: Saver, stop: StopRequest) -> None:
        progress = self.progress
        if self.is_unlogged:
            self._evaluate_and_log(saver)
        self._end_if_out_of_patience()

        remaining = range(0) if self.early_end else range(progress.step + 1, self.steps + 1)
        batches = prefetch(self._load_batch, remaining)
        with task("step", self.steps, done=progress.step) as shown:
            for step in remaining:
                with self._timed():
                    result = self._train_step(next(batches), step)
                progress.step = step
                self._tell_rewards_the_step()
                progress.metrics = result.metrics
                saver.note_finished_step(progress)
                self.recorder.log_samples(step, result.samples)
                shown.done = step
                shown.note = _headline(result.metrics)

                stop_signal = self.cluster.all_reduce_max(stop.signal_number)
                if saver.is_due or stop_signal or step == self.steps:
                    saver.save()  # before the evaluation, in which the process may yet be killed
                self._evaluate_and_log(saver)
                self._end_if_out_of_patience()
                if step in (remaining[0], remaining[-1]) or self.early_end:
                    report(shown)
                if self.early_end:
                    saver.save()
                    return
                stop_signal = self.cluster.all_reduce_max(stop.signal_number)
                if stop_signal and step < self.steps:
                    raise Stopped(stop_signal, "Stopped.")

    def _tell_rewards_the_step(self) -> None:
        self.method.models.rewards.state.move_to(self.progress.step, self.steps)

    def _evaluate_and_log(self, saver: Saver) -> None:
        progress = self.progress
        step = progress.step
        is_due = self.early_end is not None or schedule.is_evaluated(self.config.train, step, self.steps)
        held_out = self._evaluate() if is_due else Result({})
        if self._caller_ends_run(progress.metrics | held_out.metrics) and step < self.steps:
            self.early_end = {"by": "on_step", "planned_steps": self.steps}
            log.warning(
                f"Ending at step {step} of {self.steps}, as on_step returned a true value. If that was not meant, as "
                "with tqdm's update(), have it return None. To go on, raise train.steps."
            )
            if not is_due:
                saver.save()
                held_out = self._evaluate()
        progress.eval_after = reported(held_out.metrics) or progress.eval_after

        # The log says which step is the best, so a new best is saved before it is logged and noted.
        if self.best.is_beaten_by(held_out.metrics):
            saver.save()
        self.recorder.log(step, dataclasses.replace(held_out, metrics=progress.metrics | held_out.metrics))
        self.best.note(step, held_out.metrics)

    def _caller_ends_run(self, metrics: Metrics) -> bool:
        if self.on_step is None or self.early_end is not None:
            return False
        return self.cluster.on_any_rank(bool(self.on_step(self.progress.step, metrics)))

    def _end_if_out_of_patience(self) -> None:
        if self.best.is_out_of_patience and self.progress.step < self.steps and self.early_end is None:
            patience = self.config.train.patience
            self.early_end = {"by": "train.patience", "planned_steps": self.steps, "patience": patience}
            log.info(f"Ending early, as {patience} evaluation(s) have not beaten step {self.best.step}.")

    def _load_batch(self, step: int) -> Any:
        rows = self.inputs.train
        config = self.config
        epoch, positions = step_rows(step, len(rows), config.train.batch_size, config.data.shuffle, config.seed)
        return self.method.load([rows[position] for position in positions], epoch, among=rows)

    def _train_step(self, batch: Any, step: int) -> Result:
        rate = schedule.learning_rate(self.config.train, step, self.steps)
        self.updater.set_learning_rate(rate)
        # Only LoRA's dropout, and perhaps a user's reward, draw from torch's global stream.
        torch.manual_seed(random_stream(self.config.seed, "dropout", step, self.cluster.rank).integers(2**63))

        result = self.method.step(batch, self.updater, step)

        self.updater.has_had_gradient |= bool(result.metrics["grad_norm"])
        if not self.updater.has_had_gradient:
            first_gradient.stop_if_overdue(step, "Check that the loss depends on the policy's log-probs.")
        self.method.models.end_batch()
        loss_first = {"loss": result.metrics["loss"]} | result.metrics
        return Result(loss_first | {"learning_rate": rate}, result.samples)

    def _evaluate(self) -> Result:
        if self.reporting is None:
            return Result({})
        result = evaluate(self.method, self.reporting, self._at_start(choosing=False))
        if self.recorder.choosing is None:
            return result
        choice = evaluate_for_choice(self.method, self.recorder.choosing, self._at_start(choosing=True))
        return Result(
            result.metrics | choice.metrics, result.samples, row_records=result.row_records + choice.row_records
        )

    def _at_start(self, choosing: bool) -> Callable[[], list[RowRecord]] | None:
        return functools.partial(outcome.records, self.recorder.folder, 0, choosing) if self.progress.step else None

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.cluster.wait_for_device()
        self.progress.train_seconds += time.perf_counter() - started


def _headline(metrics: Metrics) -> str:
    return "  ".join(f"{key} {metrics[key]:.4f}" for key in ("loss", "reward/mean") if key in metrics)


@task("Starting the run")
@explaining_a_full_disk()
@explaining_a_lack_of_memory("outside the forward and backward passes", WEIGHTS_ADVICE)
def train(
    config: Config,
    train_data: Any = None,
    eval_data: Any = None,
    more_rewards: Sequence[Callable[..., Any]] = (),
    optimizations: Optimizations | None = None,
    on_step: OnStep | None = None,
) -> dict[str, Any]:
    """Check the folder, the user's code and the data, in that order; then load the models, and run the loop."""
    folder = RunFolder(str(config.output_dir))
    cluster = Cluster(config.train.shard, config.train.log_with, str(folder.path))
    with folder.locked() if cluster.is_main else contextlib.nullcontext():
        resume.check_same_config(folder, config)
        rate_checks.refuse_absurd_rate(config)
        user_code = load_user_code(config, more_rewards)
        if not folder.has_progress:
            user_code.check_reference_is_used(config)
        inputs, of_data = resume.inputs_for(folder, config, cluster, train_data, eval_data, more_rewards)
        user_code.check_columns(config, inputs.train, inputs.held_out)
        log.info("\n".join(inputs.description(config)))
        try:
            loop = _set_up(
                config, cluster, folder, inputs, of_data, user_code, optimizations or Optimizations(), on_step
            )
            with contextlib.closing(loop.method.models.generator.sampler):
                return loop.run()
        finally:
            cluster.accelerator.free_memory()
            for tracker in cluster.accelerator.trackers:
                tracker.finish()


def _set_up(
    config: Config,
    cluster: Cluster,
    folder: RunFolder,
    inputs: Inputs,
    of_data: Dependencies,
    user_code: UserCode,
    optimizations: Optimizations,
    on_step: OnStep | None,
) -> TrainingLoop:
    steps = schedule.total_steps(config.train, len(inputs.train))
    saved = resume.checkpoint_to_resume(folder, config, cluster, steps)
    early_end = resume.early_end(folder, config, steps)  # then only final/ is left to write
    choosing, reporting = choosing_rows.split(folder, config, inputs.held_out)
    rate_checks.warn_of_doubts(config, steps)

    probe_row = inputs.train.representative()
    longest = memory.longest_fork(config, inputs.train, inputs.renderer.max_length)
    held = None if saved is None else checkpoints.trained_shapes(saved)
    models = load_models(
        config, cluster, inputs.location, inputs.renderer, probe_row, user_code, "train", optimizations, longest, held
    )
    of_models = resume.checked_models(folder, models)  # only now are their files sure to be here
    method = build_method(config, models, user_code)
    updater = Updater(models.policy, models.batcher, config.train)

    progress = Progress()
    if saved is not None:
        checkpoints.restore(saved, updater)
        method.restore(saved.state["method"])
        progress = Progress.from_state(migrated.checkpoint_state(folder, saved.state))
        updater.has_had_gradient = first_gradient.has_come(folder, progress)
        log.info(f"Resuming from step {progress.step}.")
    progress.train_seconds += inputs.seconds + models.self_check_seconds

    recorder = Recorder(config, folder, inputs, updater, choosing)
    is_unlogged = recorder.begin(of_data | of_models, progress, progress.step if early_end else steps)

    best = BestStep(config)
    if cluster.is_main:
        best.catch_up(folder.records("metrics.jsonl"), checkpoints.saved_steps(folder.checkpoints))
    best = cluster.all_gather([best])[0]
    return TrainingLoop(
        config,
        cluster,
        inputs,
        reporting,
        method,
        updater,
        recorder,
        progress,
        steps,
        best,
        is_unlogged,
        on_step,
        early_end,
    )
