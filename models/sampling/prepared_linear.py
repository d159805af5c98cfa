"""A copy of linear layers in the form that decoding wants.

LoRA's update is added in, float32 weights are cast as autocast would cast them, and on a CPU the matrix is laid out for
products with few rows.
"""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers.pytorch_utils import Conv1D

from forktune.models.adapters.adapter_set import is_plain
from forktune.models.patches import fused_linear

_TYPICAL_ROWS = 32  # a hint to oneDNN, whose packed weights take any number
_DITHER_STEPS = (40503, 27145)  # 2¹⁶ over the golden ratio and over the silver one, whose multiples spread evenly
_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of a float32


def can_prepare(layer: nn.Module) -> bool:
    if not isinstance(layer, lora.Linear):
        return fused_linear.is_plain_linear(layer)
    return fused_linear.is_plain_linear(layer.base_layer) and (is_plain(layer) or _magnitudes(layer) is not None)


def _magnitudes(layer: Any) -> Tensor | None:
    """Return the rows' lengths, [out], where DoRA is the layer's only active adapter."""
    names = active_adapters(layer)
    is_dora = len(names) == 1 and names[0] in layer.lora_magnitude_vector and not layer.lora_bias[names[0]]
    return layer.lora_magnitude_vector[names[0]].weight if is_dora else None


def is_changed_by_preparing(layer: nn.Module, dtype: torch.dtype) -> bool:
    base = base_of(layer)
    gains_by_layout = base.weight.is_cpu and (dtype == torch.float32 or _can_pack(base, dtype))
    return bool(active_adapters(layer)) or base.weight.dtype != dtype or gains_by_layout


def base_of(layer: Any) -> Any:
    return getattr(layer, "base_layer", layer)


def active_adapters(layer: Any) -> list[str]:
    return [name for name in getattr(layer, "active_adapters", ()) if name in layer.lora_A]


def _can_pack(base: nn.Module, dtype: torch.dtype) -> bool:
    if not fused_linear.uses_onednn(base):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


class PreparedLinear:
    """Several layers with one input give their outputs side by side."""

    def __init__(self, layers: list[nn.Module], dtype: torch.dtype, may_pack: bool) -> None:
        bases = [base_of(layer) for layer in layers]
        matrices = [with_updates(base.weight, layer, dtype) for base, layer in zip(bases, layers, strict=True)]
        matrices = [matrix.T for matrix in matrices] if isinstance(bases[0], Conv1D) else matrices
        self.weight = torch.cat(matrices) if len(layers) > 1 else matrices[0]  # [out, in]
        self.bias = None if bases[0].bias is None else torch.cat([base.bias for base in bases]).to(dtype)
        self.is_packed = may_pack and _can_pack(bases[0], dtype)
        if self.is_packed:
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight.contiguous(), _TYPICAL_ROWS)
        elif self.weight.is_cpu and dtype == torch.float32:
            self.weight = self.weight.T.contiguous().T  # with few rows, MKL is far faster on this order

    def __call__(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        x = x if gate is None else silu(gate) * x
        if not self.is_packed:
            return nn.functional.linear(x, self.weight, self.bias)
        if not x.numel():  # as for an expert that no token chose. Only oneDNN reads a packed weight, and needs a row.
            return x.new_empty(*x.shape[:-1], self.weight.shape[0])
        return torch.ops.mkldnn._linear_pointwise(x.to(self.weight.dtype), self.weight, self.bias, "none", [], "")


def with_updates(weight: Tensor, layer: Any, dtype: torch.dtype) -> Tensor:
    if not active_adapters(layer):
        return weight.to(dtype)
    total = weight.float()
    for name in active_adapters(layer):
        total = total + layer.get_delta_weight(name)
    if (magnitudes := _magnitudes(layer)) is not None:
        inputs = 0 if layer.fan_in_fan_out else 1
        total = total * (magnitudes / total.norm(dim=inputs)).unsqueeze(inputs)
    return total if dtype == torch.float32 else _dithered(total, dtype)


def _dithered(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """Round up or down in proportion to the distance, by a fixed pattern. A value that `dtype` holds stays as it is.

    Rounding to the nearest would drop every update below half a step, as most are early in a run.
    """
    rows, columns = (torch.arange(size, dtype=torch.int32, device=exact.device) for size in exact.shape[-2:])
    noise = (rows[:, None] * _DITHER_STEPS[0] + columns * _DITHER_STEPS[1]) & 0xFFFF
    dropped = _DROPPED_BITS[dtype]
    upper_bits = (exact.view(torch.int32) + (noise >> (16 - dropped))) & -(2**dropped)
    return upper_bits.view(torch.float32).to(dtype)
