"""Faster and leaner linear layers that compute the same thing.

LoRA's update is added inside the base layer's output and gradient buffers, which saves peft's extra passes over them.
A gated feed-forward layer keeps two of its four wide activations for the backward pass, and recomputes the others.
On AMD processors with AVX-512, float32 products go to oneDNN: torch's default, MKL, runs at half its speed there.
"""

import functools
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers.pytorch_utils import Conv1D

from forktune.models import families

_CPU = torch.cpu.get_capabilities()
USE_ONEDNN = torch.backends.mkldnn.is_available() and "AMD" in _CPU["cpu_name"] and _CPU.get("avx512_f", False)

Maybe = Tensor | None


def product(left: Tensor, right: Tensor, bias: Maybe = None) -> Tensor:
    """Return left @ right.T + bias, for [N, K] and [M, K]."""
    if USE_ONEDNN and left.is_cpu and left.dtype == torch.float32 and left.numel():
        return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
    return nn.functional.linear(left, right, bias)


def _outputs(x: Tensor, weight: Tensor, bias: Maybe, a: Maybe, b: Maybe, gate: Maybe) -> tuple[Tensor, Maybe]:
    """Return x Wᵀ + bias + (x Aᵀ) Bᵀ, and x Aᵀ. A is [r, in] and B [out, r]. A gate first scales x by silu(gate)."""
    rows = (x if gate is None else silu(gate).mul_(x)).reshape(-1, x.shape[-1])
    output, reduced = product(rows, weight, bias), None
    if a is not None and b is not None:
        output.addmm_(reduced := product(rows, a), b.T)
    shape = (*x.shape[:-1], len(weight))
    return torch.ops.aten._unsafe_view(output, shape), reduced  # autograd would not let a plain view be written to


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Maybe, a: Maybe, b: Maybe, gate: Maybe) -> Tensor:
        output, reduced = _outputs(x, weight, bias, a, b, gate)
        needs_x = ctx.needs_input_grad[1] or ctx.needs_input_grad[3] or gate is not None
        ctx.save_for_backward(x if needs_x else None, weight, a, b, gate, reduced)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Maybe, ...]:
        x, weight, a, b, gate, reduced = ctx.saved_tensors
        for_x, for_weight, for_bias, for_a, for_b, for_gate = ctx.needs_input_grad
        flat, to_x, to_gate = gradient.reshape(-1, gradient.shape[-1]), None, None
        through_b = None if b is None else product(flat, b.T)
        if for_x or for_gate:
            to_rows = product(flat, weight.T)
            to_x = (to_rows if through_b is None else to_rows.addmm_(through_b, a)).view(*gradient.shape[:-1], -1)
        if gate is not None:
            opening = silu(gate)
            if to_x is not None:
                to_gate, to_x = torch.ops.aten.silu_backward(to_x * x, gate), to_x.mul_(opening)
            x = opening.mul_(x)
        rows: Any = x if x is None else x.reshape(len(flat), -1)
        return (
            to_x,
            product(flat.T, rows.T) if for_weight else None,
            flat.sum(0) if for_bias else None,
            product(through_b.T, rows.T) if for_a and through_b is not None else None,
            product(reduced.T, flat.T).T if for_b else None,
            to_gate,
        )


def _apply(layer: Any, x: Tensor, a: Maybe = None, b: Maybe = None, gate: Maybe = None) -> Tensor:
    weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight  # GPT-2 stores it transposed
    tensors: list[Any] = [x, weight, layer.bias, a, b, gate]
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        tensors = [None if tensor is None else tensor.to(dtype) for tensor in tensors]
    # In sampling, a step's products are so small that autograd's bookkeeping would show.
    return _Linear.apply(*tensors) if torch.is_grad_enabled() else _outputs(*tensors)[0]


class _FastLinear(nn.Linear):
    forward = _apply  # type: ignore[assignment]


class _FastConv1D(Conv1D):
    forward = _apply


class _FastLora(lora.Linear):
    def forward(self, x: Tensor, gate: Maybe = None) -> Tensor:
        names = [name for name in self.active_adapters if name in self.lora_A]
        if not names:
            return _apply(self.base_layer, x, gate=gate)
        dropout = any(self.lora_dropout[name].training for name in names)
        if dropout or self.lora_variant or any(self.lora_bias.values()):
            return super().forward(x if gate is None else silu(gate) * x)
        # Side by side, the factors give the sum of the adapters' updates.
        a = [self.lora_A[name].weight for name in names]
        b = [self.lora_B[name].weight * self.scaling[name] for name in names]
        if len(names) == 1:
            return _apply(self.base_layer, x, a[0], b[0], gate)
        return _apply(self.base_layer, x, torch.cat(a), torch.cat(b, dim=1), gate)


def _gated_forward(layer: Any, x: Tensor) -> Tensor:
    return layer.down_proj(layer.up_proj(x), gate=layer.gate_proj(x))


def speed_up(model: nn.Module, device: torch.device) -> None:
    """Give the model's plain layers the subclasses above. Their weights, names and saved form stay as they are."""
    plain = {nn.Linear: _FastLinear, Conv1D: _FastConv1D}
    for module in list(model.modules()):  # parents come first
        if type(module) is lora.Linear and type(module.base_layer) in (*plain, *plain.values()):
            module.__class__ = _FastLora
        elif type(module) in plain and device.type == "cpu" and USE_ONEDNN:
            module.__class__ = plain[type(module)]
    for module in model.modules():
        if families.is_silu_gated(module) and isinstance(module.down_proj, _FastLora):
            module.forward = functools.partial(_gated_forward, module)
