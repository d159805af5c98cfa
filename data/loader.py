"""Rows in batches: in order, or epoch after epoch from a place that a checkpoint holds. This does not import torch."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

from forktune.data.randomness import random_stream

if TYPE_CHECKING:
    from forktune.data.row import Row
    from forktune.data.rows import Rows


class Cursor(NamedTuple):
    epoch: int = 0
    position: int = 0  # how many of that epoch's rows are taken


class RowBatch(NamedTuple):
    rows: "list[Row]"
    end: Cursor = Cursor()
    step: int = 0  # that trains on it. Steps count from 1, so 0 is for all other uses.


def in_order(rows: "Rows", size: int, start: int = 0) -> Iterator[RowBatch]:
    for begin in range(start, len(rows), size):
        end = min(begin + size, len(rows))
        yield RowBatch([rows[position] for position in range(begin, end)], Cursor(0, end))


def for_steps(rows: "Rows", size: int, steps: range, start: Cursor, shuffle_seed: int | None) -> Iterator[RowBatch]:
    """Yield a batch for each step. An epoch's last may be short."""

    def batches() -> Iterator[tuple[Any, Cursor]]:
        for epoch in itertools.count(start.epoch):
            order: Any = range(len(rows))
            if shuffle_seed is not None:
                order = random_stream(shuffle_seed, "order", epoch).permutation(len(rows))
            for begin in range(start.position if epoch == start.epoch else 0, len(rows), size):
                yield order[begin : begin + size], Cursor(epoch, min(begin + size, len(rows)))

    for step, (positions, end) in zip(steps, batches(), strict=False):
        yield RowBatch([rows[position] for position in positions], end, step)


class DataLoader(Iterator[Any]):
    """Gives `load(batch)` for each batch, while a thread loads the next. `cursor` is the end of the last one given."""

    def __init__(self, batches: Iterable[RowBatch], load: Callable[[RowBatch], Any]) -> None:
        self.cursor = Cursor()
        self._loaded = _prefetched(batches, load)

    def __next__(self) -> Any:
        loaded, self.cursor = next(self._loaded)
        return loaded


def _prefetched(batches: Iterable[RowBatch], load: Callable[[RowBatch], Any]) -> Iterator[tuple[Any, Cursor]]:
    with ThreadPoolExecutor(max_workers=1) as pool:
        loading = ((pool.submit(load, batch), batch.end) for batch in batches)
        for current, _ in itertools.pairwise(itertools.chain(loading, [None])):
            assert current is not None
            yield current[0].result(), current[1]
