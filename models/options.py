"""How a model is to be loaded."""

from dataclasses import dataclass, replace

import torch
from torch.distributed.device_mesh import DeviceMesh

from forktune.models.mesh import SequenceGroup


@dataclass(frozen=True)
class LoraOptions:
    r: int
    alpha: float
    dropout: float = 0.0
    target_modules: str | list[str] = "all-linear"  # of the language model
    use_rslora: bool = False
    use_dora: bool = False
    language_model: bool = True
    experts: bool = False
    encoder: bool = False
    token_ids: tuple[int, ...] = ()  # their rows of the embeddings and the head train


@dataclass(frozen=True)
class Trainable:
    """Which weights train. The default is none."""

    lora: LoraOptions | None = None
    language_model: bool = False  # all of its weights
    towers: bool = False
    projectors: bool = False
    # These two are multiples of the other weights' learning rate.
    projector_rate: float = 1.0
    tower_rate: float = 1.0

    @property
    def is_frozen(self) -> bool:
        return self == Trainable()

    @property
    def token_ids(self) -> tuple[int, ...]:
        return () if self.lora is None else self.lora.token_ids

    @property
    def trains_towers(self) -> bool:
        """Whole, or by LoRA."""
        return self.towers or (self.lora is not None and self.lora.encoder)

    def with_token(self, token: int) -> "Trainable":
        assert self.lora is not None
        return replace(self, lora=replace(self.lora, token_ids=(*self.token_ids, token)))


@dataclass(frozen=True)
class Optimizations:
    """Techniques that change time and memory but not results. Only benchmarks and tests depart from the defaults."""

    fused_lora: bool = True
    recompute_gate: bool = True
    fused_kernels: bool = True  # on CUDA
    onednn: bool | None = None  # None uses it on the processors where it is the faster
    tower_cache: bool = True
    common_prefix: bool = True
    scored_logits_only: bool = True


ALL_OPTIMIZATIONS = Optimizations()


@dataclass(frozen=True)
class Runtime:
    """Where and how a model computes."""

    device: torch.device
    dtype: torch.dtype
    quantize: str | None = None
    weights_mesh: DeviceMesh | None = None  # without one, each rank has all the weights
    sequence_group: SequenceGroup | None = None
    gradient_checkpointing: bool = False
    offload_activations: bool = False
    compile: bool = False
    tower_cache_bytes: int = 0
    optimizations: Optimizations = ALL_OPTIMIZATIONS

    @property
    def shard(self) -> bool:
        return self.weights_mesh is not None
