"""All of a run's models. `load_models` is the one way to get them, and it returns them ready for use."""

import dataclasses
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from forktune.data import progress
from forktune.data.cache import Dependencies
from forktune.data.errors import InputError
from forktune.data.fork import Fork
from forktune.data.log import log
from forktune.data.rendering.renderer import Renderer
from forktune.data.row import Row
from forktune.engine.config import Config
from forktune.engine.distributed.frozen_model import FrozenModel, FrozenRequest
from forktune.engine.distributed.micro_batches import MEMORY_ADVICE, WEIGHTS_ADVICE, MicroBatcher
from forktune.engine.distributed.process_group import Cluster
from forktune.engine.interruptions import explaining_a_lack_of_memory
from forktune.engine.loading import fitting, memory
from forktune.engine.loading.model_plan import check_can_stop, plan_model
from forktune.engine.loading.user_code import UserCode, needs_reference
from forktune.engine.rewards import Rewards, build_rewards, frozen_requests
from forktune.engine.rewards.base import RewardContext
from forktune.engine.rollouts.generator import Generator
from forktune.engine.rollouts.local_sampler import LocalSampler
from forktune.engine.store import provenance
from forktune.engine.store.folder import REFERENCE, STARTING_MODEL, RunFolder
from forktune.engine.store.pins import Pins
from forktune.engine.store.saved_step import find_model, step_at
from forktune.engine.store.trainable import Shapes
from forktune.models.build import build_model
from forktune.models.device import favours_bfloat16
from forktune.models.families import stop_ids
from forktune.models.files.locate import ModelLocation
from forktune.models.io.processors import build_renderer, load_processor
from forktune.models.loaded_model import LoadedModel
from forktune.models.options import Optimizations, Runtime, Trainable
from forktune.models.sampling.interface import Sampler, Stops
from forktune.models.scoring.plan import Head
from forktune.models.self_check.plan import with_checked_plan

# To train, to score held-out rows with the reference and the rewards, to sample and reward answers, or only to answer.
Purpose = Literal["train", "evaluate", "sample", "generate"]

_NO_BFLOAT16 = (
    "This GPU has no bfloat16, so the run computes in float32. If the weights do not fit, set model.quantize."
)
_EMULATED_BFLOAT16 = (
    "This GPU only emulates bfloat16, and has no fused attention for it. model.dtype=auto would compute in float32."
)


@dataclass(frozen=True)
class ModelSet:
    policy: LoadedModel
    reference: FrozenModel | None  # where the method and its loss need one
    rewards: Rewards
    eval_rewards: Rewards
    renderer: Renderer
    generator: Generator
    batcher: MicroBatcher
    cluster: Cluster
    loaded: list[LoadedModel]  # the policy, and each frozen model that has weights of its own
    self_check_seconds: float
    commits: dict[str, str | None]  # of the models from the Hub, as `Pins` takes them

    @property
    def dependencies(self) -> Dependencies:
        """What a run's results depend on among its models."""
        together = self.policy.location.dependencies().owned_by(STARTING_MODEL) | self.rewards.dependencies
        together |= self.eval_rewards.dependencies.owned_by("evaluation")
        return together if self.reference is None else together | self.reference.dependencies.owned_by(REFERENCE)

    def end_batch(self) -> None:
        """Let go of the tower outputs that were held for this batch."""
        for model in self.loaded:
            model.tower_cache.end_batch()


@progress.task("Loading the models")
@explaining_a_lack_of_memory("while loading the models", WEIGHTS_ADVICE)
def load_models(
    config: Config,
    cluster: Cluster,
    location: ModelLocation,
    renderer: Renderer,
    probe_row: Row,
    user_code: UserCode,
    purpose: Purpose,
    optimizations: Optimizations,
    longest_tokens: int = 0,
    saved: Shapes | None = None,
    pins: Pins | None = None,
) -> ModelSet:
    """Load the policy from `location`, with its reference and rewards, and check each model's plan on `probe_row`.

    `longest_tokens` is the size of the largest fork, for the estimate of memory. `saved` is of the checkpoint that
    the run goes on from. `pins` are by default those of the run in `output_dir`.
    """
    pins = pins or Pins.of(RunFolder(str(config.output_dir)))
    pins.commits |= location.commits
    if purpose == "generate":
        config = config.model_copy(update={"rewards": [], "eval_rewards": []})
    reference_location = None
    if purpose not in ("train", "evaluate"):  # nor does the estimate then look for a reference, which may have gone
        config = config.model_copy(update={"model": config.model.model_copy(update={"reference": None})})
    with pins.applied():
        if purpose in ("train", "evaluate") and needs_reference(config, user_code.loss):
            reference_location = find_reference(config, location, renderer)
        reward_locations = _find_rewards(config, location)
    may_share_weights = [found for request, found in reward_locations.items() if request.head is None]
    if reference_location is not None:
        may_share_weights.append(reference_location)

    probe = renderer.prompt_fork(probe_row)
    plan = plan_model(config, location, renderer, purpose == "train", bool(probe.media), saved)
    for line in plan.description:
        log.info(line)
    runtime = _runtime(config, cluster, optimizations)
    rows = memory.RowSizes(max(longest_tokens, probe_row.tokens), probe_row.tokens, probe.media)
    with pins.applied():
        needs = memory.estimate(config, plan, cluster.size, runtime.dtype.itemsize, rows, user_code.loss)
    free_bytes = fitting.least_free_bytes(cluster)
    if purpose == "train":
        fitting.compare(needs, rows.longest_tokens, free_bytes, cluster)
    batcher = MicroBatcher(cluster, fitting.token_budget(config, needs, free_bytes, cluster.device.type == "cuda"))
    loader = _Loader(config, runtime, batcher)

    torch.manual_seed(config.seed)  # LoRA's starting values, the same on every rank
    end_of_turn = renderer.end_of_turn if saved is None and config.rollout.server is None else None
    policy = build_model(location, plan.trainable, runtime, config.spec.head, may_share_weights, end_of_turn)
    if policy.trainable.token_ids != plan.trainable.token_ids:
        token = renderer.tokenizer.convert_ids_to_tokens(renderer.end_of_turn)
        log.info(f"  and the rows of {token}, which ends each turn, and which the model has never learned")
    layout = "padded" if purpose == "generate" else config.train.layout  # answering has no forks to share
    policy = loader.checked(policy, probe, layout, config.spec.samples_responses)

    reference = None
    if reference_location is not None:
        reference = loader.frozen(reference_location, None, policy, renderer, probe_row)
    frozen_models = {}
    for request, found in reward_locations.items():
        reward_renderer = _reward_renderer(request, found, location, renderer)
        frozen_models[request] = loader.frozen(found, request.head, policy, reward_renderer, probe_row)
    context = RewardContext(
        renderer, runtime, config.model.trust_remote_code, frozen_models, config.rollout.max_new_tokens
    )
    eval_context = dataclasses.replace(context, max_new_tokens=config.eval_answer_tokens)
    with pins.applied():
        rewards = build_rewards(config.rewards, context, user_code.reward_functions, user_code.more_rewards)
        eval_rewards = build_rewards(config.eval_rewards, eval_context, user_code.reward_functions)

    stops = Stops(
        stop_ids(policy.scorer.model, renderer.end_of_turn, renderer.tokenizer.eos_token_id), renderer.response_text
    )
    sampler: Sampler = LocalSampler(policy, batcher, stops, needs.per_sampled_token, config.rollout.compile)
    if config.rollout.server is not None:
        from forktune.engine.rollouts.server_sampler import ServerSampler  # it needs an extra

        check_can_stop(policy, stops.ids)
        sampler = ServerSampler(config.rollout.server, policy, cluster, stops, Path(str(config.output_dir)))
    generator = Generator(sampler, policy, renderer, cluster, config.seed)
    return ModelSet(
        policy,
        reference,
        rewards,
        eval_rewards,
        renderer,
        generator,
        batcher,
        cluster,
        loader.loaded,
        loader.self_check_seconds,
        pins.content,
    )


class _Loader:
    """Keeps count of the models that were loaded, and of the time that their checks took."""

    def __init__(self, config: Config, runtime: Runtime, batcher: MicroBatcher) -> None:
        # `train.layout: shared` is a demand on the policy alone.
        self.frozen_layout = "padded" if config.train.layout == "padded" else "auto"
        self.runtime = dataclasses.replace(runtime, gradient_checkpointing=False, compile=False)
        self.batcher = batcher
        self.loaded: list[LoadedModel] = []
        self.self_check_seconds = 0.0

    def checked(self, model: LoadedModel, probe: Fork, layout: str, rolls_out: bool = False) -> LoadedModel:
        started = time.perf_counter()
        with (
            explaining_a_lack_of_memory("on a single row, at start-up", MEMORY_ADVICE),
            torch.compiler.set_stance("force_eager"),  # the checks' passes are not worth graphs of their own
        ):
            model = with_checked_plan(model, probe, layout, self.batcher.cluster.on_any_rank, rolls_out)
        self.self_check_seconds += time.perf_counter() - started
        self.loaded.append(model)
        return model

    def frozen(
        self, location: ModelLocation, head: Head | None, policy: LoadedModel, renderer: Renderer, probe_row: Row
    ) -> FrozenModel:
        if head is None and location in policy.hosted:
            return FrozenModel(location, policy, renderer, self.batcher)
        # A reward model keeps the precision that it was saved in, whatever the policy is quantised to.
        runtime = self.runtime if head is None else dataclasses.replace(self.runtime, quantize=None)
        model = build_model(location, Trainable(), runtime, head, frozen_models=[location])
        example = probe_row.example.with_responses([]).with_media_of(renderer.placeholders)
        probe = renderer.first_prompt(example)
        return FrozenModel(location, self.checked(model, probe, self.frozen_layout), renderer, self.batcher)


def _reward_renderer(
    request: FrozenRequest, reward: ModelLocation, policy: ModelLocation, policy_renderer: Renderer
) -> Renderer:
    options = provenance.options_for_reward(reward.folder, policy_renderer.options)
    if request.head is None and reward.base == policy.base:
        return build_renderer(reward, policy_renderer.processor, options, policy_renderer.max_length)
    return build_renderer(reward, load_processor(reward, {}), options)


def _runtime(config: Config, cluster: Cluster, optimizations: Optimizations) -> Runtime:
    has_bfloat16 = favours_bfloat16(cluster.device)
    in_bfloat16 = config.model.computes_in_bfloat16(has_bfloat16)
    if cluster.device.type == "cuda" and not has_bfloat16 and config.model.dtype != "float32":
        log.warning(_EMULATED_BFLOAT16 if in_bfloat16 else _NO_BFLOAT16)
    return Runtime(
        device=cluster.device,
        dtype=torch.bfloat16 if in_bfloat16 else torch.float32,
        quantize=config.model.quantize,
        shard=cluster.sharded,
        gradient_checkpointing=config.train.gradient_checkpointing,
        compile=config.train.compile,
        tower_cache_bytes=int(config.train.encoder_cache_gb * 1e9),
        optimizations=optimizations,
    )


def find_reference(config: Config, policy: ModelLocation, renderer: Renderer) -> ModelLocation:
    if config.model.reference is None:
        return policy  # as it is at step 0
    reference = _find(config, policy, config.model.reference)
    processor = load_processor(reference, {})
    if getattr(processor, "tokenizer", processor).get_vocab() != renderer.tokenizer.get_vocab():
        raise InputError("model.reference has another vocabulary than model.name. Choose one with the same.")
    return reference


def _find_rewards(config: Config, policy: ModelLocation) -> dict[FrozenRequest, ModelLocation]:
    """An implicit reward asks for a run's model and then for that run's reference, which is to be as the run had it."""
    found = {}
    trained_against: dict[str | None, RunFolder] = {}
    for request in frozen_requests(config):
        run = trained_against.get(request.name) if request.head is None else None
        if run is None:
            found[request] = _find(config, policy, request.name)
        else:
            revision = run.config().model.revision if request.name == run.origin()["start"] else None
            with Pins.of(run).applied():
                found[request] = find_model(request.name, revision, config.model.trust_remote_code)
        saved = step_at(str(found[request].folder))
        if request.head is None and saved is not None:
            trained_against[provenance.read(saved.model).get("reference")] = saved.folder
    return found


def _find(config: Config, policy: ModelLocation, name: str) -> ModelLocation:
    """A name that is the policy's own, or its base's, means the same revision."""
    revisions = {policy.base: policy.revision, config.model.name: config.model.revision}
    return find_model(name, revisions.get(name), config.model.trust_remote_code)
