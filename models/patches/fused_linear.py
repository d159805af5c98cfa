"""Faster and leaner linear layers that compute the same thing.

LoRA's update is added inside the base layer's output and gradient buffers, which saves peft's extra passes over them.
A gated feed-forward layer keeps two of its four wide activations for the backward pass, and recomputes the others.
On AMD processors with AVX-512, float32 products go to oneDNN: torch's default, MKL, runs at half its speed there.

Shapes: x is [..., in], and N rows when flattened. The weight W is [out, in], LoRA's A is [r, in] and its B [out, r].
"""

import os
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers.pytorch_utils import Conv1D

from forktune.models import families
from forktune.models.options import Optimizations
from forktune.models.patches.gating import PLAIN, Gating

OptionalTensor = Tensor | None
Product = Callable[..., Tensor]  # (left [N, K], right [M, K], bias=None) to left @ right.T + bias

# oneDNN writes kernels for each shape, and nearly every pass has a length of its own. It and torch would each keep
# those of 1,024 shapes, which is 750 MiB. A pass needs about 30.
_ONEDNN_CACHE_LIMITS = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "64"}


def onednn_product(left: Tensor, right: Tensor, bias: OptionalTensor = None) -> Tensor:
    if left.is_cpu and left.dtype == torch.float32 and left.numel():
        if not right.T.is_contiguous():  # given rows with gaps between them, oneDNN is a hundred times slower
            right = right.contiguous()
        return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
    return nn.functional.linear(left, right, bias)


def prefers_onednn() -> bool:
    if not hasattr(torch.cpu, "get_capabilities"):  # older versions of torch do not name the processor
        return False
    cpu = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and "AMD" in cpu["cpu_name"] and cpu.get("avx512_f", False)


def _forward(
    product: Product,
    gating: Gating,
    x: Tensor,
    weight: Tensor,
    bias: OptionalTensor,
    a: OptionalTensor,
    b: OptionalTensor,
    gate: OptionalTensor,
) -> tuple[Tensor, OptionalTensor]:
    """Return x Wᵀ + bias + (x Aᵀ) Bᵀ, and x Aᵀ. A gate first scales x by silu(gate)."""
    gated = x if gate is None else gating.forward(gate, x)
    rows = gated.reshape(-1, x.shape[-1])  # [N, in]
    output = product(rows, weight, bias)  # [N, out]
    low_rank = None
    if a is not None and b is not None:
        low_rank = product(rows, a)  # [N, r]
        output.addmm_(low_rank, b.T)
    # Models write to this output in place, which autograd would not allow on a plain view.
    return torch.ops.aten._unsafe_view(output, (*x.shape[:-1], len(weight))), low_rank


class _FusedFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, product: Product, gating: Gating, *tensors: Any) -> Tensor:
        x, weight, _, a, b, gate = tensors
        output, low_rank = _forward(product, gating, *tensors)
        _, trains_weight, _, trains_a, _, _ = ctx.needs_input_grad[2:]
        needs_x = trains_weight or trains_a or gate is not None
        ctx.save_for_backward(x if needs_x else None, weight, a, b, gate, low_rank)
        ctx.product, ctx.gating = product, gating
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[OptionalTensor, ...]:
        x, weight, a, b, gate, low_rank = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, needs_a, needs_b, needs_gate = ctx.needs_input_grad[2:]
        product = ctx.product
        grad_rows = grad_output.reshape(-1, grad_output.shape[-1])  # [N, out]
        grad_low_rank = None if b is None else product(grad_rows, b.T)  # [N, r]

        grad_x = None
        if needs_x or needs_gate:
            grad_x = product(grad_rows, weight.T)  # [N, in]
            if grad_low_rank is not None:
                grad_x.addmm_(grad_low_rank, a)
            grad_x = grad_x.view(*grad_output.shape[:-1], -1)

        grad_gate = None
        if gate is not None and grad_x is not None:
            grad_gate, grad_x, x = ctx.gating.backward(gate, x, grad_x)  # x is now what the layer saw
        elif gate is not None:
            x = ctx.gating.forward(gate, x)

        rows: Any = None if x is None else x.reshape(len(grad_rows), -1)  # [N, in]
        grad_weight = product(grad_rows.T, rows.T) if needs_weight else None
        grad_bias = grad_rows.sum(0) if needs_bias else None
        grad_a = product(grad_low_rank.T, rows.T) if needs_a and grad_low_rank is not None else None
        grad_b = product(low_rank.T, grad_rows.T).T if needs_b else None
        return None, None, grad_x, grad_weight, grad_bias, grad_a, grad_b, grad_gate


def _apply(
    layer: Any, x: Tensor, a: OptionalTensor = None, b: OptionalTensor = None, gate: OptionalTensor = None
) -> Tensor:
    product = onednn_product if uses_onednn(layer) else nn.functional.linear
    gating = vars(layer).get("gating", PLAIN)
    weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight  # GPT-2 stores it transposed
    tensors: list[Any] = [x, weight, layer.bias, a, b, gate]
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        tensors = [None if tensor is None else tensor.to(dtype) for tensor in tensors]
    if torch.is_grad_enabled():
        return _FusedFunction.apply(product, gating, *tensors)
    # In sampling, a step's products are so small that autograd's bookkeeping would show.
    output, _ = _forward(product, gating, *tensors)
    return output


class _OneDnnLinear(nn.Linear):
    forward = _apply  # type: ignore[assignment]


class _OneDnnConv1D(Conv1D):
    forward = _apply


class _FusedLora(lora.Linear):
    def forward(self, x: Tensor, gate: OptionalTensor = None) -> Tensor:
        names = [name for name in self.active_adapters if name in self.lora_A]
        if not names:
            return _apply(self.base_layer, x, gate=gate)
        has_dropout = any(self.lora_dropout[name].training for name in names)
        if has_dropout or self.lora_variant or any(self.lora_bias.values()):  # only peft knows these
            return super().forward(x if gate is None else silu(gate) * x)
        a = [self.lora_A[name].weight for name in names]
        b = [self.lora_B[name].weight * self.scaling[name] for name in names]
        if len(names) == 1:
            return _apply(self.base_layer, x, a[0], b[0], gate)
        # Side by side, the factors give the sum of the adapters' updates.
        return _apply(self.base_layer, x, torch.cat(a), torch.cat(b, dim=1), gate)


def _gated_forward(feed_forward: Any, x: Tensor) -> Tensor:
    return feed_forward.down_proj(feed_forward.up_proj(x), gate=feed_forward.gate_proj(x))


def can_fuse(module: nn.Module) -> bool:
    return type(module) is lora.Linear and type(module.base_layer) in (nn.Linear, Conv1D)  # so not a quantised one


def install(model: nn.Module, device: torch.device, optimizations: Optimizations) -> None:
    """Give the model's plain layers the subclasses above. Their weights, names and saved form stay as they are."""
    onednn_classes = {nn.Linear: _OneDnnLinear, Conv1D: _OneDnnConv1D}
    modules = list(model.modules())
    if optimizations.fused_lora:
        for module in modules:
            if can_fuse(module):
                module.__class__ = _FusedLora
    if optimizations.recompute_gate:
        for module in modules:
            if families.is_silu_gated(module) and isinstance(module.down_proj, _FusedLora):
                # The compiler would tell partials apart, and give each block graphs of its own.
                module.forward = MethodType(_gated_forward, module)
    use_onednn = prefers_onednn() if optimizations.onednn is None else optimizations.onednn
    if use_onednn and device.type == "cpu":
        for variable, limit in _ONEDNN_CACHE_LIMITS.items():
            os.environ.setdefault(variable, limit)  # each is read at its first use
        for module in modules:
            if type(module) in onednn_classes:
                module.__class__ = onednn_classes[type(module)]


def gated_layers(model: nn.Module) -> list[Any]:
    """Return the layers that apply a gate themselves. Each does so by its `gating`, if it is given one."""
    modules: list[Any] = [module for module in model.modules() if families.is_silu_gated(module)]
    return [module.down_proj.base_layer for module in modules if isinstance(module.down_proj, _FusedLora)]


def is_plain_linear(module: nn.Module) -> bool:
    return type(module) in (nn.Linear, Conv1D) or uses_onednn(module)


def uses_onednn(layer: nn.Module) -> bool:
    return isinstance(layer, _OneDnnLinear | _OneDnnConv1D)
