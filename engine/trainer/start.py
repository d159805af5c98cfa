"""From a config to a finished run: check, read, load, restore, loop and finish, in that order."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from forktune.data import loader, progress
from forktune.data.loader import RowBatch
from forktune.data.log import log
from forktune.data.rows import Rows
from forktune.engine.config import Config
from forktune.engine.distributed.micro_batches import WEIGHTS_ADVICE
from forktune.engine.distributed.process_group import ProcessGroup
from forktune.engine.distributed.run_models import Models
from forktune.engine.distributed.updater import Updater
from forktune.engine.errors import NotFinite
from forktune.engine.evaluation.evaluator import Evaluator
from forktune.engine.inputs import choosing_rows
from forktune.engine.inputs.splits import Inputs, load_inputs
from forktune.engine.interruptions import StopRequest, explaining_a_full_disk, explaining_a_lack_of_memory
from forktune.engine.loading import components, memory, model_plan
from forktune.engine.loading.models import load_models
from forktune.engine.loading.user_code import UserCode, load_user_code
from forktune.engine.methods import trouble
from forktune.engine.methods.base import Method, build_method
from forktune.engine.store import checkpoints, divergence
from forktune.engine.store.best_step import BestStep
from forktune.engine.store.checkpoints import Checkpoint
from forktune.engine.store.folder import RunFolder
from forktune.engine.store.pins import Pins
from forktune.engine.store.state import RunState
from forktune.engine.trainer import resume, schedule
from forktune.engine.trainer.loop import TrainingLoop
from forktune.engine.trainer.monitor import Monitor, OnStep
from forktune.engine.trainer.recorder import Recorder
from forktune.engine.trainer.saver import Saver
from forktune.migration import records as migrated
from forktune.models.options import Optimizations


@progress.task("Starting the run")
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
    folder = RunFolder(str(config.output_dir))
    processes = ProcessGroup(config.train.shard, config.train.log_with, str(folder.path))
    with folder.locked() if processes.is_main else contextlib.nullcontext(), contextlib.closing(processes):
        user_code = check_and_load_code(config, folder, more_rewards)
        inputs, of_data = read_inputs(config, folder, processes, user_code, train_data, eval_data)
        log.info("\n".join(inputs.description(config)))
        last_step = schedule.total_steps(config.train, len(inputs.train))
        saved = resume.checkpoint_to_resume(folder, config, processes, last_step)
        early_end = resume.early_end(folder, config.train, last_step)  # then only final/ is left to write
        choosing, reporting = choosing_rows.split(folder, config, inputs.held_out)
        schedule.warn_of_doubts(config.train, last_step)

        pins = Pins.of(folder)
        pins.commits |= inputs.location.commits
        with pins.applied():
            models = _load_models(config, processes, inputs, user_code, saved, optimizations or Optimizations())
            rewards, eval_rewards = components.load_rewards(config, models, user_code)
        of_models = components.dependencies_of(models, rewards, eval_rewards)
        content = of_data | resume.check_same_models(folder, models.policy.location, of_models) | pins.content

        with contextlib.closing(components.build_sampler(config.rollout, models, folder.path)) as sampler:
            method = build_method(config, models, sampler, rewards, user_code.loss)
            updater = Updater(models.policy, models.batcher, config.train)
            state = RunState() if saved is None else _restore(saved, folder, method, updater, len(inputs.train))
            state.train_seconds += inputs.seconds + models.self_check_seconds
            rewards.state.move_to(state.step, last_step)

            recorder = Recorder(config, folder, inputs, updater, choosing)
            is_unlogged = recorder.begin(content, state, state.step if early_end else last_step)
            best = _best_so_far(config, folder, processes)
            saver = Saver(folder, config.train, updater, state, best)
            evaluator = Evaluator(method, eval_rewards)
            monitor = Monitor(
                config.train, state, last_step, evaluator, reporting, recorder, saver, best, on_step, early_end
            )
            source = method.source(_batches(config, inputs.train, state, last_step), inputs.train)
            loop = TrainingLoop(config.train, config.seed, state, last_step, source, method, updater, saver, monitor)
            return _run_to_the_end(loop, is_unlogged)


def check_and_load_code(config: Config, folder: RunFolder, more_rewards: Sequence[Callable[..., Any]] = ()) -> UserCode:
    resume.check_same_config(folder, config)
    schedule.refuse_absurd_rate(config.train, folder)
    user_code = load_user_code(config, more_rewards)
    if not folder.has_progress:
        user_code.check_reference_is_used(config)
    return user_code


def read_inputs(
    config: Config,
    folder: RunFolder,
    processes: ProcessGroup,
    user_code: UserCode,
    train_data: Any = None,
    eval_data: Any = None,
) -> tuple[Inputs, dict[str, str | None]]:
    """Return the rows and the renderer, and the digests of those that the run stores."""
    resumed = folder if folder.has_progress else None
    inputs = load_inputs(config, train_data, eval_data, bool(user_code.more_rewards), resumed)
    digests = resume.check_same_data(folder, processes, inputs, [reward.name for reward in user_code.more_rewards])
    user_code.check_columns(config.rewards, inputs.train)
    if inputs.held_out is not None:
        user_code.check_columns(config.rewards + config.eval_rewards, inputs.held_out)
    return inputs, digests


def _load_models(
    config: Config,
    processes: ProcessGroup,
    inputs: Inputs,
    user_code: UserCode,
    saved: Checkpoint | None,
    optimizations: Optimizations,
) -> Models:
    renderer, probe_row = inputs.renderer, inputs.train.representative()
    shapes = None if saved is None else checkpoints.trained_shapes(saved)
    has_media = bool(probe_row.example.media)
    plan = model_plan.plan_training(config, inputs.location, renderer, user_code.loss, has_media, shapes)
    for line in model_plan.description(plan, float(config.train.learning_rate)):
        log.info(line)
    longest = memory.longest_fork(config, inputs.train, renderer.max_length)
    torch.manual_seed(config.seed)  # LoRA's starting values, the same on every rank
    rolls_out = config.spec.samples_responses
    return load_models(plan, renderer, probe_row, config.train, processes, rolls_out, longest, optimizations)


def _restore(saved: Checkpoint, folder: RunFolder, method: Method, updater: Updater, rows: int) -> RunState:
    state = RunState(**migrated.checkpoint_state(folder, saved.state, rows))
    checkpoints.restore(saved, updater)
    method.restore(state.method)
    updater.has_had_gradient = trouble.has_had_gradient(folder, state)
    log.info(f"Resuming from step {state.step}.")
    return state


def _best_so_far(config: Config, folder: RunFolder, processes: ProcessGroup) -> BestStep:
    best = BestStep(config)
    if processes.is_main:
        best.catch_up(folder.records("metrics.jsonl"), checkpoints.saved_steps(folder.checkpoints))
    return processes.all_gather([best])[0]


def _batches(config: Config, rows: Rows, state: RunState, last_step: int) -> Iterator[RowBatch]:
    steps = range(state.step + 1, last_step + 1)
    shuffle_seed = config.seed if config.data.shuffle else None
    return loader.for_steps(rows, config.train.batch_size, steps, state.cursor, shuffle_seed)


def _run_to_the_end(loop: TrainingLoop, is_unlogged: bool) -> dict[str, Any]:
    """`is_unlogged` says that the step which the run goes on from was saved, but not yet evaluated and logged."""
    state, saver, monitor, recorder = loop.state, loop.saver, loop.monitor, loop.monitor.recorder
    if state.step == 0:
        monitor.evaluate_start()
    with StopRequest(alone=recorder.processes.size == 1, can_interrupt=lambda: saver.can_be_interrupted) as stop:
        try:
            if is_unlogged:
                monitor.evaluate_and_log()
            monitor.end_if_out_of_patience()
            loop.run(stop)
        except BaseException as error:  # whatever ends the run, its finished steps are saved first
            error.add_note(saver.save_after(error))
            if isinstance(error, NotFinite | FloatingPointError):
                error.add_note(divergence.mark(recorder.folder, loop.settings, state.step))
            raise
        with progress.task("Writing the model and the report"):
            return recorder.finish(state, monitor.best, monitor.early_end)
