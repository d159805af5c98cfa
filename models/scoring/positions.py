"""The position ids of a packed row."""

import torch
from torch import Tensor

from forktune.models.attention.packing import Packing
from forktune.models.device import to_device
from forktune.models.scoring.prefix_kv import CachedPrefix


def packed_position_ids(packing: Packing, as_one_sequence: Tensor | None, device: torch.device) -> Tensor:
    """Give each token the position id that it would have in a row of its own.

    `as_one_sequence` is what the model gave the whole packed row: [1, T], or [axes, 1, T] under M-RoPE.
    """
    if as_one_sequence is None:
        as_one_sequence = torch.arange(len(packing.fork_starts), device=device)[None]

    def at(positions: Tensor) -> Tensor:
        return as_one_sequence[..., to_device(positions, device)]

    in_prompt = at(packing.prompt_ends) - at(packing.fork_starts)
    in_answer = as_one_sequence - at(packing.answer_starts)  # negative for the prompt's own tokens
    first_id = as_one_sequence[..., :1]  # PaliGemma counts from 1
    return first_id + in_prompt + in_answer + to_device(packing.prefix_offsets, device)


def going_on_from(cached: CachedPrefix, packing: Packing, position_ids: Tensor) -> Tensor:
    """Have each fork's position ids begin where its cached tokens' stopped."""
    _, forks = packing.fork_starts.unique_consecutive(return_inverse=True)  # [T]
    return (
        position_ids - position_ids[..., :1] + cached.next_positions[..., None, to_device(forks, position_ids.device)]
    )
