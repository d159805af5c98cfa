"""What of the policy will train, worked out without its weights. `check` and `train` both begin with this."""

from collections.abc import Collection
from dataclasses import dataclass

from forktune.data.errors import InputError
from forktune.data.rendering.renderer import Renderer
from forktune.engine.config import Config
from forktune.engine.store.trainable import Shapes, trainable_of
from forktune.models import families, placement, untrained
from forktune.models.adapters import summary
from forktune.models.adapters.adapter_set import Adapters
from forktune.models.build import dry_build
from forktune.models.files.locate import ModelLocation
from forktune.models.io import quantization
from forktune.models.loaded_model import LoadedModel
from forktune.models.options import Trainable


@dataclass(frozen=True)
class ModelPlan:
    location: ModelLocation
    trainable: Trainable
    adapters: Adapters  # on a model without weights
    description: list[str]


def plan_model(
    config: Config,
    location: ModelLocation,
    renderer: Renderer,
    trains: bool = True,
    has_media: bool = True,
    saved: Shapes | None = None,
) -> ModelPlan:
    """`has_media` is of the training rows. A run that goes on from a checkpoint trains just what is `saved` there."""
    model = config.model
    quantization.check(location.config(), location.base, model.quantize, config.train.shard and model.lora is not None)
    trainable = trainable_of(config, location, renderer, has_media, saved) if trains else Trainable()
    adapters = dry_build(location, trainable)
    if trains:
        adapters.check_can_merge()
    if trainable.towers and not families.towers(adapters.model):
        raise InputError(f"model.train_encoder: {model.name} has no tower. Use model.train_projector.")

    if config.rollout.server is not None:
        _check_server_can_sample(model.name, adapters, trainable)

    description = []
    if trainable.lora is not None:
        description.append(summary.describe(adapters, trainable.lora))
    if trainable.projectors and untrained.has_marked_projector(adapters.model.config):
        rate = trainable.projector_rate * float(config.train.learning_rate)
        description.append(f"The projector is untrained, so it trains, at a learning rate of {rate:g}.")
    if model.quantize and families.expert_weights(adapters.model):
        description.append("model.quantize leaves the experts as they are, since bitsandbytes has no layer for them.")
    return ModelPlan(location, trainable, adapters, description)


def _check_server_can_sample(name: str, adapters: Adapters, trainable: Trainable) -> None:
    if not families.has_lora_in_vllm(adapters.model.config):
        raise InputError(f"rollout.server: vLLM has no LoRA for {name}'s family. Remove it.")
    if adapters.start is not None and adapters.start.stored.changes_base:
        raise InputError(
            f"rollout.server: {name} changes more than a server's adapter can. Export it, serve the export, and start "
            "from that."
        )
    if trainable.token_ids:
        raise InputError("rollout.server: this run trains a token's rows, which a server cannot take. Remove it.")


def check_can_stop(policy: LoadedModel, stops: Collection[int]) -> None:
    """For a run on a server, which cannot take a token's trained rows. Every rank calls this."""
    head = placement.gathered([("head", policy.scorer.model.get_output_embeddings().weight)], keep=True)["head"]
    if all(untrained.never_learned(head, token) for token in stops if token < len(head)):
        raise InputError(
            "rollout.server: the model has never learned a token that ends a turn, and a server cannot take the rows "
            "that would teach it one. Remove rollout.server."
        )
