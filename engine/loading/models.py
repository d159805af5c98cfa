"""From a plan to loaded models, each with the shortcuts that passed their checks."""

import dataclasses
import time
from dataclasses import dataclass
from typing import Any

import torch

from forktune.data import progress
from forktune.data.errors import InputError
from forktune.data.fork import Fork
from forktune.data.log import log
from forktune.data.rendering.renderer import Renderer
from forktune.data.row import Row
from forktune.engine.config import schema
from forktune.engine.distributed.micro_batches import MEMORY_ADVICE, WEIGHTS_ADVICE, MicroBatcher
from forktune.engine.distributed.process_group import ProcessGroup
from forktune.engine.distributed.run_models import FrozenModel, FrozenRequest, Models
from forktune.engine.interruptions import explaining_a_lack_of_memory
from forktune.engine.loading import memory
from forktune.engine.loading.model_plan import ModelPlan
from forktune.engine.loading.teacher import TeacherPlan
from forktune.engine.store import provenance
from forktune.models.build import build_model
from forktune.models.device import favoured_dtype
from forktune.models.files.locate import ModelLocation
from forktune.models.io.processors import build_renderer, load_processor
from forktune.models.loaded_model import LoadedModel
from forktune.models.options import ALL_OPTIMIZATIONS, Optimizations, Runtime, Trainable
from forktune.models.scoring.plan import Head
from forktune.models.self_check import float16
from forktune.models.self_check.plan import with_checked_plan

_EMULATED_BFLOAT16 = "This GPU only emulates bfloat16, and has no fused attention for it. Use model.dtype=auto."


@dataclass(frozen=True)
class Uses:
    """What will be asked of the policy, which decides the checks that are worth their time."""

    samples: bool = False
    scores_samples: bool = False  # many for each prompt, with gradients or without
    longest_tokens: int = 0  # the size of the largest fork that will be trained on
    began_in: str | None = None  # the dtype of a run that goes on


class _Overflows(Exception):
    """A model has failed its check in float16."""


@progress.task("Loading the models")
@explaining_a_lack_of_memory("while loading the models", WEIGHTS_ADVICE)
def load_models(
    plan: ModelPlan,
    renderer: Renderer,
    probe_row: Row,
    settings: schema.Train,
    processes: ProcessGroup,
    uses: Uses,
    optimizations: Optimizations = ALL_OPTIMIZATIONS,
) -> Models:
    """Load the policy, the reference and the reward models, and check each one's shortcuts on `probe_row`."""

    def load_in(dtype: str) -> Models:
        runtime = _runtime(dtype, plan.settings, settings, processes, optimizations)
        return _load(plan, renderer, probe_row, settings, processes, uses, runtime)

    favoured = favoured_dtype(processes.device)
    if favoured == "float16" and plan.settings.dtype == "bfloat16":
        log.warning(_EMULATED_BFLOAT16)
    if favoured == "float16" and uses.began_in == "float32":
        favoured = "float32"
    random_state = torch.get_rng_state()  # it gives LoRA's starting values
    try:
        return load_in(plan.settings.dtype_or(favoured))
    except _Overflows as overflow:
        reason = str(overflow)
    if plan.settings.dtype == "float16":
        raise InputError(f"model.dtype: float16 cannot hold this model, as {reason}. Use auto, or float32.")
    log.warning(f"This GPU has no bfloat16, and {reason}. So the run computes in float32, which needs more memory.")
    torch.set_rng_state(random_state)
    return load_in("float32")


def _load(
    plan: ModelPlan,
    renderer: Renderer,
    probe_row: Row,
    settings: schema.Train,
    processes: ProcessGroup,
    uses: Uses,
    runtime: Runtime,
) -> Models:
    probe = renderer.prompt_fork(probe_row)
    rows = memory.RowSizes(max(uses.longest_tokens, probe_row.tokens), probe_row.tokens, probe.media)
    needs = memory.estimate(plan, settings, processes.size, runtime.dtype.itemsize, rows)
    free_bytes = memory.least_free_bytes(processes)
    if uses.longest_tokens:
        memory.compare(needs, rows.longest_tokens, free_bytes, processes)
    batcher = MicroBatcher(processes, memory.token_budget(settings, needs, free_bytes, processes.device.type == "cuda"))
    loader = _Loader(runtime, batcher, settings.layout, probe_row)

    policy = loader.policy(plan, renderer, probe, uses)
    reference = None if plan.reference is None else loader.frozen(plan.reference, None, policy, renderer)
    reward_models = {
        request: loader.frozen(found, request.head, policy, _reward_renderer(request, found, plan.location, renderer))
        for request, found in plan.reward_models.items()
    }
    teacher = plan.local_teacher and loader.teacher(plan.local_teacher, policy, plan.teacher_may_share_weights, uses)
    token_bytes = needs.per_sampled_token
    return Models(
        policy,
        reference,
        reward_models,
        renderer,
        batcher,
        token_bytes,
        loader.check_seconds,
        teacher,
        plan.teacher and plan.teacher.view,
    )


@dataclass
class _Loader:
    runtime: Runtime
    batcher: MicroBatcher
    layout: str
    probe_row: Row
    check_seconds: float = 0.0

    def policy(self, plan: ModelPlan, renderer: Renderer, probe: Fork, uses: Uses) -> LoadedModel:
        may_share_weights = [found for request, found in plan.reward_models.items() if request.head is None]
        may_share_weights += filter(None, [plan.reference])
        may_share_weights += [plan.teacher.location] if plan.teacher and plan.teacher_may_share_weights else []
        model = build_model(plan.location, plan.trainable, self.runtime, plan.head, may_share_weights, plan.end_of_turn)
        if model.trainable.token_ids != plan.trainable.token_ids:
            token = renderer.tokenizer.convert_ids_to_tokens(renderer.end_of_turn)
            log.info(f"  and the rows of {token}, which ends each turn, and which the model has never learned")
        return self._checked(model, probe, self.layout, uses)

    def frozen(
        self, location: ModelLocation, head: Head | None, policy: LoadedModel, renderer: Renderer
    ) -> FrozenModel:
        if head is None and location in policy.switchable:
            return FrozenModel(location, policy, renderer, self.batcher)
        # A reward model keeps the precision that it was saved in, whatever the policy is quantised to.
        quantize = self.runtime.quantize if head is None else None
        example = self.probe_row.example
        if example.is_document:
            probe = renderer.prompt_fork(self.probe_row)
        else:
            probe = renderer.first_prompt(example.with_responses([]).with_media_of(renderer.placeholders))
        return self._apart(location, head, renderer, quantize, probe, Uses())

    def teacher(self, plan: TeacherPlan, policy: LoadedModel, may_share_weights: bool, uses: Uses) -> FrozenModel:
        location, view = plan.location, plan.view
        if may_share_weights and location in policy.switchable:
            return FrozenModel(location, policy, view.renderer, self.batcher)
        probe = view.prompt(self.probe_row).fork
        return self._apart(
            location, None, view.renderer, plan.quantize, probe, Uses(scores_samples=uses.scores_samples)
        )

    def _apart(
        self, location: ModelLocation, head: Head | None, renderer: Renderer, quantize: Any, probe: Fork, uses: Uses
    ) -> FrozenModel:
        """Load a frozen model with weights of its own."""
        runtime = dataclasses.replace(self.runtime, gradient_checkpointing=False, compile=False, quantize=quantize)
        model = build_model(location, Trainable(), runtime, head, frozen_models=[location])
        layout = "padded" if self.layout == "padded" else "auto"  # `shared` is a demand on the policy alone
        return FrozenModel(location, self._checked(model, probe, layout, uses), renderer, self.batcher)

    def _checked(self, model: LoadedModel, probe: Fork, layout: str, uses: Uses) -> LoadedModel:
        started = time.perf_counter()
        with (
            explaining_a_lack_of_memory("on a single row, at start-up", MEMORY_ADVICE),
            torch.compiler.set_stance("force_eager"),  # the checks' passes are not worth graphs of their own
        ):
            on_any_rank = self.batcher.processes.on_any_rank
            if model.scorer.dtype == torch.float16:
                reason = float16.overflows(model.scorer, probe)
                if on_any_rank(reason is not None):
                    raise _Overflows(reason or "float16 failed its check in another process")
            model = with_checked_plan(model, probe, layout, on_any_rank, uses.samples, uses.scores_samples)
        self.check_seconds += time.perf_counter() - started
        return model


def _reward_renderer(
    request: FrozenRequest, reward: ModelLocation, policy: ModelLocation, policy_renderer: Renderer
) -> Renderer:
    options = provenance.options_for_reward(reward.folder, policy_renderer.options)
    if request.head is None and reward.base == policy.base:
        return build_renderer(reward, policy_renderer.processor, options, policy_renderer.max_length)
    return build_renderer(reward, load_processor(reward, {}), options)


def _runtime(
    dtype: str, model: schema.Model, train: schema.Train, processes: ProcessGroup, optimizations: Optimizations
) -> Runtime:
    return Runtime(
        device=processes.device,
        dtype=getattr(torch, dtype),
        quantize=model.quantize,
        weights_mesh=processes.weights_mesh,
        sequence_group=processes.sequence_group,
        gradient_checkpointing=train.gradient_checkpointing,
        offload_activations=train.offload_activations,
        compile=train.compile,
        tower_cache_bytes=int(train.encoder_cache_gb * 1e9),
        optimizations=optimizations,
    )
