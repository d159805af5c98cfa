"""Content digests, and writes that are whole or absent."""

import contextlib
import filecmp
import hashlib
import itertools
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import filelock

from forktune.data.errors import InputError

# `atomic_new` works in a folder that has this name, or ends in it, and that holds the next three.
_WORK = ".forktune.partial"
_DRAFT = "draft"
_MOVES = "moves.json"
_LOCK = "lock"
_LENGTH_BYTES = 8
_CANONICAL = json.JSONEncoder(sort_keys=True, default=str)


def digest(*values: Any) -> str:
    """Return a short hash of JSON-like values."""
    return hashlib.sha256(_CANONICAL.encode(values).encode()).hexdigest()[:32]


def bytes_digest(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def stream_digest(file: Any) -> str:
    """Return the `bytes_digest` of an open file, without holding all of it in memory."""
    return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        raise InputError(f"{path} is damaged or cut short. Copy it again.") from None


def file_stamp(path: Path) -> list[int]:
    """Return numbers that change whenever the file is written, even if its modification time is put back."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


@contextlib.contextmanager
def atomic(target: Path, durable: bool = False, keep_old: Callable[[Path], None] | None = None) -> Iterator[Path]:
    """Yield a path at which to write a file or folder, which takes `target`'s name only once it is complete.

    It replaces what is there, so it is for Forktune's own files. `durable` also waits for the disk, so that a power
    cut cannot leave the name without the content. `keep_old` moves a replaced folder to a place of its own.
    """
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    old = target.with_name(f".{target.name}.old")  # not "partial", which a run's next start removes

    def settle() -> None:
        """Put back a folder that was moved aside, unless its successor has arrived."""
        if not old.is_dir():
            return
        if not target.exists():
            old.rename(target)
        elif keep_old is not None:
            keep_old(old)
        else:
            remove(old.rename(draft))  # renamed first, so it is never put back half removed

    settle()  # after a kill between the two renames below
    try:
        yield draft
        if durable:
            _flush_to_disk(draft)
        if target.is_dir():  # a folder cannot be renamed over another
            target.rename(old)
        draft.replace(target)
    finally:
        remove(draft)
        settle()


@contextlib.contextmanager
def atomic_new(target: Path, last: str = "") -> Iterator[Path]:
    """As a durable `atomic`, for a place that the user names. It replaces nothing, and clears what a kill left.

    An empty folder may be a mount point, which cannot be replaced. It is filled instead, and with the file `last` at
    the end, so that nothing takes it for complete before.
    """
    beside = target.with_name(f".{target.name}{_WORK}")
    fills = target.is_dir()
    if fills and beside.exists():  # from before the folder was made
        with _working_in(beside, target):
            pass
    work = target / _WORK if fills else beside
    with _working_in(work, target):
        draft = work / _DRAFT
        yield draft
        _flush_to_disk(draft)
        if draft.is_file() and target.is_file() and filecmp.cmp(draft, target, shallow=False):
            return  # an earlier try got this far
        if not is_absent_or_empty(target) or (target.exists() and draft.is_file()):
            raise InputError(f"Something else has been written to {target}. Move it away, and run this again.")
        if not fills:
            draft.rename(target)
            return
        paths = sorted(draft.iterdir(), key=lambda path: path.name == last)
        with atomic(work / _MOVES, durable=True) as moves:
            moves.write_text(json.dumps({path.name: _identity(path) for path in paths}), encoding="utf-8")
        for path in paths:
            path.rename(target / path.name)


def is_absent_or_empty(folder: Path) -> bool:
    """A fresh disk's lost+found does not count, nor what a killed `atomic_new` left."""
    if not folder.is_dir():
        return not os.path.lexists(folder)
    return set(folder.iterdir()) <= {folder / "lost+found", folder / _WORK, *_half_moved(folder / _WORK)}


@contextlib.contextmanager
def _working_in(work: Path, target: Path) -> Iterator[None]:
    """Hold the folder against other processes, empty. The system lets go of the lock if this one is killed."""

    def clear() -> None:
        for path in [*_half_moved(work), *work.iterdir()]:
            if path != work / _LOCK:
                remove(path)

    work.mkdir(exist_ok=True)
    lock = filelock.FileLock(work / _LOCK, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"Another command is writing {target}. Wait for it, or name another place.") from None
    try:
        clear()
        yield
    finally:
        clear()
        lock.release()
        shutil.rmtree(work, ignore_errors=True)


def _half_moved(work: Path) -> list[Path]:
    """Return the files that have left the draft, if others have not. One that has changed since is the user's."""
    if not (work / _MOVES).exists() or not any((work / _DRAFT).glob("*")):
        return []
    moves = {work.parent / name: identity for name, identity in read_json(work / _MOVES).items()}
    return [path for path in work.parent.iterdir() if path in moves and _identity(path) == moves[path]]


def _identity(path: Path) -> list[int]:
    """Unlike the whole `file_stamp`, this stays the same when the file is renamed."""
    return file_stamp(path)[:2]


def _flush_to_disk(file_or_folder: Path) -> None:
    for path in (file_or_folder, *file_or_folder.rglob("*")):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def append_record(file: IO[bytes], record: bytes) -> int:
    """Write a record after its length, and return where `read_record` finds it."""
    offset = file.tell()
    file.write(len(record).to_bytes(_LENGTH_BYTES) + record)
    return offset


def read_record(file: IO[bytes], offset: int) -> bytes:
    # `pread` leaves the file's position alone, which threads and forked workers share.
    length = int.from_bytes(os.pread(file.fileno(), _LENGTH_BYTES, offset))
    return os.pread(file.fileno(), length, offset + _LENGTH_BYTES)


def numbered(path: Path) -> Iterator[Path]:
    """Yield a file's path, and then those with -2, -3 and so on after its stem."""
    return itertools.chain([path], (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2)))
