"""Faster linear layers that compute the same thing.

LoRA's update is added inside the base layer's output and gradient buffers, which saves peft's extra passes over them.
On AMD processors with AVX-512, float32 products go to oneDNN: torch's default, MKL, runs at half its speed there.
"""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_CPU = torch.cpu.get_capabilities()
USE_ONEDNN = torch.backends.mkldnn.is_available() and "AMD" in _CPU["cpu_name"] and _CPU.get("avx512_f", False)


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return left @ right.T + bias, for [N, K] and [M, K]."""
    if USE_ONEDNN and left.is_cpu and left.dtype == torch.float32 and left.numel():
        return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
    return nn.functional.linear(left, right, bias)


class _Linear(torch.autograd.Function):
    """x Wᵀ + bias + (x Aᵀ) Bᵀ for x of [..., in], where A ([r, in]) and B ([out, r]) may be absent."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor | None, b: Tensor | None) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        output, reduced = product(rows, weight, bias), None
        if a is not None and b is not None:
            reduced = product(rows, a)
            output.addmm_(reduced, b.T)
        needs_rows = ctx.needs_input_grad[1] or ctx.needs_input_grad[3]
        ctx.save_for_backward(rows if needs_rows else None, weight, a, b, reduced)
        return torch.ops.aten._unsafe_view(output, (*x.shape[:-1], len(weight)))  # a plain view could not be written to

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, a, b, reduced = ctx.saved_tensors
        for_x, for_weight, for_bias, for_a, for_b = ctx.needs_input_grad
        flat = gradient.reshape(-1, gradient.shape[-1])
        through_b = None if b is None else product(flat, b.T)
        to_x = product(flat, weight.T) if for_x else None
        if to_x is not None and through_b is not None:
            to_x.addmm_(through_b, a)
        return (
            None if to_x is None else to_x.view(*gradient.shape[:-1], weight.shape[1]),
            product(flat.T, rows.T) if for_weight else None,
            flat.sum(0) if for_bias else None,
            product(through_b.T, rows.T) if for_a and through_b is not None else None,
            product(reduced.T, flat.T).T if for_b else None,
        )


def _apply(layer: Any, x: Tensor, a: Tensor | None = None, b: Tensor | None = None) -> Tensor:
    weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight  # GPT-2 stores it transposed
    tensors = [x, weight, layer.bias, a, b]
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        tensors = [None if tensor is None else tensor.to(dtype) for tensor in tensors]
    return _Linear.apply(*tensors)


class _FastLinear(nn.Linear):
    forward = _apply  # type: ignore[assignment]


class _FastConv1D(Conv1D):
    forward = _apply


class _FastLora(lora.Linear):
    def forward(self, x: Tensor) -> Tensor:
        names = [name for name in self.active_adapters if name in self.lora_A]
        if not names:
            return self.base_layer(x)
        dropout = any(self.lora_dropout[name].training for name in names)
        if dropout or self.lora_variant or any(self.lora_bias.values()):
            return super().forward(x)
        return _apply(self.base_layer, x, *stacked_factors(self, names))


def stacked_factors(layer: Any, names: list[str]) -> tuple[Tensor, Tensor]:
    """Return A and B such that B @ A is the sum of the named adapters' updates, their scaling included."""
    a = [layer.lora_A[name].weight for name in names]
    b = [layer.lora_B[name].weight * layer.scaling[name] for name in names]
    return (a[0], b[0]) if len(names) == 1 else (torch.cat(a), torch.cat(b, dim=1))


def speed_up(model: nn.Module, device: torch.device) -> None:
    """Give the model's plain layers the subclasses above. Their weights, names and saved form stay as they are."""
    plain = {nn.Linear: _FastLinear, Conv1D: _FastConv1D}
    for module in list(model.modules()):  # parents come first
        if type(module) is lora.Linear and type(module.base_layer) in (*plain, *plain.values()):
            module.__class__ = _FastLora
        elif type(module) in plain and device.type == "cpu" and USE_ONEDNN:
            module.__class__ = plain[type(module)]
