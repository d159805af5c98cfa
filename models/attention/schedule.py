"""The attention of a packed row as tiles: rectangles of queries and keys, which hold all the pairs that see each other.

              p p p a a b b c c       a prompt with three answers
    p p p a a ◣◣◣◣◣◣◣◣◣               the prompt and the first answer are one causal tile,
    b b       █████     ◣◣◣           each other answer is one too,
    c c       █████         ◣◣◣       and all of them meet the prompt's keys in one full tile.

Only a sliding window that is shorter than the sequence, or tokens that attend both ways, need a tile with a mask.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function

from forktune.models.attention.packing import Packing
from forktune.models.device import to_device

# The queries of a tile with a mask. Larger ones compute more pairs in vain, and a GPU pays more for each call.
_MASKED_QUERIES = {"cpu": 256, "cuda": 1024}

MaskFunction = Callable[..., Tensor]  # transformers' own: (batch, head, query position, key position) to "it sees it"


class Tile(NamedTuple):
    queries: range
    keys: range
    is_causal: bool = False  # the two are then the same tokens
    seen: Tensor | None = None  # [Q, 2]: where each query's keys start and stop within `keys`, if it needs a mask

    def in_blocks(self, size: int) -> Iterator["Tile"]:
        """Cut it into tiles of at most `size` queries."""
        for start in range(0, len(self.queries), size):
            block = self.queries[start : start + size]
            if not self.is_causal:
                yield Tile(block, self.keys, seen=None if self.seen is None else self.seen[start : start + size])
                continue
            yield Tile(block, block, is_causal=True)
            if start:
                yield Tile(block, self.keys[:start])


def tiles_for(packing: Packing, mask_function: MaskFunction, device: torch.device) -> list[Tile]:
    seen = _seen_stretches(packing, mask_function, device)
    tiles: list[Tile] = []
    for queries, keys, depth in _candidates(packing):
        whole = _fitted(queries, keys, seen[queries.start : queries.stop] - depth)
        if whole.seen is None:
            tiles.append(whole)
            continue
        for block in whole.in_blocks(_MASKED_QUERIES[device.type]):
            assert block.seen is not None
            tiles.append(_fitted(block.queries, block.keys, block.seen))
    return [tile for tile in tiles if tile.keys]


def _candidates(packing: Packing) -> Iterator[tuple[range, range, int]]:
    """Yield the queries and the keys that are of one sequence, with the first key's place in it."""
    readers: dict[tuple[range, int], list[range]] = {}
    for segment in packing.segments:
        yield segment.tokens, segment.tokens, segment.depth
        depth = 0
        for keys in segment.prefix:
            runs = readers.setdefault((keys, depth), [])
            follows_last = runs and runs[-1].stop == segment.tokens.start
            runs.append(range(runs.pop().start, segment.tokens.stop) if follows_last else segment.tokens)
            depth += len(keys)
    for (keys, depth), runs in readers.items():
        for queries in runs:
            yield queries, keys, depth


def _fitted(queries: range, keys: range, seen: Tensor) -> Tile:
    """Leave out the keys that no query sees, and the mask if a kernel has a switch for it."""
    seen = seen.clamp(0, len(keys))
    start, stop = int(seen.min()), int(seen.max())
    keys, seen = keys[start:stop], seen - start
    starts, stops = seen.T
    if not starts.any() and bool((stops == len(keys)).all()):
        return Tile(queries, keys)
    if not starts.any() and queries == keys and torch.equal(stops, torch.arange(1, len(keys) + 1)):
        return Tile(queries, keys, is_causal=True)
    return Tile(queries, keys, seen=seen)


def _seen_stretches(packing: Packing, mask_function: MaskFunction, device: torch.device) -> Tensor:
    """Return where the tokens that each token sees start and stop in its own sequence, [T, 2].

    They are one stretch, under a sliding window and in an image that attends both ways too. So its ends can be found by
    bisection with the model's own mask function, which takes no [T, T] mask.
    """
    depths = torch.cat([torch.arange(len(segment.tokens)) + segment.depth for segment in packing.segments])
    if mask_function is causal_mask_function:  # which spares the host a wait
        return torch.stack([torch.zeros_like(depths), depths + 1], dim=1)

    to_end = torch.cat([torch.arange(len(segment.tokens)).flip(0) for segment in packing.segments])
    limits = to_device(torch.stack([depths, to_end], dim=1), device)  # [T, 2]: how far back and ahead there are tokens
    directions = to_device(torch.tensor([-1, 1]), device)
    positions = to_device(packing.unpacked_positions + packing.cached_length, device)[None, None, :, None]
    zero = positions.new_zeros(1, 1, 1, 1)  # the batch and head index
    reach = torch.zeros_like(limits)
    for bit in reversed(range(int(depths.max()).bit_length())):
        further = torch.minimum(reach + 2**bit, limits)
        sees = mask_function(zero, zero, positions, positions + directions * further)
        reach = torch.where(sees[0, 0], further, reach)
    back, ahead = reach.cpu().T
    return torch.stack([depths - back, depths + ahead + 1], dim=1)
