"""How a model is to be loaded."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Trainable:
    """Which weights train. The default is none."""

    lora: dict[str, Any] | None = None  # the arguments of `Adapters.create`
    language_model: bool = False  # all of its weights
    towers: bool = False
    projectors: bool = False


@dataclass(frozen=True)
class Optimizations:
    """Techniques that change time and memory but not results. Only benchmarks and tests depart from the defaults."""

    fused_lora: bool = True
    recompute_gate: bool = True
    onednn: bool | None = None  # None uses it on the processors where it is the faster
    tower_cache: bool = True
    common_prefix: bool = True
    scored_logits_only: bool = True


@dataclass(frozen=True)
class Runtime:
    """Where and how a model computes."""

    device: torch.device
    dtype: torch.dtype
    quantize: str | None = None
    shard: bool = False
    gradient_checkpointing: bool = False
    tower_cache_bytes: int = 0
    optimizations: Optimizations = Optimizations()
