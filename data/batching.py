"""Which rows make a step, which rank takes each, and how a rank's rows are split into micro-batches."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from forktune.data.fork import Fork
from forktune.data.randomness import random_stream

Key = TypeVar("Key")
Loaded = TypeVar("Loaded")


@functools.lru_cache(maxsize=1)
def _epoch_order(rows: int, seed: int, epoch: int) -> np.ndarray:
    return random_stream(seed, "order", epoch).permutation(rows)


def step_rows(step: int, rows: int, batch_size: int, shuffle: bool, seed: int) -> tuple[int, list[int]]:
    """Return the epoch (from 0) and the rows of a step (from 1). An epoch's last batch may be short."""
    steps_per_epoch = math.ceil(rows / batch_size)
    epoch, batch = divmod(step - 1, steps_per_epoch)
    order = _epoch_order(rows, seed, epoch) if shuffle else range(rows)
    start = batch * batch_size
    return epoch, [int(row) for row in order[start : start + batch_size]]


def indices_for_rank(costs: Sequence[int], rank: int, ranks: int) -> list[int]:
    """Return the items that fall to `rank` when each, largest first, goes to the rank that has the least so far."""
    loads = [0] * ranks
    assigned = []
    for index in _largest_first(costs):
        lightest = loads.index(min(loads))
        loads[lightest] += costs[index]
        if lightest == rank:
            assigned.append(index)
    return sorted(assigned)


def computed_tokens(forks: Sequence[Fork], shared: bool) -> int:
    """Return the positions that one forward pass over `forks` computes, padding included."""
    if shared:
        return sum(fork.tokens for fork in forks)
    lengths = [len(fork.prompt) + len(answer) for fork in forks for answer in fork.answers]
    return len(lengths) * max(lengths)


def pack(items: Sequence[Sequence[Fork]], budget: int, shared: bool) -> list[list[int]]:
    """Group items into micro-batches of at most `budget` tokens, by first-fit decreasing, and return their indices.

    An item is the forks that one loss term needs. It is never split, so one that is over the budget goes alone.
    """
    micro_batches: list[list[int]] = []
    for index in _largest_first([computed_tokens(forks, shared) for forks in items]):
        for members in micro_batches:
            forks = [fork for member in (*members, index) for fork in items[member]]
            if computed_tokens(forks, shared) <= budget:
                members.append(index)
                break
        else:
            micro_batches.append([index])
    return micro_batches


def _largest_first(sizes: Sequence[int]) -> list[int]:
    return sorted(range(len(sizes)), key=lambda index: -sizes[index])


def prefetch(load: Callable[[Key], Loaded], keys: Iterable[Key]) -> Iterator[Loaded]:
    """Yield `load(key)` for each key, while a thread loads the next."""
    with ThreadPoolExecutor(max_workers=1) as pool:
        current = None
        for key in keys:
            upcoming = pool.submit(load, key)
            if current is not None:
                yield current.result()
            current = upcoming
        if current is not None:
            yield current.result()
