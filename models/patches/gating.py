"""The elementwise part of a gated feed-forward layer, silu(gate) × x, and its backward pass."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu


def _gated(gate: Tensor, x: Tensor) -> Tensor:
    return silu(gate).mul_(x)


def _gated_backward(gate: Tensor, x: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the gate and of x, and the result again, which was not kept. `gradient` is used up."""
    activation = silu(gate)
    of_gate = torch.ops.aten.silu_backward(gradient * x, gate)
    return of_gate, gradient.mul_(activation), activation.mul_(x)


class Gating(NamedTuple):
    forward: Callable[[Tensor, Tensor], Tensor]
    backward: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


PLAIN = Gating(_gated, _gated_backward)


@functools.cache
def compiled() -> Gating:
    """Each of the two as one kernel, which reads and writes the activations once. It needs Triton and a C compiler."""
    return Gating(_in_one_kernel(_gated), _in_one_kernel(_gated_backward))


def _in_one_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    kernel = torch.compile(function, dynamic=True, fullgraph=True)

    def on_flat_tensors(*tensors: Tensor) -> Any:  # so one graph serves every shape
        results = kernel(*(tensor.reshape(-1).detach() for tensor in tensors))
        shape = tensors[0].shape
        return results.view(shape) if isinstance(results, Tensor) else tuple(one.view(shape) for one in results)

    return on_flat_tensors
