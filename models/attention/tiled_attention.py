"""Attention over tiles, whose outputs are merged by their log-sum-exps, as in ring and cascade attention.

The backward pass keeps only the row's own queries, keys, values and output. So a prompt's keys are there once, however
many answers see them, and memory is linear in the length under any mask. Shapes are those of `kernels.py`.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from forktune.models.attention import kernels
from forktune.models.attention.kernels import Bounds, Call, Kernel, Results
from forktune.models.attention.packing import AttentionScale, LayerKeys
from forktune.models.attention.schedule import Tile
from forktune.models.device import to_device

_BIAS_ALIGNMENT = 16  # keys; the memory-efficient kernel needs each row of a bias to start at such a multiple


class Schedule:
    """A row's tiles, and the calls for them, which all its layers of one kind share."""

    def __init__(self, tiles: list[Tile], cached_length: int, device: torch.device) -> None:
        self._tiles = tiles
        self._cached_length = cached_length
        self._device = device
        self._calls: dict[tuple[Kernel, torch.dtype], list[Call]] = {}
        self._biases: dict[tuple[bytes, torch.dtype], Tensor] = {}

    def calls(self, kernel: Kernel, dtype: torch.dtype) -> list[Call]:
        if (kernel, dtype) not in self._calls:
            blocks = [
                block
                for tile in self._tiles
                for block in tile.in_blocks(kernel.most_queries(len(tile.queries), tile.is_causal))
            ]
            together = [tile for tile in blocks if kernel.takes_several_tiles and tile.seen is None]
            alone = [tile for tile in blocks if not kernel.takes_several_tiles or tile.seen is not None]
            calls = [*map(self._call_for_several, _batched(together)), *(self._call_for(one, dtype) for one in alone)]
            self._calls[kernel, dtype] = calls
        return self._calls[kernel, dtype]

    def _call_for(self, tile: Tile, dtype: torch.dtype) -> Call:
        bias = None if tile.seen is None else self._bias(tile.seen, len(tile.keys), dtype)
        return Call(self._index([tile.queries]), self._index([tile.keys]), tile.keys.start < 0, tile.is_causal, bias)

    def _call_for_several(self, tiles: list[Tile]) -> Call:
        queries, keys = [tile.queries for tile in tiles], [tile.keys for tile in tiles]
        edges = [[0, *itertools.accumulate(map(len, ranges))] for ranges in (queries, keys)]
        query_edges, key_edges = to_device(torch.tensor(edges, dtype=torch.int32), self._device)
        # Told of single queries, FlashAttention takes a path for decoding, which moves the heads about.
        bounds = Bounds(query_edges, key_edges, max(2, *map(len, queries)), max(map(len, keys)))
        return Call(self._index(queries), self._index(keys), keys[0].start < 0, tiles[0].is_causal, bounds=bounds)

    def _index(self, ranges: list[range]) -> slice | Tensor:
        offset = self._cached_length if ranges[0].start < 0 else 0
        if all(one.stop == following.start for one, following in itertools.pairwise(ranges)):
            return slice(ranges[0].start + offset, ranges[-1].stop + offset)
        return to_device(torch.cat([torch.arange(one.start, one.stop) for one in ranges]) + offset, self._device)

    def _bias(self, seen: Tensor, keys: int, dtype: torch.dtype) -> Tensor:
        """Under a sliding window most tiles have the same mask, which is made once."""
        name = (seen.numpy().tobytes() + bytes(str(keys), "ascii"), dtype)
        if name not in self._biases:
            starts, stops = to_device(seen, self._device).T[..., None]
            columns = torch.arange(keys + -keys % _BIAS_ALIGNMENT, device=self._device)
            # It is finite, so a query that sees none of a tile gets a weight of 0 for it, and not NaN.
            unseen = ((columns < starts) | (columns >= stops)).to(dtype) * (torch.finfo(dtype).min / 2)
            self._biases[name] = unseen[:, :keys]
        return self._biases[name]


def _batched(tiles: list[Tile]) -> list[list[Tile]]:
    """Put tiles of one kind together, so long as no query is in two of them."""
    batches: list[list[Tile]] = []
    for tile in sorted(tiles, key=lambda tile: tile.queries.start):
        fits = functools.partial(_can_follow, tile)
        if (batch := next(filter(fits, batches), None)) is None:
            batches.append([tile])
        else:
            batch.append(tile)
    return batches


def _can_follow(tile: Tile, batch: list[Tile]) -> bool:
    last = batch[-1]
    is_alike = (tile.is_causal, tile.keys.start < 0) == (last.is_causal, last.keys.start < 0)
    return is_alike and last.queries.stop <= tile.queries.start


def attend(
    query: Tensor,
    own: LayerKeys,
    schedule: Schedule,
    cached: LayerKeys | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Return [T, heads, D]. `sinks`, [heads], is one more score for each head, which has no value, as in gpt-oss."""
    device_type = query.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else query.dtype
    query, *sources = (states.to(dtype) for states in (query, *own[:2], *(cached or ())[:2]))
    scoring = own.kind.scoring
    kernel = kernels.fastest((query, sources[0], sources[1]), scoring)
    with torch.autocast(device_type, enabled=False):
        return _TiledAttention.apply(kernel, schedule.calls(kernel, dtype), scoring, sinks, query, *sources)


def _of_call(call: Call, sources: Sequence[Tensor]) -> Sequence[Tensor]:
    """`sources` are the row's keys and values, and then any that are cached."""
    return sources[2:] if call.keys_are_cached else sources[:2]


def _merged(
    kernel: Kernel,
    calls: list[Call],
    scoring: AttentionScale,
    sinks: Tensor | None,
    query: Tensor,
    sources: list[Tensor],
) -> tuple[Tensor, Tensor]:
    def of_tiles(call: Call) -> tuple[Tensor, Tensor]:
        key, value = (states[call.keys] for states in _of_call(call, sources))
        return kernel.forward((query[call.queries], key, value), call, scoring)

    if len(calls) == 1 and sinks is None:  # as in SFT
        output, lse = of_tiles(calls[0])
        return output.contiguous(), lse
    output = query.new_zeros(*query.shape[:2], sources[1].shape[-1], dtype=torch.float32)
    lse = output.new_full(query.shape[:2], -torch.inf) if sinks is None else sinks.float().repeat(len(query), 1)
    for call in calls:
        part, lse_of_part = of_tiles(call)
        lse_so_far = lse[call.queries]
        share = torch.sigmoid(lse_of_part - lse_so_far)[..., None]
        output[call.queries] = output[call.queries].lerp_(part.float(), share)
        lse[call.queries] = torch.logaddexp(lse_so_far, lse_of_part)
    return output.to(query.dtype), lse


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernel: Kernel, calls: list[Call], scoring: AttentionScale, sinks: Tensor | None, *tensors: Tensor
    ) -> Tensor:
        query, *sources = tensors
        output, lse = _merged(kernel, calls, scoring, sinks, query, sources)
        ctx.save_for_backward(sinks, output, lse, *tensors)
        ctx.settings = kernel, calls, scoring
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        sinks, output, lse, *tensors = ctx.saved_tensors
        kernel, calls, scoring = ctx.settings
        query, *sources = tensors
        gradient = gradient.contiguous()
        of_query, *of_sources = totals = [one.new_zeros(one.shape, dtype=torch.float32) for one in tensors]
        for call in calls:
            key, value = (states[call.keys] for states in _of_call(call, sources))
            results = Results(*(tensor[call.queries] for tensor in (gradient, output, lse)))
            query_part, *key_parts = kernel.backward((query[call.queries], key, value), results, call, scoring)
            _add(of_query, call.queries, query_part)
            for total, part in zip(_of_call(call, of_sources), key_parts, strict=True):
                _add(total, call.keys, part)
        of_sinks = None
        if sinks is not None:
            of_sinks = -((sinks - lse).exp() * (gradient.float() * output).sum(-1)).sum(0)
        return None, None, None, of_sinks, *totals  # autograd casts each to its input's dtype


def _add(total: Tensor, index: slice | Tensor, part: Tensor) -> None:
    if isinstance(index, slice):
        total[index].add_(part)
    else:  # a key may be in it twice
        total.index_add_(0, index, part.float())
