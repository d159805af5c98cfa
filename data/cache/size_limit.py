"""Keeping the cache within its size, by removing the entries that have gone unused the longest."""

import contextlib
import functools
import math
import os
import re
from pathlib import Path
from typing import NamedTuple

from forktune.data import progress
from forktune.data.errors import InputError
from forktune.data.storage import remove

KINDS = ("rows", "media", "scores", "towers", "digests")
_DEFAULT_GB = 50
_BLOCK_BYTES = 4096  # what a file takes on disk beside its content
_SCANS_TO_FILL = 50  # a process measures the cache again each time that it has written this fraction of the limit
# $FORKTUNE_CACHE may be a folder that holds other things too, so only what is named like ours is ever removed.
_ENTRY = re.compile(r"[0-9a-f]{32}(\.lock)?")


class _Entry(NamedTuple):
    last_used: float
    size: int
    path: Path


def shared_limit_bytes() -> int:
    text = os.environ.get("FORKTUNE_CACHE_GB") or str(_DEFAULT_GB)
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return int(float(text) * 1e9)
    raise InputError(f"$FORKTUNE_CACHE_GB is {text!r:.40}. Set it to a number of gigabytes, such as {_DEFAULT_GB}.")


class SizeLimit:
    """Jobs share no counter. Each makes room for a fiftieth of the limit at a time, and may overshoot by that much."""

    def __init__(self, root: Path, kinds: tuple[str, ...], limit_bytes: int) -> None:
        self._root = root
        self._kinds = kinds
        self._limit_bytes = limit_bytes
        self._room = 0  # what this process may write before it measures again

    def reserve(self, content_bytes: int, spare_used_since: float) -> bool:
        """Make room for a file, and say whether there is any.

        What the asking job has itself used is spared. Removing that in turn would make every epoch miss.
        """
        size = content_bytes + _BLOCK_BYTES
        if size > self._room:
            with progress.task("Making room in the cache"):
                self._room = self._make_room(size, spare_used_since)
        if size > self._room:
            return False
        self._room -= size
        return True

    def _make_room(self, size: int, spare_used_since: float) -> int:
        entries = sorted(self._entries())
        free = self._limit_bytes - sum(entry.size for entry in entries)
        removable = [entry for entry in entries if entry.last_used < spare_used_since]
        if free + sum(entry.size for entry in removable) < size:  # so nothing is removed in vain
            return 0
        wanted = max(size, self._limit_bytes // _SCANS_TO_FILL)
        for entry in removable:
            if free >= wanted:
                break
            with contextlib.suppress(OSError):  # another job removed it first, or it is another user's
                remove(entry.path)
                free += entry.size
        return min(free, wanted)

    def _entries(self) -> list[_Entry]:
        patterns = [f"{kind}/*" for kind in self._kinds]
        entries = []
        for path in (path for pattern in patterns for path in self._root.glob(pattern) if _ENTRY.fullmatch(path.name)):
            with contextlib.suppress(FileNotFoundError):
                files = list(path.iterdir()) if path.is_dir() else [path]
                size = sum(file.stat().st_size + _BLOCK_BYTES for file in files)
                entries.append(_Entry(path.stat().st_mtime, size, path))
        return entries


@functools.cache
def size_limit(root: Path, kinds: tuple[str, ...], limit_bytes: int) -> SizeLimit:
    """All the caches of a process draw on the same room."""
    return SizeLimit(root, kinds, limit_bytes)
