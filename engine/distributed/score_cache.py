"""Numbers that are kept by content: reference log-probs, MODPO's margins and images' embeddings.

Each is read from the cache when it is first asked for. A value never changes once it is given, so a resumed run gets
the same bits.
"""

from collections.abc import Iterator, Mapping

from forktune.data.cache import Dependencies, Table
from forktune.engine.distributed.process_group import ProcessGroup

Entries = dict[str, list[float]]


class _Values(Mapping[str, list[float]]):
    """Any cached key can be looked up, but iterating gives only those that this process has met."""

    def __init__(self, table: Table | None) -> None:
        self._table = table
        self._known: Entries = {}
        self._absent: set[str] = set()  # so that a key stays absent until it is computed, whatever other jobs write

    def __getitem__(self, key: str) -> list[float]:
        if key not in self._known and key not in self._absent and self._table is not None:
            stored = self._table.get(key)
            if stored is None:
                self._absent.add(key)
            else:
                self._known[key] = stored
        return self._known[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._known)

    def __len__(self) -> int:
        return len(self._known)

    def remember(self, entries: Entries) -> None:
        for key, value in entries.items():
            self._known.setdefault(key, value)
        self._absent.clear()


class ScoreCache:
    def __init__(self, dependencies: Dependencies | None) -> None:
        """Without `dependencies`, values are kept only in memory."""
        self._table = None if dependencies is None else Table("scores", dependencies)
        self.values = _Values(self._table)

    def add(self, entries: Entries) -> None:
        self._store(self._keep_new(entries))

    def add_on_all_ranks(self, entries: Entries, processes: ProcessGroup) -> None:
        """Every rank calls this with its own entries, and learns the others'. The next epoch deals the rows anew."""
        new = self._keep_new(entries)
        for of_rank in processes.all_gather([entries]):
            self.values.remember(of_rank)
        self._store(new)  # not sooner, or what a slower rank finds in the cache would be a matter of timing

    def _keep_new(self, entries: Entries) -> Entries:
        new = {key: value for key, value in entries.items() if key not in self.values}
        self.values.remember(new)
        return new

    def _store(self, entries: Entries) -> None:
        if self._table is not None:
            self._table.put(entries)
