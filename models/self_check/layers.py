"""The checks of the fused layers, against peft's and the model's own code."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from forktune.models import families
from forktune.models.options import Optimizations
from forktune.models.patches import fused_linear, fused_norm, gating

_TOKENS = 4
_TOLERANCE = 1e-3  # of a tensor's norm


def fusing_differs(model: nn.Module, optimizations: Optimizations) -> str | None:
    """Try one layer of each kind, as a float32 copy on the CPU, so that the answer is the same in any dtype."""
    adapted: list[Any] = [module for module in model.modules() if fused_linear.can_fuse(module)]
    gated = [module for module in model.modules() if families.is_silu_gated(module) and module.down_proj in adapted]
    by_kind = {}
    for module in sorted(adapted, key=lambda layer: -layer.weight.numel()):  # so the smallest of a kind stays
        by_kind[type(module.base_layer)] = module
    by_kind |= {type(module): module for module in gated}
    for original in by_kind.values():
        layer = copy.deepcopy(original).to("cpu", torch.float32).requires_grad_(False)
        gradients = _trial(layer)
        expected = gradients()
        fused_linear.install(layer, torch.device("cpu"), optimizations)
        for found, wanted in zip(gradients(), expected, strict=True):
            if not (found - wanted).norm() <= _TOLERANCE * wanted.norm():
                return f"a fused {type(original).__name__} does not compute what the plain one does"
    return None


def _trial(layer: Any) -> Callable[[], list[Tensor]]:
    """Return a function that gives the layer's output and gradients, each time for the same random input."""
    generator = torch.Generator().manual_seed(0)
    adapted = [part for part in layer.modules() if isinstance(part, lora.Linear)]
    factors = [
        factor[name].weight
        for part in adapted
        for factor in (part.lora_A, part.lora_B)
        for name in part.active_adapters
        if name in factor
    ]
    for factor in factors:  # B starts at 0, which would hide any mistake
        factor.normal_(std=0.05, generator=generator).requires_grad_()
    first_layer = getattr(layer, "up_proj", layer)
    x = torch.randn(_TOKENS, first_layer.in_features, generator=generator).requires_grad_()

    @torch.enable_grad()
    def output_and_gradients() -> list[Tensor]:
        output = layer(x)
        return [output.detach(), *torch.autograd.grad(output.square().sum(), [x, *factors])]

    return output_and_gradients


@torch.enable_grad()
def form_of_norm(original: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Return the fused form that gives this norm's output and gradients on the device, or None if none does."""
    generator = torch.Generator().manual_seed(0)
    layer = copy.deepcopy(original)
    # The second token is so small that epsilon counts.
    x = torch.randn(_TOKENS, len(layer.weight), generator=generator) * torch.tensor([1, 1e-3, 30, 1])[:, None]
    x, weight, gradient = (one.to(dtype) for one in (x, x[0].flip(0), x[3].expand_as(x)))

    def results(forward: Callable[[Tensor], Tensor], device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        layer.weight = nn.Parameter(weight.to(device, dtype))
        given = x.to(device, dtype, copy=True).requires_grad_()
        output = forward(given)
        return [output, *torch.autograd.grad(output, [given, layer.weight], gradient.to(device, output.dtype))]

    expected = results(layer, torch.device("cpu"), torch.float32)
    for form in fused_norm.FORMS:
        if _agree(results(functools.partial(form, layer), device, dtype), expected, dtype):
            return form
    return None


@torch.enable_grad()
def gating_differs(candidate: gating.Gating, device: torch.device, dtype: torch.dtype) -> str | None:
    """Compare it with autograd on the plain formula, with activations of up to 100 among them."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(3, _TOKENS, 1000, generator=generator) * torch.logspace(-1, 1.5, 1000)
    gate, x, gradient = (one.float().requires_grad_() for one in inputs.to(dtype))
    output = nn.functional.silu(gate) * x
    expected = [output, *torch.autograd.grad(output, [gate, x], gradient), output]

    gate, x, gradient = (one.to(device, dtype, copy=True) for one in inputs)
    with torch.no_grad():  # as in a pass, so that this compiles the very kernels
        found = [candidate.forward(gate, x), *candidate.backward(gate, x, gradient)]
    return None if _agree(found, expected, dtype) else "the fused one does not compute what the plain one does"


def _agree(found: list[Tensor], expected: list[Tensor], dtype: torch.dtype) -> bool:
    tolerance = max(_TOLERANCE, 2 * torch.finfo(dtype).eps)
    pairs = zip(found, expected, strict=True)
    return all((one.cpu().float() - wanted).norm() <= tolerance * wanted.norm() for one, wanted in pairs)
