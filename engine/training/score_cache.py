"""Numbers that are kept on disk by content: reference log-probs and MODPO's margins.

Each process appends to a file of its own and reads everyone's when it starts, so no lock is needed, even on a shared
file system. A line holds one pass's results and is used whole or not at all, so a resumed run gets the same bits.
"""

import json
import uuid
from pathlib import Path

from forktune.data.log import log
from forktune.data.storage import bytes_digest, cache_folder


class ScoreCache:
    def __init__(self, fingerprint: str | None) -> None:
        """Without a fingerprint, values are kept only in memory."""
        self.values: dict[str, list[float]] = {}
        self._path = None
        if fingerprint is not None:
            folder = cache_folder("scores", fingerprint)
            self._path = folder / f"{uuid.uuid4().hex}.log"
            # The oldest file is read last, so that a key keeps the value that it was first given.
            for path in sorted(folder.glob("*.log"), key=lambda path: path.stat().st_mtime_ns, reverse=True):
                self._read(path)

    def _read(self, path: Path) -> None:
        is_damaged = False
        with path.open("rb") as file:
            for line in file:
                checksum, _, content = line.rstrip(b"\n").partition(b" ")
                if checksum == bytes_digest(content).encode():
                    self.values |= json.loads(content)
                else:
                    is_damaged = True
        if is_damaged:
            log.warning(f"Part of the cached scores in {path} is damaged; computing those again.")

    def add(self, entries: dict[str, list[float]]) -> None:
        """Store the entries whose keys are new. A stored value never changes."""
        new = {key: value for key, value in entries.items() if key not in self.values}
        self.values |= new
        if new and self._path is not None:
            content = json.dumps(new, separators=(",", ":")).encode()
            with self._path.open("ab") as file:
                file.write(bytes_digest(content).encode() + b" " + content + b"\n")
