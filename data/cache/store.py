"""Results on disk, as `$FORKTUNE_CACHE/<kind>/<digest of what they depend on>/<digest of the result>`.

A file's name is the digest of its content, so damage always shows, and two jobs never write different things to one
name. The cache is only ever a speed-up: whatever cannot be read is a miss, and whatever cannot be written is not kept.
"""

import contextlib
import io
import os
import resource
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import platformdirs
from filelock import FileLock

from forktune.data import progress
from forktune.data.cache.dependencies import Dependencies
from forktune.data.cache.size_limit import KINDS, shared_limit_bytes, size_limit
from forktune.data.log import WarnOnce, log
from forktune.data.storage import atomic, digest, file_stamp, remove, stream_digest

_REMEMBER_DIGESTS_FROM_BYTES = 50_000_000
_CLOCK_SLACK_SECONDS = 0.05  # files are dated by a coarser clock than time.time()
_OPEN_FILES = 10_240  # the most that macOS grants

_warn_once = WarnOnce()


class Cache:
    """A key, which is any JSON-like value, may have several results. `dependencies` are part of every key."""

    def __init__(self, kind: str, dependencies: Dependencies | None = None) -> None:
        root = os.environ.get("FORKTUNE_CACHE") or platformdirs.user_cache_dir("forktune")
        self.kind = kind
        self._root = Path(root).expanduser().absolute()
        self._dependencies = dependencies and dependencies.cache_key
        self._opened = time.time() - _CLOCK_SLACK_SECONDS
        self._limits = {"$FORKTUNE_CACHE_GB": size_limit(self._root, KINDS, shared_limit_bytes())}
        self.is_full = False

    def limit(self, setting: str, limit_bytes: int) -> None:
        """Give this kind a limit of its own, within the shared one. `setting` is how the user raises it."""
        self._limits = {setting: size_limit(self._root, (self.kind,), limit_bytes)} | self._limits
        self.is_full = limit_bytes == 0

    def files(self, key: Any) -> Iterator[IO[bytes]]:
        """Yield the key's undamaged results, the oldest first. Once open, they outlast whatever removes them."""
        _allow_many_open_files()
        folder = self._folder(key)
        try:
            paths = sorted(folder.glob("[!.]*"), key=lambda path: path.stat().st_mtime_ns)
        except OSError:
            return
        for path in paths:
            try:
                file = path.open("rb")
                is_whole = file_digest(path) == path.name
            except OSError:
                continue
            if is_whole:
                with contextlib.suppress(OSError):
                    os.utime(folder)  # the size limit goes by this time
                yield file
            else:
                file.close()
                log.warning(f"The cache file {path} is damaged; computing it again.")
                with contextlib.suppress(OSError):
                    path.unlink()

    def values(self, key: Any) -> Iterator[bytes]:
        for file in self.files(key):
            with file, contextlib.suppress(OSError):
                yield file.read()

    def add(self, key: Any, result: bytes | IO[bytes]) -> Path | None:
        """Store a result, and return its file if it could be stored."""
        source = io.BytesIO(result) if isinstance(result, bytes) else result
        try:
            if not self._reserve(source.seek(0, os.SEEK_END)):
                return None
            source.seek(0)
            path = self._folder(key) / stream_digest(source)
            source.seek(0)
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic(path) as draft, draft.open("wb") as file:
                shutil.copyfileobj(source, file)
        except OSError as error:
            self._note_failed_write(error)
            return None
        return path

    def forget(self, key: Any) -> None:
        with contextlib.suppress(OSError):
            remove(self._folder(key))

    @contextlib.contextmanager
    def taking_turns(self, key: Any) -> Iterator[None]:
        """Wait while another process computes this key's result. That only saves work, so it may fail to."""
        with contextlib.ExitStack() as held:
            with contextlib.suppress(OSError, NotImplementedError), progress.task("Waiting for another process"):
                held.enter_context(FileLock(self._folder(key).with_suffix(".lock")))
            yield

    def scratch_file(self) -> IO[bytes]:
        """Return a file without a name, which is gone when it is closed or its process is killed."""
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            return tempfile.TemporaryFile(dir=self._root)  # a cluster's /tmp is often small
        except OSError:
            return tempfile.TemporaryFile()

    def _folder(self, key: Any) -> Path:
        return self._root / self.kind / digest(self._dependencies, key)

    def _note_failed_write(self, error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):  # the cache was deleted just now
            _warn_once(str(self._root), f"The cache in {self._root} cannot be written ({error.strerror}); going on.")

    def _reserve(self, size: int) -> bool:
        for setting, limit in self._limits.items():
            if not self.is_full and not limit.reserve(size, self._opened):
                self.is_full = True
                topic = f"{self._root} {setting}"
                _warn_once(topic, f"The cache is full, so some results will be computed again. Raise {setting}.")
        return not self.is_full


def _allow_many_open_files() -> None:
    """Each source keeps its prepared rows open, and the usual soft limit is only 256 or 1,024 files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:  # no limit is -1 on Linux
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 <= hard < _OPEN_FILES else _OPEN_FILES, hard))


def file_digest(path: Path) -> str:
    """Hash a file's content. A large file is read again only after it has been written to."""
    with path.open("rb") as file:
        if path.stat().st_size < _REMEMBER_DIGESTS_FROM_BYTES:
            return stream_digest(file)
        remembered = Cache("digests")
        key = (str(path.resolve()), file_stamp(path))
        found = next(remembered.values(key), None)
        with remembered.taking_turns(key) if found is None else contextlib.nullcontext():  # one rank reads it for all
            found = found or next(remembered.values(key), None)
            if found is None:
                with progress.task(f"Hashing {path}"):
                    found = stream_digest(file).encode()
                remembered.add(key, found)
        return found.decode()
