"""Rows in batches: in order, or epoch after epoch from a place that a checkpoint holds. This does not import torch."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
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


class StepBatches(Iterator[RowBatch]):
    """A batch for each step, epoch after epoch. An epoch's last may be short."""

    def __init__(self, rows: "Rows", size: int, steps: range, start: Cursor, shuffle_seed: int | None) -> None:
        self._rows = rows
        self._size = size
        self._steps = iter(steps)
        self._cursor = start
        self._shuffle_seed = shuffle_seed
        self._order = self._order_in(start.epoch)

    def __next__(self) -> RowBatch:
        return self.more(self._size, next(self._steps))

    def more(self, count: int, step: int) -> RowBatch:
        """Take up to so many of the next rows."""
        epoch, begin = self._cursor
        if begin >= len(self._rows):
            epoch, begin, self._order = epoch + 1, 0, self._order_in(epoch + 1)
        self._cursor = Cursor(epoch, min(begin + count, len(self._rows)))
        return RowBatch([self._rows[position] for position in self._order[begin : begin + count]], self._cursor, step)

    def _order_in(self, epoch: int) -> Any:
        if self._shuffle_seed is None:
            return range(len(self._rows))
        return random_stream(self._shuffle_seed, "order", epoch).permutation(len(self._rows))


class DataLoader(Iterator[Any]):
    """Gives `load(batch)` for each batch, while a thread loads the next. `cursor` is the end of the last one given."""

    def __init__(self, batches: Iterable[RowBatch], load: Callable[[RowBatch], Any], ahead: bool = True) -> None:
        self.cursor = Cursor()
        self._loaded = _prefetched(batches, load) if ahead else ((load(batch), batch.end) for batch in batches)

    def __next__(self) -> Any:
        loaded, self.cursor = next(self._loaded)
        return loaded

    def close(self) -> None:
        """Give up any work on later batches."""
        self._loaded.close()


def _prefetched(
    batches: Iterable[RowBatch], load: Callable[[RowBatch], Any]
) -> Generator[tuple[Any, Cursor], None, None]:
    pool = ThreadPoolExecutor(max_workers=1)
    try:
        loading = ((pool.submit(load, batch), batch.end) for batch in batches)
        for current, _ in itertools.pairwise(itertools.chain(loading, [None])):
            assert current is not None
            yield current[0].result(), current[1]
    finally:
        # The garbage collector may get here from any thread, even one that holds the lock which a join needs.
        pool.shutdown(wait=False, cancel_futures=True)
