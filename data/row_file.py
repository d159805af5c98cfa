"""The one file that holds a source's prepared rows, with their inline media and what became of the other rows.

It is a series of records, each after its length. The last is the table of contents, and after it comes its own offset.
"""

import array
import contextlib
import io
import json
import os
import struct
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from forktune.data.errors import InputError
from forktune.data.example import Example, MediaFile
from forktune.data.media.locating import MediaStore
from forktune.data.report import Report
from forktune.data.row import Row
from forktune.data.split_groups import Key, Keys
from forktune.data.storage import append_record, bytes_digest, file_stamp, read_record

_NUMBER = struct.Struct("<q")
_REMEMBERED_MEDIA = 10_000  # rows with the same inline image share one copy, unless this many others lie between


class IndexEntry(NamedTuple):
    """What stays in memory for each row: what batching and splitting need to know."""

    number: int  # among the usable rows of its source
    prompt_tokens: int
    chosen_tokens: int  # the scored ones; an SFT row's answer counts as chosen
    rejected_tokens: int  # of ranked answers, these two are the best one's and the worst one's
    longest_tokens: int  # in a prompt and one answer, which is what max_length bounds
    fork_tokens: int
    scored_turns: int  # of the candidate that has the most
    has_media: bool
    prompt_hash: int
    good_answers: int  # by their labels
    bad_answers: int
    is_document: bool
    # These two are given when sources are joined.
    source: int = 0
    identity: int = 0  # its `Row.index`


INDEX_DTYPE = np.dtype([(name, np.int64) for name in IndexEntry._fields])


class RowFileWriter(MediaStore):
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.row_count = 0
        # Arrays, since lists would take several times the memory.
        self._index = array.array("q")  # IndexEntry after IndexEntry
        self._keys = array.array("q")  # a row's number, a kind and a hash, for each key
        self._offsets = {kind: array.array("q") for kind in ("rows", "skips", "stamps")}
        self._held: dict[str, MediaFile] = {}

    def hold(self, content: bytes) -> MediaFile:
        digest = bytes_digest(content)
        if digest not in self._held:
            if len(self._held) == _REMEMBERED_MEDIA:
                self._held.clear()
            self._held[digest] = MediaFile("", digest, append_record(self._file, content))
            self._file.flush()  # the worker that checks the row reads it from there
        return self._held[digest]

    def depends_on(self, path: Path) -> None:
        self._add("stamps", [str(path.absolute()), _stamp_if_present(path)])

    def add_row(self, row: Row, entry: IndexEntry, keys: Sequence[Key]) -> None:
        for key in keys:
            self._keys.extend((self.row_count, *key))
        self._add("rows", row.to_json())
        self._index.extend(entry._replace(number=self.row_count))
        self.row_count += 1

    def add_skip(self, place: str, reason: str, detail: str) -> None:
        self._add("skips", {"place": place, "reason": reason, "detail": detail})

    def finish(self, report: Report) -> None:
        tables: dict[str, Any] = {"index": np.frombuffer(self._index, INDEX_DTYPE), **self._offsets}
        tables["keys"] = np.frombuffer(self._keys, np.int64).reshape(-1, 3)
        contents = io.BytesIO()
        np.savez(contents, report=json.dumps(vars(report)), **tables)
        self._file.write(_NUMBER.pack(append_record(self._file, contents.getvalue())))
        self._file.flush()

    def _add(self, kind: str, value: Any) -> None:
        self._offsets[kind].append(
            append_record(self._file, json.dumps(value, separators=(",", ":"), default=str).encode())
        )


class RowFile:
    """It stays open, so it outlasts the cache."""

    def __init__(self, file: IO[bytes]) -> None:
        weakref.finalize(self, file.close)
        self._file = file
        self._size_and_date = _size_and_date(file)
        (start,) = _NUMBER.unpack(os.pread(file.fileno(), _NUMBER.size, self._size_and_date[0] - _NUMBER.size))
        self._tables = dict(np.load(io.BytesIO(read_record(file, start))))
        self.index: np.ndarray = self._tables["index"]
        self.row_count = len(self.index)
        self.keys = Keys(*self._tables["keys"].T)
        self.report = Report(**json.loads(self._tables["report"].item()))

    def row(self, number: int) -> Row:
        row = Row.from_json(self._value(self._tables["rows"][number]))
        return Row(row.place, with_inline_media(row.example, self._file), row.forks)

    def skipped(self) -> Iterator[dict[str, str]]:
        return map(self._value, self._tables["skips"])

    @property
    def media_are_unchanged(self) -> bool:
        """Say whether each file that the rows named is as it was. One that was missing must still be."""
        stamps = map(self._value, self._tables["stamps"])
        return all(_stamp_if_present(Path(path)) == stamp for path, stamp in stamps)

    def _value(self, offset: int) -> Any:
        with contextlib.suppress(OSError):  # on a network's file system, another machine may have removed it
            if _size_and_date(self._file) == self._size_and_date:
                return json.loads(read_record(self._file, offset))
        raise InputError(f"The cached rows of {self.report.source} were damaged while in use. Run the command again.")


def with_inline_media(example: Example, file: IO[bytes]) -> Example:
    """Fetch the bytes of the example's inline media from the file of prepared rows."""

    def fetched(media: MediaFile) -> MediaFile:
        return media if media.offset is None else media._replace(content=read_record(file, media.offset))

    return example.with_each_file(fetched) if example.media or example.teacher_media else example


def _size_and_date(file: IO[bytes]) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def _stamp_if_present(path: Path) -> list[int] | None:
    try:
        return file_stamp(path)
    except (OSError, ValueError):
        return None
