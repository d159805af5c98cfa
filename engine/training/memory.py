"""A run's memory: an estimate from shapes alone, and the micro-batch that fits."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn
from transformers.pytorch_utils import Conv1D

from forktune.engine.config import Config
from forktune.models import families
from forktune.models.adapters.adapter_set import Adapters
from forktune.models.adapters.names import TRAINED
from forktune.models.families import Widths
from forktune.models.options import Trainable

_CPU_TOKENS = 512  # enough to keep a CPU's matrix products busy; more only takes memory
_LEAST_CUDA_TOKENS = 1024
_MOST_CUDA_TOKENS = 16384
WORKING_BYTES = 2 * 2**30  # the head's chunks, one gathered block and the library's workspaces

# Bytes for each weight.
_FLOAT32 = 4
_QUANTIZED = {"8bit": 1, "4bit": 0.5625}  # 4 bits, and a float32 scale for each block of 64
_GRADIENT_AND_STATE = {"adamw": 12, "sgd": 4}


@dataclass(frozen=True)
class Estimate:
    """Bytes on one device."""

    weights: float
    training: float  # gradients and optimizer state
    reference: float
    per_token: float  # activations kept for the backward pass
    per_sampled_token: float  # keys and values, and one block's passing activations

    @property
    def fixed(self) -> float:
        return self.weights + self.training + self.reference + WORKING_BYTES


def estimate(config: Config, adapters: Adapters, trainable: Trainable, devices: int, value_bytes: int) -> Estimate:
    """`adapters` are on the model without weights, and `value_bytes` is the size of a number in the compute dtype."""
    model = config.model
    skeleton = adapters.model
    blocks = families.blocks(families.decoder(skeleton), skeleton)

    # Numbers of weights.
    everything = _count([skeleton])
    trained_whole = _count(families.trained_whole(skeleton, trainable))
    lora = sum(weight.numel() for name, weight in skeleton.named_parameters() if f".{TRAINED}." in name)
    linear_layers = [layer for block in blocks for layer in block.modules() if isinstance(layer, nn.Linear | Conv1D)]
    factors = {layer for name, layer in skeleton.named_modules() if "lora_" in name}
    quantized = _count(set(linear_layers) - factors) if model.quantize else 0
    frozen = everything - trained_whole - quantized

    weight_bytes: float = _FLOAT32 * (trained_whole + lora) + value_bytes * frozen
    if model.quantize:
        weight_bytes += _QUANTIZED[model.quantize] * quantized
    training_bytes = _GRADIENT_AND_STATE[config.train.optimizer] * (trained_whole + lora)
    keeps_start_weights = (
        config.applies_or_measures_kl if config.spec.samples_responses else config.spec.needs_reference
    )
    reference_bytes = 0
    if model.reference not in (None, model.name):
        reference_bytes = value_bytes * everything
    elif keeps_start_weights:  # a copy of what trains whole
        reference_bytes = _FLOAT32 * trained_whole
    # Autocast's bfloat16 copies are kept for the backward pass, and are not sharded.
    keeps_casts = value_bytes == 2 and not config.train.gradient_checkpointing
    cast_bytes = value_bytes * trained_whole if keeps_casts else 0

    shards = devices if config.train.shard else 1
    per_token, per_sampled_token = _token_bytes(config, families.widths(skeleton), len(blocks), value_bytes)
    return Estimate(
        weights=weight_bytes / shards,
        training=training_bytes / shards + cast_bytes,
        reference=reference_bytes / shards,
        per_token=per_token,
        per_sampled_token=per_sampled_token,
    )


def _count(modules: Iterable[nn.Module]) -> int:
    """A tied weight counts once, and LoRA's factors not at all."""
    return sum(weight.numel() for name, weight in nn.ModuleList(modules).named_parameters() if "lora_" not in name)


def _token_bytes(config: Config, widths: Widths, blocks: int, value_bytes: int) -> tuple[float, float]:
    """Return the bytes of a token that is trained on, and of one that is sampled."""
    width, feed_forward_width, key_width = widths
    # For each token, a block keeps about 12 vectors of the model's width and 4 of the feed-forward layer's.
    one_block = value_bytes * (12 * width + 4 * feed_forward_width)
    trained = one_block * max(blocks, 1)
    if config.train.gradient_checkpointing:
        # bitsandbytes' 8-bit layers hold on to their inputs in a way that checkpointing cannot undo.
        kept_by_each = 4 * width + feed_forward_width if config.model.quantize == "8bit" else width
        trained = one_block + value_bytes * kept_by_each * blocks

    keys_and_values = 2 * value_bytes * blocks * key_width
    return trained, keys_and_values + one_block / 2


def least_automatic_tokens(on_gpu: bool) -> int:
    return _LEAST_CUDA_TOKENS if on_gpu else _CPU_TOKENS


def automatic_tokens(needs: Estimate, device_bytes: int | None) -> int:
    """`micro_batch_tokens: auto`: half of the GPU memory that is left goes to activations. None means a CPU."""
    if device_bytes is None:
        return _CPU_TOKENS
    fitting = int((device_bytes - needs.fixed) / 2 / needs.per_token)
    return min(_MOST_CUDA_TOKENS, max(_LEAST_CUDA_TOKENS, fitting))
