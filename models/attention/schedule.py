"""The attention calls for a packed row: groups of segments of like size, with a mask only where one is needed.

A group's rows all have K keys, and their last Q are the queries. A segment with a longer prefix than the group's
shortest therefore begins with queries that are only padding, as it ends with them when it is short:

    keys      p p p t t t t        p p p p p t t
    queries         t t t t              . . t t

So the rule "each query sees the keys up to its own" is right for every row, and a kernel can apply it without a mask.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function

from forktune.models.device import to_device

# The query-key pairs of padding that are worth one call less. A kernel launch costs a GPU far more than a CPU.
_CPU_PADDING_SLACK = 64**2
_GPU_PADDING_SLACK = 1024**2

MaskFunction = Callable[..., Tensor]  # transformers' own: (batch, head, query position, key position) to "it sees it"


class Segment(NamedTuple):
    """Positions of a packed row that attend among themselves and to `prefix`, and to nothing else."""

    tokens: range
    prefix: list[int]  # the positions of the tokens that come before these in their own sequence, in order


@dataclass(frozen=True)
class Packing:
    """What attention and position ids need to know of a packed row. The tensors are [T]."""

    # Where each token would be if its answer came directly after its prompt, with the fork left at its place.
    # The model's own mask function and position ids are read there, which keeps sliding windows and M-RoPE right.
    unpacked_positions: Tensor
    fork_starts: Tensor  # where each token's fork begins
    prefix_offsets: Tensor  # the length of the common prefix, in the forks that leave it out, and otherwise 0
    segments: list[Segment]
    prefix_length: int = 0  # the tokens of a reused prefix. They come before the row, at the positions below 0.


class SegmentGroup(NamedTuple):
    """Segments that are padded to one size and attended in one call."""

    query_shape: tuple[int, int]  # segments, and Q
    key_shape: tuple[int, int]  # segments, and K
    bias: Tensor | None  # [segments, 1, Q, K]; None where the mask is plainly causal


class Schedule(NamedTuple):
    groups: list[SegmentGroup]
    query_index: Tensor  # every group's tokens, with padding, as positions in the packed row
    key_index: Tensor
    output_index: Tensor  # [T]: each position's place in query_index


def schedule_for(packing: Packing, mask_function: MaskFunction, dtype: torch.dtype, device: torch.device) -> Schedule:
    slack = _CPU_PADDING_SLACK if device.type == "cpu" else _GPU_PADDING_SLACK
    is_causal = _are_plainly_causal(packing, mask_function, device)
    causal = [segment for segment, answer in zip(packing.segments, is_causal, strict=True) if answer]
    masked = [segment for segment, answer in zip(packing.segments, is_causal, strict=True) if not answer]

    groups = []
    query_parts = []
    key_parts = []
    real_query_parts = []
    for segments in (causal, masked):
        for members in _grouped(segments, slack):
            keys = _padded_keys(members)  # [segments, K]
            prefix_lengths = torch.tensor([len(member.prefix) for member in members])[:, None]
            key_counts = torch.tensor([_key_count(member) for member in members])[:, None]
            columns = torch.arange(int(prefix_lengths.min()), keys.shape[1])  # [Q]: the queries' places among the keys
            # A padding query repeats a real one, so that it too has a key to see.
            queries = keys.gather(1, columns.clamp(min=prefix_lengths))  # [segments, Q]
            bias = None
            if segments is masked:
                bias = _bias(packing, mask_function, queries, prefix_lengths, key_counts, dtype, device)
            groups.append(SegmentGroup((len(members), len(columns)), (len(members), keys.shape[1]), bias))
            query_parts.append(queries.flatten())
            key_parts.append(keys.flatten())
            real_query_parts.append(((prefix_lengths <= columns) & (columns < key_counts)).flatten())

    query_index = torch.cat(query_parts)
    real_slots = torch.cat(real_query_parts).nonzero()[:, 0]
    output_index = real_slots[query_index[real_slots].argsort()]  # the real slots, in the packed row's order
    return Schedule(
        groups=groups,
        query_index=to_device(query_index, device),
        key_index=to_device(torch.cat(key_parts) + packing.prefix_length, device),
        output_index=to_device(output_index, device),
    )


def _are_plainly_causal(packing: Packing, mask_function: MaskFunction, device: torch.device) -> list[bool]:
    """Say for each segment whether each of its tokens sees all that comes before it, and nothing after.

    What a token sees is one stretch of its sequence, under a sliding window and in an image that attends both ways
    too. So it is enough to ask about its sequence's first token and about the next, which takes no [T, T] mask.
    """
    segments = packing.segments  # they follow one another, and cover the row
    if mask_function is causal_mask_function:  # which spares the host a wait
        return [True] * len(segments)
    lengths = [len(segment.tokens) for segment in segments]
    positions = packing.unpacked_positions + packing.prefix_length  # [T]
    starts = [positions[segment.tokens[0]] - len(segment.prefix) for segment in segments]
    ends = [positions[segment.tokens[-1]] for segment in segments]
    first, last = (torch.stack(edges).repeat_interleave(torch.tensor(lengths)) for edges in (starts, ends))  # [T]
    asked = torch.stack([first, torch.minimum(positions + 1, last)], dim=1)  # [T, 2]
    sees_first, sees_next = _sees(mask_function, positions[None, :, None], asked[None], device)[0, 0].cpu().T
    is_causal = sees_first & (~sees_next | (positions == last))
    return [bool(of_segment.all()) for of_segment in is_causal.split(lengths)]


def _bias(
    packing: Packing,
    mask_function: MaskFunction,
    queries: Tensor,
    prefix_lengths: Tensor,
    key_counts: Tensor,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """From the queries' places in the row, [segments, Q], and two [segments, 1], to [segments, 1, Q, K].

    It is made once for all layers: given a boolean mask, each would convert it and keep its own copy.
    """
    query_positions = packing.unpacked_positions[queries] + packing.prefix_length
    columns = torch.arange(int(key_counts.max()))  # [K]
    # In unpacked positions, a segment's keys are consecutive.
    key_positions = query_positions[:, :1] - prefix_lengths + columns.clamp(max=key_counts - 1)  # [segments, K]
    mask = _sees(mask_function, query_positions[:, :, None], key_positions[:, None, :], device)
    mask = mask & to_device(columns < key_counts, device)[:, None, None, :]
    return torch.zeros(mask.shape, dtype=dtype, device=device).masked_fill_(~mask, -torch.inf)


def _sees(mask_function: MaskFunction, queries: Tensor, keys: Tensor, device: torch.device) -> Tensor:
    """Ask the model about unpacked positions that broadcast to [segments, Q, K]. Return [segments, 1, Q, K]."""
    zero = torch.zeros(1, 1, 1, 1, dtype=torch.long, device=device)  # the batch and head index
    return mask_function(zero, zero, to_device(queries, device)[:, None], to_device(keys, device)[:, None])


def _key_count(segment: Segment) -> int:
    return len(segment.prefix) + len(segment.tokens)


def _grouped(segments: list[Segment], slack: int) -> list[list[Segment]]:
    """Put segments together while padding them to one size wastes at most a quarter, plus `slack` query-key pairs."""
    groups: list[list[Segment]] = []
    for segment in sorted(segments, key=lambda segment: (len(segment.prefix), -len(segment.tokens))):
        if groups:
            members = [*groups[-1], segment]
            most_keys = max(map(_key_count, members))
            padded_pairs = len(members) * (most_keys - len(members[0].prefix)) * most_keys
            real_pairs = sum(len(member.tokens) * _key_count(member) for member in members)
            if padded_pairs <= 1.25 * real_pairs + slack:
                groups[-1] = members
                continue
        groups.append([segment])
    return groups


def _padded_keys(members: list[Segment]) -> Tensor:
    """Return each segment's keys as positions in the packed row, filled up with its last to [segments, K]."""
    rows = [[*member.prefix, *member.tokens] for member in members]
    width = max(map(len, rows))
    return torch.tensor([row + [row[-1]] * (width - len(row)) for row in rows])
