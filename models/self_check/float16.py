"""The check that a model can compute in float16, whose largest number is 65,504. Gemma 3, for one, cannot."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from forktune.data.fork import Fork
from forktune.models.scoring.scorer import ScoringModel
from forktune.models.self_check.scoring import plain_passes

_LARGEST_ACTIVATION = torch.finfo(torch.float16).max / 2  # other rows, and training, must have room


def overflows(scorer: ScoringModel, fork: Fork) -> str | None:
    """Score a real row, and look at what each layer gives."""
    peaks: list[tuple[str, Tensor]] = []

    def note(name: str, layer: Any, inputs: Any, output: Any) -> None:
        first = next((leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)), None)
        if first is not None and first.is_floating_point() and first.numel():
            peaks.append((name, first.abs().max().float()))

    with contextlib.ExitStack() as hooks:
        for name, layer in scorer.model.named_modules():
            if name and any(True for _ in layer.parameters()):
                hooks.enter_context(layer.register_forward_hook(functools.partial(note, name)))
        plain_passes(scorer, fork)
    names, sizes = zip(*peaks, strict=True)
    for name, size in zip(names, torch.stack(sizes).tolist(), strict=True):
        if not size <= _LARGEST_ACTIVATION:  # true for NaN too
            return f"the output of {name} reaches {size:.3g}, and float16 ends at 65,504"
    return None
