"""Which weights a run trains: those that its config names, those that never trained, or those of its checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from forktune.data.errors import InputError, nearest
from forktune.data.rendering.renderer import Renderer
from forktune.engine.config import Config, schema
from forktune.models import untrained
from forktune.models.build import dry_build
from forktune.models.files.locate import ModelLocation
from forktune.models.options import LoraOptions, Trainable
from forktune.models.patches import token_rows

Shapes = Mapping[str, Sequence[int]]  # of the parameters that a checkpoint holds, by name


_NEW_PROJECTOR_RATE = 1e-2  # at a rate for fine-tuning, random weights stay random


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
    return _with_own_rates(_with_untrained_projector(trainable, config, location, has_media, saved), config.train)


def _with_own_rates(trainable: Trainable, train: schema.Train) -> Trainable:
    rate = float(train.learning_rate)
    if len(train.learning_rates) > 1 and rate == 0:
        raise InputError("train.learning_rate is 0. To freeze the rest, set model.train_language_model=false.")
    if train.projector_learning_rate is not None:
        if not trainable.projectors:
            raise InputError("train.projector_learning_rate: the projector is frozen. Set model.train_projector=true.")
        trainable = replace(trainable, projector_rate=train.projector_learning_rate / rate)
    if train.encoder_learning_rate is not None:
        if not trainable.trains_towers:
            raise InputError(
                "train.encoder_learning_rate: the encoder is frozen. Set model.train_encoder=true, or "
                "model.lora.encoder=true."
            )
        trainable = replace(trainable, tower_rate=train.encoder_learning_rate / rate)
    return trainable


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
