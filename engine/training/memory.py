"""A run's memory: an estimate from shapes alone, the micro-batch that fits, and the allocator's settings."""

import ctypes
import platform
from dataclasses import dataclass
from typing import Any

import torch

from forktune.engine.config import Config
from forktune.models import families

_CPU_TOKENS = 512  # enough to keep a CPU's matrix products busy; more only takes memory
_CUDA_TOKENS = (1024, 16384)
WORKING_BYTES = 2 * 2**30  # the head's chunks, one gathered block and the library's workspaces


@dataclass(frozen=True)
class Estimate:
    """Bytes on one device."""

    weights: float
    training: float  # gradients and optimizer state
    reference: float
    per_token: float  # activations kept for the backward pass
    per_sampled_token: float  # keys and values, and one block's passing activations

    @property
    def sampling_factor(self) -> int:
        """How many tokens can be sampled in the memory of one that is trained on."""
        return min(16, max(1, int(self.per_token / self.per_sampled_token)))

    @property
    def fixed(self) -> float:
        return self.weights + self.training + self.reference + WORKING_BYTES


def estimate(config: Config, skeleton: Any, devices: int, value_bytes: int) -> Estimate:
    """`skeleton` is the model without weights, and `value_bytes` the size of a number in the compute dtype."""
    model, text = config.model, skeleton.config.get_text_config()

    def count(modules: list[Any]) -> int:
        return sum(parameter.numel() for parameter in {p for module in modules for p in module.parameters()})

    blocks = families.blocks(skeleton.get_decoder(), skeleton)
    matrices = [parameter for block in blocks for parameter in block.parameters() if parameter.ndim == 2]
    whole = count(
        families.language_modules(skeleton) * (model.train_language_model and model.lora is None)
        + families.towers(skeleton) * model.train_encoder
        + families.projectors(skeleton) * model.train_projector
    )
    lora = model.lora.r * sum(sum(matrix.shape) for matrix in matrices) if model.lora else 0
    quantised = sum(matrix.numel() for matrix in matrices) if model.quantize else 0
    frozen = count([skeleton]) - whole - quantised
    weights = 4 * (whole + lora) + value_bytes * frozen + (1 if model.quantize == "8bit" else 0.5625) * quantised
    training = (12 if config.train.optimizer == "adamw" else 4) * (whole + lora)
    reference = (
        value_bytes * count([skeleton]) if model.reference else 4 * whole * (config.method not in ("sft", "reward"))
    )
    # For each token, a block keeps about 12 vectors of the model's width and 4 of the feed-forward layer's.
    wide = getattr(text, "intermediate_size", None) or 4 * text.hidden_size
    block = value_bytes * (12 * text.hidden_size + 4 * wide)
    per_token, casts = block * len(blocks), 2 * whole * (value_bytes == 2)  # autocast's copies, which are not sharded
    if config.train.gradient_checkpointing:
        # bitsandbytes' 8-bit layers hold on to their inputs in a way that checkpointing cannot undo.
        kept = 4 * text.hidden_size + wide if model.quantize == "8bit" else text.hidden_size
        per_token, casts = block + value_bytes * kept * len(blocks), 0
    heads = getattr(text, "num_attention_heads", 1)
    cached = (
        2 * value_bytes * len(blocks) * text.hidden_size * (getattr(text, "num_key_value_heads", None) or heads) / heads
    )
    parts = devices if config.train.shard else 1
    return Estimate(
        weights / parts, training / parts + casts, reference / parts, per_token or block, cached + block / 2
    )


def least_automatic_tokens(on_gpu: bool) -> int:
    return _CUDA_TOKENS[0] if on_gpu else _CPU_TOKENS


def automatic_tokens(needs: Estimate, device_bytes: int | None) -> int:
    """`micro_batch_tokens: auto`: half of the GPU memory that is left goes to activations. None means a CPU."""
    if device_bytes is None:
        return _CPU_TOKENS
    least, most = _CUDA_TOKENS
    return min(most, max(least, int((device_bytes - needs.fixed) / 2 / needs.per_token)))


def device_bytes(device: torch.device) -> int | None:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def keep_freed_memory() -> None:
    """glibc hands each pass's activations back to the system, and the next pass then pays a fault for every page."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_threshold, 2**25)
