"""Many small results, each looked up by its key without reading the others.

They are lines of `<key's digest> <JSON> <checksum>`, dealt by that digest into 1,024 files that only ever grow. This
needs no locks, which network file systems often lack, and which SQLite would need. If two machines append at once and
spoil a line, its checksum makes it a miss. A key's first whole line counts, so a later one cannot change its value.
"""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from forktune.data.cache.dependencies import Dependencies
from forktune.data.cache.store import Cache
from forktune.data.log import log
from forktune.data.storage import bytes_digest, digest

_FILES = 1024


class Table(Cache):
    """For the size limit, all its results are one entry."""

    def __init__(self, kind: str, dependencies: Dependencies) -> None:
        super().__init__(kind, dependencies)
        self._home = self._folder(None)
        self._is_marked_used = False

    def get(self, key: str) -> Any:
        """Return the key's value, or None."""
        name = digest(key)
        path = self._file(name)
        try:
            content = path.read_bytes()
        except OSError:
            return None
        lines = _lines_that_begin(content, name.encode())
        for line in lines:
            record, _, checksum = line.rpartition(b" ")
            if checksum == bytes_digest(record).encode():
                if not self._is_marked_used:
                    self._mark_used()
                return json.loads(record[len(name) :])
        if lines:
            log.warning(f"A result in the cache file {path} is damaged; computing it again.")
        return None

    def put(self, entries: dict[str, Any]) -> None:
        try:
            for key, value in entries.items():
                name = digest(key)
                record = f"{name} {json.dumps(value, separators=(',', ':'))}".encode()
                # The break before it parts it from a line that a killed job left unfinished.
                line = b"\n%b %b\n" % (record, bytes_digest(record).encode())
                if not self._reserve(len(line)):
                    break
                self._home.mkdir(parents=True, exist_ok=True)
                with self._file(name).open("ab") as file:
                    file.write(line)
        except OSError as error:
            self._note_failed_write(error)
        if entries:
            self._mark_used()

    def _file(self, name: str) -> Path:
        return self._home / f"{int(name, 16) % _FILES:03x}"

    def _mark_used(self) -> None:
        self._is_marked_used = True
        with contextlib.suppress(OSError):
            os.utime(self._home)  # the size limit goes by this time


def _lines_that_begin(content: bytes, start: bytes) -> list[bytes]:
    """A line without its end is left out, since another job may be writing it."""
    lines = []
    end = 0
    while (begin := content.find(start, end)) >= 0 and (end := content.find(b"\n", begin)) >= 0:
        lines.append(content[begin:end])
    return lines
