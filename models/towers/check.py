"""The check that a tower may run on one image or audio clip at a time, as its cache needs."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from forktune.models import families
from forktune.models.towers import items
from forktune.models.towers.items import Arguments

# Of an output's norm. One block rounds by under 1% even in bfloat16, and another item's output differs by far more.
_TOLERANCE = 0.05


@torch.no_grad()
def splitting_differs(tower: Any, forward: Callable[..., Any], arguments: Arguments) -> str | None:
    with _first_block_only(tower):
        expected = items.flattened(forward(**arguments))
        joined = items.by_item(tower, arguments, lambda call: items.flattened(forward(**call)))
    found = items.flattened(joined)
    for name, wanted in expected.items():
        ours = found.get(name)
        if wanted is not None and (ours is None or not _is_close(ours, wanted)):
            return f"its {name} for a batch is not that of each image or audio clip alone"
    return None


def _is_close(ours: Tensor, wanted: Tensor) -> bool:
    if ours.shape != wanted.shape:
        return False
    is_real = (ours != 0).any(-1, keepdim=True)  # we put zeros where the tower's output is only padding
    gap = ((ours.float() - wanted.float()) * is_real).norm()
    return bool(gap <= _TOLERANCE * wanted.float().norm())


@contextlib.contextmanager
def _first_block_only(tower: Any) -> Iterator[None]:
    """Let the later blocks repeat the first one's output. The check is then cheap, and rounding does not build up."""
    blocks = families.blocks(tower, tower)
    forwards = [block.forward for block in blocks]
    last: list[Any] = [None]

    def run_or_repeat(number: int, *args: Any, **kwargs: Any) -> Any:
        states = last[0][0] if isinstance(last[0], tuple) else last[0]
        keeps_shape = number > 0 and bool(args) and args[0].shape == states.shape
        if not keeps_shape:
            last[0] = forwards[number](*args, **kwargs)
        return last[0]

    try:
        for number, block in enumerate(blocks):
            block.forward = functools.partial(run_or_repeat, number)
        yield
    finally:
        for block, forward in zip(blocks, forwards, strict=True):
            block.forward = forward
