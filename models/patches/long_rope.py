"""LongRoPE chooses its frequencies by the longest sequence of a pass. Here each sequence chooses for itself."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from forktune.models import families


@contextlib.contextmanager
def by_own_length(model: Any, lengths: Tensor) -> Iterator[None]:
    """`lengths` has the length of each token's sequence, [rows, T], or of each row's, [rows, 1]."""
    threshold = families.long_rope_threshold(model.config)
    if threshold is None:
        yield
        return

    def choose(rotary: Any, args: tuple[Any, ...], options: dict[str, Any], output: Any) -> tuple[Tensor, ...]:
        position_ids = options["position_ids"] if "position_ids" in options else args[1]
        # The model's own code gives both tables, by being shown a position on either side of the threshold.
        short = rotary.forward(args[0], position_ids.clamp(max=threshold - 1))
        long = rotary.forward(args[0], torch.nn.functional.pad(position_ids, (0, 1), value=threshold))
        is_long = (lengths > threshold).to(position_ids.device)[..., None]
        return tuple(
            torch.where(is_long, of_long[:, :-1], of_short) for of_long, of_short in zip(long, short, strict=True)
        )

    with families.decoder(model).rotary_emb.register_forward_hook(choose, with_kwargs=True):
        yield
