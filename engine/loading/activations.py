"""An estimate of what a token takes in a pass, from its layers' shapes. The tests hold it to counted bytes."""

from typing import Any, NamedTuple

from torch import nn
from transformers.pytorch_utils import Conv1D

from forktune.engine.config import schema
from forktune.engine.distributed.run_models import TokenBytes
from forktune.engine.loading.model_plan import ModelPlan
from forktune.models import families

_FLOAT32 = 4


class _Setting(NamedTuple):
    model: Any
    value_bytes: int
    trains_whole: bool
    fuses_lora: bool
    stream_bytes: int  # of a number in the residual stream, and in the experts' products


def token_bytes(plan: ModelPlan, train: schema.Train, value_bytes: int, longest: int) -> tuple[float, TokenBytes]:
    """Return the bytes of a token that is trained on, and of one that is sampled."""
    model = plan.adapters.model
    width, feed_forward_width, key_width, heads = families.widths(model)
    trains_whole = plan.trainable.language_model
    fuses_lora = plan.trainable.lora is not None and not (plan.settings.quantize or plan.trainable.lora.dropout)
    # Autocast touches neither, so they are as the weights: trained ones are float32 unless they are gathered.
    stream_bytes = _FLOAT32 if trains_whole and not train.shard else value_bytes
    setting = _Setting(model, value_bytes, trains_whole, fuses_lora, stream_bytes)
    by_block = [_kept_by(block, setting) for block in families.blocks(families.decoder(model), model)] or [0.0]
    sampled = TokenBytes(cached=2 * value_bytes * len(by_block) * key_width, passing=max(by_block) / 2)

    is_padded = train.layout == "padded" or families.why_not_shared(model) is not None
    if is_padded and model.config.get_text_config()._attn_implementation == "eager":
        # It keeps each head's scores of all the keys, and their softmax in float32.
        by_block = [kept + heads * longest * (value_bytes + _FLOAT32) for kept in by_block]

    head = 3 * _FLOAT32 * width  # the last norm's input, its output, and that one's gradient
    if not train.gradient_checkpointing:
        return sum(by_block) + head, sampled
    # bitsandbytes' 8-bit layers hold on to their inputs in a way that checkpointing cannot undo.
    kept_by_each = 3 * width + feed_forward_width if plan.settings.quantize == "8bit" else 0
    kept_by_each += 0 if train.offload_activations else width  # its input
    return max(by_block) + stream_bytes * kept_by_each * len(by_block) + head, sampled


def _kept_by(block: nn.Module, setting: _Setting) -> float:
    """Return the bytes that a block keeps of a token for the backward pass."""
    layers = {name: layer for name, layer in block.named_modules() if "lora_" not in name}
    matrices = {name: _sides(layer) for name, layer in layers.items() if isinstance(layer, nn.Linear | Conv1D)}
    # Each linear layer's input and output, and the activation between the two widest.
    values = sum(map(sum, matrices.values())) + max((inputs for inputs, _ in matrices.values()), default=0)
    if setting.fuses_lora:  # it computes a gate's activation and product again
        values -= sum(2 * layer.down_proj.in_features for layer in layers.values() if families.is_silu_gated(layer))

    norms = sum(_norm_width(name, layer, layers) for name, layer in layers.items() if "Norm" in type(layer).__name__)
    norm_bytes = _FLOAT32 * norms * (2 if setting.trains_whole else 1)  # a weight's gradient needs the normed input

    # This is for transformers' own code for a recurrence, part of which is in float32. Fused kernels keep less.
    channels = sum(layer.out_proj.in_features for layer in layers.values() if hasattr(layer, "A_log"))
    recurrence_bytes = channels * (7 * _FLOAT32 + 28 * setting.value_bytes)
    return setting.value_bytes * values + norm_bytes + recurrence_bytes + _kept_by_experts(block, setting)


def _sides(layer: Any) -> tuple[int, int]:
    return (layer.nx, layer.nf) if isinstance(layer, Conv1D) else (layer.in_features, layer.out_features)


def _norm_width(name: str, norm: nn.Module, layers: dict[str, Any]) -> int:
    """A norm such as Qwen3's `q_norm` is applied to each head of its projection."""
    projection = layers.get(name.removesuffix("_norm") + "_proj")
    return getattr(projection, "out_features", None) or sum(weight.numel() for weight in norm.parameters(False))


def _kept_by_experts(block: nn.Module, setting: _Setting) -> float:
    """Each expert that a token goes to keeps three vectors of the model's width, and four of its own."""
    weights = families.expert_weights(block).values()
    width = families.widths(setting.model).hidden
    own_width = sum(weight[0].numel() for weight in weights) / (3 * width)
    chosen = getattr(setting.model.config.get_text_config(), "num_experts_per_tok", 0) if weights else 0
    return chosen * setting.stream_bytes * (3 * width + 4 * own_width)
