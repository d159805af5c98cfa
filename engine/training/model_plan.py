"""What of the policy will train, worked out without its weights. `check` and `train` both begin with this."""

from dataclasses import dataclass

from forktune.data.errors import InputError, nearest
from forktune.data.log import log
from forktune.data.rendering.renderer import Renderer
from forktune.engine.config import Config, schema
from forktune.models import families, placement
from forktune.models.adapters import summary
from forktune.models.adapters.adapter_set import Adapters
from forktune.models.build import dry_build
from forktune.models.io import quantization
from forktune.models.io.locate import ModelLocation
from forktune.models.loaded_model import LoadedModel
from forktune.models.options import LoraOptions, Trainable
from forktune.models.untrained import lookalikes


@dataclass(frozen=True)
class ModelPlan:
    location: ModelLocation
    trainable: Trainable
    adapters: Adapters  # on a model without weights
    description: list[str]


def plan_model(config: Config, location: ModelLocation, renderer: Renderer, trains: bool = True) -> ModelPlan:
    model = config.model
    quantization.check(location.config(), location.base, model.quantize, config.train.shard and model.lora is not None)
    trainable = trainable_of(model, renderer) if trains else Trainable()
    adapters = dry_build(location, trainable)
    if trains:
        adapters.check_can_merge()
    if trainable.towers and not families.towers(adapters.model):
        raise InputError(f"model.train_encoder: {model.name} has no tower. Use model.train_projector.")

    if config.rollout.server is not None:
        _check_server_can_sample(model.name, adapters)

    description = []
    if trainable.lora is not None:
        description.append(summary.describe(adapters, trainable.lora))
    if model.quantize and families.expert_weights(adapters.model):
        description.append("model.quantize leaves the experts as they are, since bitsandbytes has no layer for them.")
    return ModelPlan(location, trainable, adapters, description)


def _check_server_can_sample(name: str, adapters: Adapters) -> None:
    if not families.has_lora_in_vllm(adapters.model.config):
        raise InputError(f"rollout.server: vLLM has no LoRA for {name}'s family. Remove it.")
    if adapters.start is not None and adapters.start.stored.changes_base:
        raise InputError(
            f"rollout.server: {name} changes more than a server's adapter can. Export it, serve the export, and start "
            "from that."
        )


def trainable_of(model: schema.Model, renderer: Renderer) -> Trainable:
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


def warn_of_untrained_stop(policy: LoadedModel, renderer: Renderer, is_main: bool) -> None:
    """No adapter below the head can tell a token from others that have the same row in it. Every rank calls this."""
    stop = renderer.end_of_turn
    trainable = policy.trainable
    if trainable.lora is None or stop in trainable.token_ids or policy.plan.head == "reward":
        return
    head = policy.scorer.model.get_output_embeddings()
    weight = placement.gathered([("head", head.weight)], keep=is_main)["head"]
    others = lookalikes(weight, stop) if is_main else 0
    if others:
        token = renderer.tokenizer.convert_ids_to_tokens(stop)
        log.warning(
            f"The model has never learned {token}, which ends each turn: its head cannot tell it from {others} other "
            f"token(s), and LoRA will not teach it to stop. Add model.lora.tokens: [{token!r}]."
        )
