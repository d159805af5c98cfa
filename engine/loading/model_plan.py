"""Which models a command loads and what of the policy trains, worked out without any weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from forktune.data.errors import InputError
from forktune.data.rendering.renderer import Renderer
from forktune.engine.config import Config, RewardSettings, schema
from forktune.engine.distributed.run_models import FrozenRequest
from forktune.engine.loading.teacher import TeacherPlan, plan_teacher
from forktune.engine.methods.loss_binding import BoundLoss, needs_reference
from forktune.engine.rewards.combined import frozen_requests
from forktune.engine.store import provenance
from forktune.engine.store.folder import RunFolder
from forktune.engine.store.pins import Pins
from forktune.engine.store.saved_step import find_model, step_at
from forktune.engine.store.trainable import Shapes, trainable_of
from forktune.models import families, untrained
from forktune.models.adapters import summary
from forktune.models.adapters.adapter_set import Adapters
from forktune.models.build import dry_build
from forktune.models.files.locate import ModelLocation
from forktune.models.io import quantization
from forktune.models.io.processors import vocabulary_of
from forktune.models.mesh import Sharding
from forktune.models.options import Trainable
from forktune.models.scoring.plan import Head

_FROZEN = Trainable()


@dataclass(frozen=True)
class ModelPlan:
    settings: schema.Model
    location: ModelLocation
    trainable: Trainable
    adapters: Adapters  # on a model without weights
    head: Head | None
    reference: ModelLocation | None
    rewards: Sequence[RewardSettings]
    reward_models: dict[FrozenRequest, ModelLocation]  # those that score forks
    teacher: TeacherPlan | None = None
    end_of_turn: int | None = None  # which trains too, if the weights show that it never has

    @property
    def local_teacher(self) -> TeacherPlan | None:
        return self.teacher if self.teacher is not None and self.teacher.is_local else None

    @property
    def teacher_may_share_weights(self) -> bool:
        return self.local_teacher is not None and self.local_teacher.quantize == self.settings.quantize


def plan_model(
    model: schema.Model,
    location: ModelLocation,
    shard: Sharding,
    trainable: Trainable = _FROZEN,
    head: Head | None = None,
    reference: ModelLocation | None = None,
    rewards: Sequence[RewardSettings] = (),
    teacher: TeacherPlan | None = None,
) -> ModelPlan:
    quantization.check(location.config(), location.base, model.quantize, bool(shard) and not trainable.language_model)
    reward_models = find_reward_models(model, location, rewards)
    adapters = dry_build(location, trainable)
    return ModelPlan(model, location, trainable, adapters, head, reference, rewards, reward_models, teacher)


def plan_training(
    config: Config,
    location: ModelLocation,
    renderer: Renderer,
    loss: BoundLoss | None = None,
    has_media: bool = True,
    saved: Shapes | None = None,
) -> ModelPlan:
    """`has_media` is of the rows or episodes. A run resumed from a checkpoint trains just what is `saved` there."""
    model = config.model
    reference = find_reference(model, location, renderer, model.reference) if needs_reference(config, loss) else None
    trainable = trainable_of(config, location, renderer, has_media, saved)
    rewards = list(config.all_rewards.values())
    teacher = plan_teacher(config, location, renderer)
    plan = plan_model(model, location, config.train.shard, trainable, config.spec.head, reference, rewards, teacher)

    plan.adapters.check_can_merge()
    if trainable.towers and not families.towers(plan.adapters.model):
        raise InputError(f"model.train_encoder: {model.name} has no tower. Use model.train_projector.")
    if model.train_projector and not families.projectors(plan.adapters.model):
        raise InputError(f"model.train_projector: {model.name} has no projector. Remove it.")
    if config.train.layout == "shared" and (reason := families.why_not_shared(plan.adapters.model)):
        raise InputError(f"This model cannot use the shared layout: {reason}. Set train.layout=auto.")
    if config.train.sequence_parallel > 1:
        reason = families.why_not_shared(plan.adapters.model) or families.why_not_sliced(plan.adapters.model)
        if reason:
            raise InputError(f"train.sequence_parallel: {reason}. Set it to 1.")
    if config.rollout.server is not None:
        check_server_can_sample(plan.adapters, trainable, model.quantize)
    elif saved is None:
        plan = replace(plan, end_of_turn=renderer.end_of_turn)
    return plan


def description(plan: ModelPlan, learning_rate: float) -> list[str]:
    trainable, model = plan.trainable, plan.adapters.model
    lines = [] if trainable.lora is None else [summary.describe(plan.adapters, trainable.lora)]
    if trainable.projectors and untrained.has_marked_projector(model.config):
        rate = trainable.projector_rate * learning_rate
        lines.append(f"The projector is untrained, so it trains, at a learning rate of {rate:g}.")
    if plan.settings.quantize and families.expert_weights(model):
        lines.append("model.quantize leaves the experts as they are, since bitsandbytes has no layer for them.")
    return lines


def check_server_can_sample(adapters: Adapters, trainable: Trainable, quantize: str | None) -> None:
    """A server takes either LoRA on the language model's linear layers, or all the weights."""
    config = adapters.model.config
    if families.transcribes(config):
        raise InputError("rollout.server: Whisper samples only in this process. Remove it.")
    if not adapters.active:
        if quantize:
            raise InputError("rollout.server: quantised weights cannot be sent. Remove this or model.quantize.")
        return
    if not families.has_lora_in_vllm(config):
        raise InputError("rollout.server: vLLM has no LoRA for this model's family. Remove this or model.lora.")
    if adapters.start is not None and adapters.start.stored.changes_base:
        raise InputError(
            "rollout.server: this model changes more than a server's adapter can. Export it, serve the export, and "
            "use that as the model."
        )
    if trainable.token_ids or trainable.projectors or trainable.towers:
        what = "token embeddings" if trainable.token_ids else "the projector or an encoder"
        raise InputError(f"rollout.server: this run trains {what} beside LoRA, which a server cannot take. Remove it.")


def find_reference(model: schema.Model, policy: ModelLocation, renderer: Renderer, name: str | None) -> ModelLocation:
    if name is None:
        return policy  # as it is at step 0
    reference = _find(model, policy, name)
    if vocabulary_of(reference) != renderer.tokenizer.get_vocab():
        raise InputError("model.reference has another vocabulary than model.name. Choose one with the same.")
    return reference


def find_reward_models(
    model: schema.Model, policy: ModelLocation, rewards: Sequence[RewardSettings]
) -> dict[FrozenRequest, ModelLocation]:
    """An implicit reward asks for a run's model and then for that run's reference, which is to be as the run had it."""
    found = {}
    trained_against: dict[str | None, RunFolder] = {}
    for request in frozen_requests(rewards, model.trust_remote_code):
        run = trained_against.get(request.name) if request.head is None else None
        if run is None:
            found[request] = _find(model, policy, request.name)
        else:
            revision = run.config().model.revision if request.name == run.record.origin["start"] else None
            with Pins.of(run).applied():
                found[request] = find_model(request.name, revision, model.trust_remote_code)
        saved = step_at(str(found[request].folder))
        if request.head is None and saved is not None:
            trained_against[provenance.read(saved.model).get("reference")] = saved.folder
    return found


def _find(model: schema.Model, policy: ModelLocation, name: str) -> ModelLocation:
    """A name that is the policy's own, or its base's, means the same revision."""
    revisions = {policy.base: policy.revision, model.name: model.revision}
    return find_model(name, revisions.get(name), model.trust_remote_code)
