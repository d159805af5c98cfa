"""Numbers that are kept on disk by content: reference log-probs and MODPO's margins.

Each process appends to a file of its own and reads everyone's when it starts, so no lock is needed, even on a shared
file system. A line holds one pass's results and is used whole or not at all, so a resumed run gets the same bits.
"""

import json
import uuid

from forktune.data.storage import bytes_digest, cache_folder
from forktune.engine.console import log


class ScoreCache:
    def __init__(self, fingerprint: str | None) -> None:
        """Without a fingerprint, values are kept only in memory."""
        self.values: dict[str, list[float]] = {}
        self._path = None
        if fingerprint is not None:
            folder = cache_folder("scores", fingerprint)
            self._path = folder / f"{uuid.uuid4().hex}.log"
            for path in sorted(folder.glob("*.log"), key=lambda path: path.stat().st_mtime_ns, reverse=True):
                with path.open("rb") as file:
                    if not all([self._read(line) for line in file]):  # noqa: C419 (every line must be read)
                        log.warning(f"Part of the cached scores in {path} is damaged; computing those again.")

    def _read(self, line: bytes) -> bool:
        checksum, _, content = line.rstrip(b"\n").partition(b" ")
        if intact := checksum == bytes_digest(content).encode():
            self.values |= json.loads(content)
        return intact

    def add(self, entries: dict[str, list[float]]) -> None:
        """Store the entries whose keys are new. A stored value never changes."""
        new = {key: value for key, value in entries.items() if key not in self.values}
        self.values |= new
        if new and self._path is not None:
            content = json.dumps(new, separators=(",", ":")).encode()
            with self._path.open("ab") as file:
                file.write(bytes_digest(content).encode() + b" " + content + b"\n")
