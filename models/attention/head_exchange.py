"""Attention over a row of which each rank holds a slice, by exchanging heads (Ulysses; Jacobs et al., 2023).

    [a slice of the tokens, all heads]  →  [all the tokens, some heads]  →  attention  →  and back

So the row's schedule applies unchanged, with its shared prompts, windows and sinks.
"""

import math

import torch
from torch import Tensor

from forktune.models.attention import tiled_attention
from forktune.models.attention.packing import LayerKeys
from forktune.models.mesh import SequenceGroup


def attend(
    query: Tensor,
    own: LayerKeys,
    schedule: tiled_attention.Schedule,
    sinks: Tensor | None,
    ranks: SequenceGroup,
    row_length: int,
) -> Tensor:
    """As `tiled_attention.attend`, for this rank's slice: [S, heads, D], where S is the same on every rank."""
    slice_length, heads, _ = query.shape
    query_heads, key_heads = _dealt_heads(heads, own.keys.shape[1], ranks.size, query.device)

    def all_tokens(states: Tensor, dealt: Tensor) -> Tensor:
        by_rank = states.index_select(1, dealt.flatten()).unflatten(1, dealt.shape).transpose(0, 1)  # [ranks, S, ·, D]
        return ranks.all_to_all(by_rank).flatten(0, 1)[:row_length]

    query = all_tokens(query, query_heads)  # [T, own heads, D]
    own = own._replace(keys=all_tokens(own.keys, key_heads), values=all_tokens(own.values, key_heads))
    own_sinks = None if sinks is None else sinks[query_heads[ranks.rank]]
    output = tiled_attention.attend(query, own, schedule, sinks=own_sinks)

    padded = torch.nn.functional.pad(output, (0, 0, 0, 0, 0, ranks.size * slice_length - row_length))
    from_ranks = ranks.all_to_all(padded.unflatten(0, (ranks.size, slice_length)))  # [ranks, S, own heads, D]
    return from_ranks.transpose(0, 1).flatten(1, 2)[:, :heads].contiguous()


def _dealt_heads(heads: int, key_heads: int, ranks: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the query heads and the key heads that each rank gets, both [ranks, ·].

    Where the heads do not divide, the last is repeated, and its copies' outputs are dropped. Where there are too few
    key heads, several ranks get the same.
    """
    queries_per_key = heads // key_heads
    count = math.ceil(heads / ranks)
    if count > queries_per_key:  # whole groups, or else each query head might need a key head of its own
        count = math.ceil(count / queries_per_key) * queries_per_key
    of_queries = torch.arange(ranks * count, device=device).clamp(max=heads - 1).view(ranks, count)
    return of_queries, of_queries[:, :: math.gcd(count, queries_per_key)] // queries_per_key
