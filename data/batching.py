"""Which rank takes each row, and how a rank's rows are split into micro-batches."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from forktune.data.fork import Fork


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


class _Size(NamedTuple):
    """What decides the positions that one forward pass computes."""

    tokens: int  # with each prompt counted once
    sequences: int
    longest: int

    @classmethod
    def of(cls, forks: Sequence[Fork]) -> "_Size":
        lengths = [len(fork.prompt) + len(answer) for fork in forks for answer in fork.answers]
        return cls(sum(fork.tokens for fork in forks), len(lengths), max(lengths, default=0))


def computed_tokens(forks: Sequence[Fork], shared: bool) -> int:
    """Return the positions that one forward pass over `forks` computes, padding included."""
    size = _Size.of(forks)
    return size.tokens if shared else size.sequences * size.longest


def within_budget(fork: Fork, budget: int, counts: Sequence[int] | None = None) -> list[Fork]:
    """Divide a prompt's samples, in order, among as few forks as the token budget allows.

    `counts` has the number of each sample's answers, which stay together, where that is not 1.
    """
    edges = itertools.pairwise(itertools.accumulate(counts or [1] * len(fork.answers), initial=0))
    samples = [fork.answers[start:stop] for start, stop in edges]
    longest = max(fork.with_answers(answers).tokens for answers in samples) - len(fork.prompt)
    size = max(1, (budget - len(fork.prompt)) // longest)
    return [fork.with_answers(itertools.chain(*samples[at : at + size])) for at in range(0, len(samples), size)]


def pack(items: Sequence[Sequence[Fork]], budget: int, shared: bool) -> list[list[int]]:
    """Group items into micro-batches of at most `budget` tokens, by first-fit decreasing, and return their indices.

    An item is the forks that one loss term needs. It is never split, so one that is over the budget goes alone.
    """
    sizes = [_Size.of(forks) for forks in items]
    micro_batches: list[list[int]] = []
    # The sizes of the micro-batches so far, as arrays, so that an item is tried in all of them at once.
    tokens, sequences, longest = np.zeros((3, len(items)), dtype=np.int64)
    for index in _largest_first([computed_tokens(forks, shared) for forks in items]):
        size = sizes[index]
        count = len(micro_batches)
        if shared:
            with_item = tokens[:count] + size.tokens
        else:
            with_item = (sequences[:count] + size.sequences) * np.maximum(longest[:count], size.longest)
        fitting = np.flatnonzero(with_item <= budget)
        chosen = fitting[0] if len(fitting) else count
        if chosen == count:
            micro_batches.append([])
        micro_batches[chosen].append(index)
        tokens[chosen] += size.tokens
        sequences[chosen] += size.sequences
        longest[chosen] = max(longest[chosen], size.longest)
    return micro_batches


def _largest_first(sizes: Sequence[int]) -> list[int]:
    return sorted(range(len(sizes)), key=lambda index: -sizes[index])
