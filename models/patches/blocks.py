"""Gradient checkpointing and `train.compile`, which both replace each block's `forward`.

transformers' own checkpointing needs train mode, and so dropout, and makes frozen towers need grad.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from forktune.models import families


def recompute_blocks(model: Any, offload: bool = False) -> None:
    """With `offload`, each block's input waits for the backward pass in main memory."""
    for block in families.blocks(model, model):
        block.forward = functools.partial(_recomputed, block.forward, offload)


def _recomputed(forward: Callable[..., Any], offload: bool, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # Only the hidden states are saved. The others are shared by all blocks, and a copied mask would lose its schedule.
    hidden_states, others = args[:1], args[1:]
    with torch.autograd.graph.save_on_cpu(pin_memory=True) if offload else contextlib.nullcontext():
        return checkpoint(lambda *saved: forward(*saved, *others, **kwargs), *hidden_states, use_reentrant=False)


def compile_blocks(model: Any) -> None:
    # Under DDP, dynamo would cut each graph in pieces so that gradients are sent early. One block's is small enough.
    torch._dynamo.config.optimize_ddp = False
    for block in families.blocks(families.decoder(model), model):
        # Nearly every pass has a length of its own. The reference is not compiled, so the rounding is to stay.
        compiled = torch.compile(block.forward, dynamic=True, options={"emulate_precision_casts": True})
        block.forward = functools.partial(_compiled_to_train, block.forward, compiled)


def _compiled_to_train(plain: Callable[..., Any], compiled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The reference and the sampler switch adapters and layers, and each such state would need graphs of its own."""
    return (compiled if torch.is_grad_enabled() else plain)(*args, **kwargs)
