"""From a config to a finished run: check, read, load, restore, loop and finish, in that order."""

import contextlib
import math
from typing import Any

import torch

from forktune.data import loader, progress
from forktune.data.cache.dependencies import Digests
from forktune.data.errors import InputError
from forktune.data.log import log
from forktune.engine.config import Config, schema
from forktune.engine.distributed.micro_batches import WEIGHTS_ADVICE
from forktune.engine.distributed.process_group import ProcessGroup
from forktune.engine.distributed.run_models import Models
from forktune.engine.distributed.updater import Updater
from forktune.engine.errors import NotFinite
from forktune.engine.evaluation.evaluator import Evaluator
from forktune.engine.inputs import choosing_rows
from forktune.engine.inputs.splits import Inputs, check_media_are_present, load_inputs
from forktune.engine.interruptions import StopRequest, explaining_a_full_disk, explaining_a_lack_of_memory
from forktune.engine.loading import components, memory, model_plan, teacher
from forktune.engine.loading.model_plan import ModelPlan
from forktune.engine.loading.models import Uses, load_models
from forktune.engine.loading.user_code import NOTHING_MORE, FromPython, UserCode, load_user_code
from forktune.engine.methods import trouble
from forktune.engine.methods.base import Method, build_method
from forktune.engine.methods.loss_binding import needs_reference
from forktune.engine.store import checkpoints, divergence
from forktune.engine.store.best_step import best_so_far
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
from forktune.models.options import ALL_OPTIMIZATIONS, Optimizations


@progress.task("Starting the run")
@explaining_a_full_disk()
@explaining_a_lack_of_memory("outside the forward and backward passes", WEIGHTS_ADVICE)
def train(
    config: Config,
    train_data: Any = None,
    eval_data: Any = None,
    more: FromPython = NOTHING_MORE,
    optimizations: Optimizations = ALL_OPTIMIZATIONS,
    on_step: OnStep | None = None,
) -> dict[str, Any]:
    start = Start(config)
    folder, processes, settings = start.folder, start.processes, config.train
    with contextlib.ExitStack() as stack:
        stack.enter_context(folder.locked() if processes.is_main else contextlib.nullcontext())
        stack.callback(processes.close)

        # All that can be refused without weights comes first.
        check_ranks(settings, processes.size)
        user_code = start.check_and_load_code(more)
        inputs, digests = start.read_inputs(user_code, train_data, eval_data)
        log.info("\n".join(inputs.description(config)))
        last_step = schedule.total_steps(settings, len(inputs.train))
        saved = resume.checkpoint_to_resume(folder, config, processes, last_step)
        early_end = resume.early_end(folder, settings, last_step)  # then only final/ is left to write
        choosing, eval_rows = choosing_rows.split(folder, config, inputs.held_out)  # for train.keep_best
        schedule.warn_of_doubts(settings, last_step)

        # The models, the rewards and the sampler. Hub models are pinned to the commits of the run's first start.
        with Pins.of(folder).applied(inputs.location) as pins:
            models = start.load_models(inputs, user_code, saved, optimizations)
            rewards, eval_rewards = components.load_rewards(config, models, user_code)
        dependencies = components.dependencies_of(models, rewards, eval_rewards)
        digests |= resume.check_same_models(folder, inputs.location, dependencies) | pins.content
        sampler = components.build_sampler(config.rollout, models, folder.path)
        stack.callback(sampler.close)

        # What takes a step, as it was after the last one.
        method = build_method(config, models, sampler, rewards, user_code.loss, user_code.harness)
        updater = Updater(models.policy, models.batcher, settings)
        state = RunState() if saved is None else start.restore(saved, method, updater, len(inputs.train))
        state.train_seconds += inputs.seconds + models.self_check_seconds
        rewards.state.move_to(state.step, last_step)
        steps = range(state.step + 1, last_step + 1)
        shuffle_seed = config.seed if config.data.shuffle else None
        batches = loader.StepBatches(inputs.train, settings.batch_size, steps, state.cursor, shuffle_seed)
        source = stack.enter_context(contextlib.closing(method.source(batches, inputs.train)))

        # What follows a step. Only now is the run's folder written to.
        recorder = Recorder(config, folder, inputs, updater, choosing)
        is_unlogged = recorder.begin(digests, state, state.step if early_end else last_step)
        best = processes.all_gather([best_so_far(folder, config)] if processes.is_main else [])[0]
        saver = Saver(folder, settings, updater, state, best)
        evaluator = Evaluator(method, eval_rewards)
        monitor = Monitor(settings, state, last_step, evaluator, eval_rows, recorder, saver, best, on_step, early_end)

        loop = TrainingLoop(settings, config.seed, state, last_step, source, method, updater, saver, monitor)
        return _run_to_the_end(loop, is_unlogged)


class Start:
    """The longer steps of starting a run. `check` takes those that need no weights."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.folder = RunFolder(str(config.output_dir))
        train = config.train
        self.processes = ProcessGroup(train.shard, train.sequence_parallel, train.log_with, str(self.folder.path))

    def check_and_load_code(self, more: FromPython = NOTHING_MORE) -> UserCode:
        config = self.config
        resume.check_same_config(self.folder, config)
        schedule.refuse_absurd_rate(config.train, self.folder)
        code = load_user_code(config, more)
        if config.spec.needs_rewards and not (config.rewards or more.rewards or code.environment_gives_rewards):
            raise InputError("rewards: the environment has neither step nor get_reward, so the run needs a reward.")
        if config.model.reference and not needs_reference(config, code.loss) and not self.folder.has_progress:
            fix = "Set kl.coef, or remove this." if config.spec.samples_responses else "Remove it."
            raise InputError(f"model.reference: the loss {config.loss.name} takes no reference's log-probs. {fix}")
        return code

    def read_inputs(self, code: UserCode, train: Any = None, held_out: Any = None) -> tuple[Inputs, Digests]:
        """Return the renderer and the rows, and the rows' digests. A Python caller may have given the rows."""
        config, folder = self.config, self.folder
        resumed = folder if folder.has_progress else None
        inputs = load_inputs(config, train, held_out, bool(code.more_rewards), resumed, code.has_environment)
        if code.harness is None:  # or else they may come in observations
            check_media_are_present(config, inputs.train)
        digests = resume.check_same_data(folder, self.processes, inputs, code)
        code.check_episodes(inputs.renderer, inputs.train, inputs.held_out_prompts)
        code.check_columns(config.rewards, inputs.train)
        if held_out_prompts := inputs.held_out_prompts:
            code.check_columns(config.rewards + config.eval_rewards, held_out_prompts)
        return inputs, digests

    def plan(self, inputs: Inputs, code: UserCode, saved: Checkpoint | None = None) -> ModelPlan:
        shapes = None if saved is None else checkpoints.trained_shapes(saved)
        has_media = code.harness is not None or bool(inputs.train.index["has_media"].any())
        plan = model_plan.plan_training(self.config, inputs.location, inputs.renderer, code.loss, has_media, shapes)
        if plan.teacher is not None:
            teacher.check_rows(plan.teacher, self.config, inputs.location, inputs.train, inputs.held_out_prompts)
        return plan

    def load_models(self, inputs: Inputs, code: UserCode, saved: Checkpoint | None, allowed: Optimizations) -> Models:
        config, renderer = self.config, inputs.renderer
        plan = self.plan(inputs, code, saved)
        for line in model_plan.description(plan, float(config.train.learning_rate)):
            log.info(line)
        longest = memory.longest_fork(config, inputs.train, renderer.max_length, code.harness is not None)
        probe_row = inputs.train.representative()
        uses = Uses(
            samples=config.spec.samples_responses or (bool(inputs.held_out_prompts) and config.spec.head is None),
            scores_samples=config.spec.samples_responses,
            longest_tokens=longest,
            began_in=None if saved is None else self.folder.record.dtype or "float32",
        )
        torch.manual_seed(config.seed)  # LoRA's starting values, the same on every rank
        return load_models(plan, renderer, probe_row, config.train, self.processes, uses, allowed)

    def restore(self, saved: Checkpoint, method: Method, updater: Updater, rows: int) -> RunState:
        state = RunState(**migrated.checkpoint_state(self.folder, saved.state, rows))
        checkpoints.restore(saved, updater)
        method.restore(state.method)
        updater.loss_scale = updater.loss_scale and (state.loss_scale or updater.loss_scale)
        updater.has_had_gradient = trouble.has_had_gradient(self.folder, state)
        log.info(f"Resuming from step {state.step}.")
        return state


def check_ranks(settings: schema.Train, ranks: int) -> None:
    size = settings.sequence_parallel
    if ranks % size:
        raise InputError(
            f"train.sequence_parallel: {ranks} process(es) cannot form groups of {size}. Start a multiple of that "
            f"with torchrun, or set train.sequence_parallel={math.gcd(ranks, size)}."
        )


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
                if loop.updater.loss_scale:
                    error.add_note("float16 may have overflowed. The run resumes with model.dtype=float32.")
                error.add_note(divergence.mark(recorder.folder, loop.settings, state.step))
            if recorder.processes.is_main:
                recorder.live.renew_report(now=True)
            raise
        with progress.task("Writing the model and the report"):
            return recorder.finish(state, monitor.best, monitor.early_end)
