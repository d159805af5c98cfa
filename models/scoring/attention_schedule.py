"""The attention calls for a packed row: groups of segments of like size, each with the model's own mask."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from forktune.models.device import to_device
from forktune.models.scoring.layouts import Packing, Segment

# The query-key pairs of padding that are worth one call less. A kernel launch costs a GPU far more than a CPU.
_CPU_PADDING_SLACK = 64**2
_GPU_PADDING_SLACK = 1024**2


class Group(NamedTuple):
    """Segments that are padded to one size and attended in one call."""

    query_shape: tuple[int, int]  # segments, and the longest one's tokens
    key_shape: tuple[int, int]
    bias: Tensor | None  # [segments, 1, queries, keys]; None where the mask is plainly causal


class Schedule(NamedTuple):
    groups: list[Group]
    query_index: Tensor  # every group's tokens, with padding, as positions in the packed row
    key_index: Tensor
    output_index: Tensor  # [T]: each position's place in query_index


def _key_count(segment: Segment) -> int:
    return len(segment.prefix) + len(segment.tokens)


def _grouped(segments: list[Segment], slack: int) -> list[list[Segment]]:
    """Put segments together while padding them to one size wastes at most a quarter, plus `slack` query-key pairs.

    Segments without a prefix stay among themselves, since they may need no mask.
    """
    groups: list[list[Segment]] = []
    for segment in sorted(segments, key=lambda segment: (bool(segment.prefix), -_key_count(segment))):
        if groups and bool(groups[-1][0].prefix) == bool(segment.prefix):
            members = [*groups[-1], segment]
            most_queries = max(len(member.tokens) for member in members)
            padded_pairs = len(members) * most_queries * _key_count(members[0])
            real_pairs = sum(len(member.tokens) * _key_count(member) for member in members)
            if padded_pairs <= 1.25 * real_pairs + slack:
                groups[-1] = members
                continue
        groups.append([segment])
    return groups


def _pad(rows: list[list[int]]) -> tuple[Tensor, Tensor]:
    """Return the rows at one width, each filled up with its last entry, and which entries are real."""
    lengths = torch.tensor([len(row) for row in rows])
    width = int(lengths.max())
    filled = [row + [row[-1]] * (width - len(row)) for row in rows]
    return torch.tensor(filled), torch.arange(width) < lengths[:, None]


def schedule_for(
    packing: Packing, mask_function: Callable[..., Tensor], dtype: torch.dtype, device: torch.device
) -> Schedule:
    groups = []
    query_parts = []
    key_parts = []
    real_query_parts = []
    zero = torch.zeros(1, 1, 1, 1, dtype=torch.long, device=device)  # the batch and head index
    slack = _CPU_PADDING_SLACK if device.type == "cpu" else _GPU_PADDING_SLACK
    for members in _grouped(packing.segments, slack):
        queries, is_real_query = _pad([list(member.tokens) for member in members])  # [segments, Q]
        keys, is_real_key = _pad([[*member.prefix, *member.tokens] for member in members])  # [segments, K]

        # The model's mask function is asked about unpacked positions, where a segment's keys are consecutive.
        query_positions = packing.unpacked_positions[queries] + packing.held_length
        prefix_lengths = torch.tensor([len(member.prefix) for member in members])
        first_key_positions = query_positions[:, :1] - prefix_lengths[:, None]
        last_position = packing.held_length + len(packing.unpacked_positions) - 1
        key_positions = (first_key_positions + torch.arange(keys.shape[1])).clamp(max=last_position)

        query_positions = to_device(query_positions, device)[:, None, :, None]
        key_positions = to_device(key_positions, device)[:, None, None, :]
        is_real_key = to_device(is_real_key, device)[:, None, None, :]
        mask = mask_function(zero, zero, query_positions, key_positions) & is_real_key  # [segments, 1, Q, K]

        bias = None
        if members[0].prefix or not torch.equal(mask, (key_positions <= query_positions) & is_real_key):
            # Made once for all layers: given a boolean mask, each would convert it and keep its own copy.
            bias = torch.zeros(mask.shape, dtype=dtype, device=device).masked_fill_(~mask, -torch.inf)
        groups.append(Group((len(members), queries.shape[1]), (len(members), keys.shape[1]), bias))
        query_parts.append(queries.flatten())
        key_parts.append(keys.flatten())
        real_query_parts.append(is_real_query.flatten())

    query_index = torch.cat(query_parts)
    real_slots = torch.cat(real_query_parts).nonzero()[:, 0]
    output_index = real_slots[query_index[real_slots].argsort()]  # the real slots, in the packed row's order
    return Schedule(
        groups=groups,
        query_index=to_device(query_index, device),
        key_index=to_device(torch.cat(key_parts) + packing.held_length, device),
        output_index=to_device(output_index, device),
    )
