"""The device's attention kernels against the formula. A whole run in bfloat16 rounds too much to show a wrong mask."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from forktune.models.attention.causal_attention import causal_attention
from forktune.models.device import default_device
from forktune.models.patches import flags

_TOLERANCES = {"float32": 1e-4, "bfloat16": 0.03}  # of a tensor's norm
_HEAD_SIZES = (64, 128, 256)
_QUERIES_AND_KEYS = ((1, 12), (5, 12), (150, 333), (200, 200))
NAMES = [f"attention, {dtype}" for dtype in _TOLERANCES]


def jobs() -> dict[str, Callable[[], dict[str, Any]]]:
    return {name: functools.partial(_check, dtype) for name, dtype in zip(NAMES, _TOLERANCES, strict=True)}


def _check(dtype: str) -> dict[str, Any]:
    device = default_device()
    flags.disable_cudnn_attention()  # as a run does
    differences = {
        f"{queries} queries, {keys} keys, head size {size}": _difference(queries, keys, size, device, dtype)
        for size, (queries, keys) in itertools.product(_HEAD_SIZES, _QUERIES_AND_KEYS)
    }
    worst = max(differences, key=differences.__getitem__)
    row = {"run": "attention", "dtype": dtype, "device": device.type}
    error = {} if differences[worst] < _TOLERANCES[dtype] else {"error": "The kernel's result is not the formula's."}
    return row | {"largest difference": differences[worst], "in": worst} | error


def _difference(queries: int, keys: int, size: int, device: torch.device, dtype: str) -> float:
    """Return the largest relative difference among the output and the three gradients."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, queries, 4, size), (2, keys, 2, size), (2, keys, 2, size), (2, queries, 4, size)]
    # A model's are views like these, with the tokens before the heads in memory.
    tensors = [torch.randn(shape, generator=generator).to(getattr(torch, dtype)).transpose(1, 2) for shape in shapes]

    def results(attend: Callable[..., Tensor], tensors: list[Tensor]) -> list[Tensor]:
        *inputs, output_gradient = (tensor.detach().requires_grad_() for tensor in tensors)
        output = attend(*inputs, size**-0.5)
        return [tensor.cpu().double() for tensor in (output, *torch.autograd.grad(output, inputs, output_gradient))]

    found = results(causal_attention, [tensor.to(device) for tensor in tensors])
    expected = results(_by_the_formula, [tensor.double() for tensor in tensors])
    errors = torch.stack([(one - other).norm() / other.norm() for one, other in zip(found, expected, strict=True)])
    return errors.nan_to_num(torch.inf).max().item()


def _by_the_formula(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    positions = torch.arange(key.shape[2])
    is_later = positions > positions[-query.shape[2] :, None]
    return (scale * query @ key.mT).masked_fill(is_later, -torch.inf).softmax(-1) @ value
