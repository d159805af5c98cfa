"""Which rows make a step, which process takes each, and how a process's share is cut to fit its memory."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from forktune.data.fork import Fork

Key = TypeVar("Key")
Loaded = TypeVar("Loaded")


def random_stream(seed: int, purpose: str, *position: int) -> np.random.Generator:
    """Return randomness that depends only on its arguments, and so not on resuming or on the number of processes."""
    return np.random.default_rng([seed, int.from_bytes(purpose.encode()), len(position), *position])


@functools.lru_cache(maxsize=1)
def _epoch_order(rows: int, seed: int, epoch: int) -> np.ndarray:
    return random_stream(seed, "order", epoch).permutation(rows)


def step_rows(step: int, rows: int, batch_size: int, shuffle: bool, seed: int) -> tuple[int, list[int]]:
    """Return the epoch (from 0) and the rows of a step (from 1). An epoch's last batch may be short."""
    epoch, batch = divmod(step - 1, math.ceil(rows / batch_size))
    order = _epoch_order(rows, seed, epoch) if shuffle else range(rows)
    return epoch, [int(row) for row in order[batch * batch_size : (batch + 1) * batch_size]]


def balanced_share(costs: Sequence[int], rank: int, ranks: int) -> list[int]:
    """Return the items that fall to `rank` when each, largest first, goes to the rank that has the least so far."""
    loads, mine = [0] * ranks, []
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        lightest = loads.index(min(loads))
        loads[lightest] += costs[item]
        if lightest == rank:
            mine.append(item)
    return sorted(mine)


def pass_tokens(forks: Sequence[Fork], shared: bool) -> int:
    """Return the positions that one forward pass over `forks` computes, padding included."""
    if shared:
        return sum(fork.tokens for fork in forks)
    lengths = [len(fork.prompt) + len(answer) for fork in forks for answer in fork.answers]
    return len(lengths) * max(lengths)


def micro_batches(items: Sequence[Sequence[Fork]], budget: int, shared: bool) -> list[list[int]]:
    """Group items, each the forks that one loss term needs, into passes within `budget`. A larger item goes alone."""
    batches: list[list[int]] = []
    for item in sorted(range(len(items)), key=lambda item: -pass_tokens(items[item], shared)):
        for batch in batches:
            if pass_tokens([fork for member in (*batch, item) for fork in items[member]], shared) <= budget:
                batch.append(item)
                break
        else:
            batches.append([item])
    return batches


def one_ahead(load: Callable[[Key], Loaded], keys: Iterable[Key]) -> Iterator[Loaded]:
    """Yield `load(key)` for each key, while a thread loads the next."""
    with ThreadPoolExecutor(max_workers=1) as pool:
        pending = None
        for key in keys:
            current, pending = pending, pool.submit(load, key)
            if current:
                yield current.result()
        if pending:
            yield pending.result()
