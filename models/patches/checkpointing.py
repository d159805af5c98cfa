"""Gradient checkpointing. transformers' own needs train mode, and so dropout, and makes frozen towers need grad."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from forktune.models import families


def recompute_blocks(model: Any) -> None:
    for block in families.blocks(model, model):
        block.forward = functools.partial(_recomputed, block.forward)


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)
