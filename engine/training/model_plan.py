"""What of the policy will train, worked out without its weights. `check` and `train` both begin with this."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from forktune.data.errors import InputError, nearest
from forktune.data.rendering.renderer import Renderer
from forktune.engine.config import Config, schema
from forktune.models import families, placement, untrained
from forktune.models.adapters import summary
from forktune.models.adapters.adapter_set import Adapters
from forktune.models.build import dry_build
from forktune.models.io import quantization
from forktune.models.io.locate import ModelLocation
from forktune.models.loaded_model import LoadedModel
from forktune.models.options import LoraOptions, Trainable
from forktune.models.patches import token_rows

Shapes = Mapping[str, Sequence[int]]  # of the parameters that a checkpoint holds, by name

_NEW_PROJECTOR_RATE = 1e-2  # at a rate for fine-tuning, random weights stay random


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


def trainable_of(
    config: Config, location: ModelLocation, renderer: Renderer, has_media: bool = True, saved: Shapes | None = None
) -> Trainable:
    """Return what the config names, and an untrained projector. Only the weights show an untrained end-of-turn token.

    So `build_model` adds that token to a new run, and its row in the checkpoint tells a resumed one.
    """
    trainable = _named_in(config.model, renderer)
    saved_rows = [shape[0] for name, shape in (saved or {}).items() if name.endswith(token_rows.PARAMETER)]
    if max(saved_rows, default=0) > len(trainable.token_ids):
        trainable = trainable.with_token(renderer.end_of_turn)
    return _with_untrained_projector(trainable, config, location, has_media, saved)


def _with_untrained_projector(
    trainable: Trainable, config: Config, location: ModelLocation, has_media: bool, saved: Shapes | None
) -> Trainable:
    if not untrained.has_marked_projector(location.config()):
        return trainable
    model = dry_build(location, Trainable()).model
    if not untrained.has_marked_projector(model.config):  # its adapter holds a trained one
        return trainable
    if saved is None:
        trains = has_media
    else:
        trains = untrained.holds_projector(model, [name.removeprefix("model.") for name in saved])
    return replace(trainable, projectors=True, projector_rate=_projector_rate(config)) if trains else trainable


def _projector_rate(config: Config) -> float:
    """It is never slower than the rest. Below the method's own rate it slows with the rest, so a lower rate helps."""
    rates = config.spec.learning_rates
    model = config.model
    usual = rates.full if model.lora is None and (model.train_language_model or model.train_encoder) else rates.lora
    rate = float(config.train.learning_rate)
    if model.train_projector and rate != usual:  # the config names both the projector and a rate for it
        return 1.0
    return max(1.0, _NEW_PROJECTOR_RATE / max(usual, rate))


def _named_in(model: schema.Model, renderer: Renderer) -> Trainable:
    lora = None
    if model.lora is not None:
        lora = LoraOptions(
            **model.lora.model_dump(exclude={"tokens"}),
            language_model=model.train_language_model,
            token_ids=_token_ids(model.lora.tokens, renderer),
        )
    return Trainable(lora, model.trains_whole_language_model, model.train_encoder, model.train_projector)


def _token_ids(tokens: list[str], renderer: Renderer) -> tuple[int, ...]:
    vocabulary = renderer.tokenizer.get_vocab() if tokens else {}
    for token in tokens:
        if token not in vocabulary:
            hint = nearest(token, renderer.tokenizer.get_added_vocab())
            raise InputError(f"model.lora.tokens: {token!r} is not one token of this model. {hint:.200}")
        if vocabulary[token] >= renderer.options.embedding_rows:
            raise InputError(f"model.lora.tokens: the model has no embedding for {token!r}. Resize the model first.")
    return tuple(dict.fromkeys(vocabulary[token] for token in tokens))


def check_can_stop(policy: LoadedModel, stops: Collection[int]) -> None:
    """For a run on a server, which cannot take a token's trained rows. Every rank calls this."""
    head = placement.gathered([("head", policy.scorer.model.get_output_embeddings().weight)], keep=True)["head"]
    if all(untrained.never_learned(head, token) for token in stops if token < len(head)):
        raise InputError(
            "rollout.server: the model has never learned a token that ends a turn, and a server cannot take the rows "
            "that would teach it one. Remove rollout.server."
        )
