"""Every row of a source, checked and tokenised before the first step, in a cache file that is read a row at a time."""

import array
import dataclasses
import json
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import transformers
from filelock import FileLock

from forktune.data.encoding import Encoder
from forktune.data.errors import BadRow, InputError, SkipRow
from forktune.data.example import Example, Row
from forktune.data.formats.columns import normalise
from forktune.data.formats.reader import Reader, ReadOptions
from forktune.data.sources.opening import Source
from forktune.data.storage import atomic, bytes_digest, cache_folder, digest, file_digest, file_stamp

log = logging.getLogger("forktune")

_SHOWN_ERRORS = 10
MALFORMED = "malformed"
# What stays in memory for each row: where it is in the file, and what batching and splitting need to know.
_INDEX = np.dtype([(name, np.int64) for name in ("offset", "prompt", "first", "second", "has_media", "prompt_hash")])


@dataclass
class Report:
    """What happened to a source's rows. rows_read = rows_used + rows_skipped."""

    source: str
    rows_used: int = 0
    skipped: dict[str, int] = field(default_factory=dict)  # by reason
    notes: dict[str, int] = field(default_factory=dict)
    needed_length: int = 0  # the max_length at which no row would be skipped for its length
    layouts: list[str] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)  # theirs: its role
    unused_columns: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # the first few malformed rows
    content: str = ""  # a hash of the usable rows, wherever they are stored

    @property
    def rows_skipped(self) -> int:
        return sum(self.skipped.values())

    @property
    def rows_read(self) -> int:
        return self.rows_used + self.rows_skipped

    def counts(self) -> dict[str, Any]:
        totals = {"rows_read": self.rows_read, "rows_used": self.rows_used, "rows_skipped": self.rows_skipped}
        return totals | {"skipped_by_reason": self.skipped, "row_notes": self.notes}

    def lines(self) -> list[str]:
        lines = [f"{self.source}: {self.rows_read} rows read, {self.rows_used} used, {self.rows_skipped} skipped"]
        lines += [f"  {count} skipped: {reason}" for reason, count in self.skipped.items()]
        if self.needed_length:
            lines.append(f"  data.max_length={self.needed_length} would keep every row that was too long")
        lines += [f"  {count} {note}" for note, count in self.notes.items()]
        if self.unused_columns:
            lines.append(f"  unused columns: {', '.join(self.unused_columns)}")
        if self.rows_skipped > self.rows_used:
            lines.append(f"  WARNING: most of the rows ({self.rows_skipped / self.rows_read:.0%}) are left out")
        return lines


@dataclass(frozen=True)
class Rows:
    """The usable rows of a source, or a part of them."""

    folder: Path
    report: Report
    index: np.ndarray  # of _INDEX

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, position: int) -> Row:
        with (self.folder / "rows.jsonl").open("rb") as file:
            file.seek(self.index["offset"][position])
            return Row.from_json(json.loads(file.readline()))

    def __iter__(self) -> Iterator[Row]:
        return (self[position] for position in range(len(self)))

    def batches(self, size: int) -> Iterator[list[Row]]:
        for start in range(0, len(self), size):
            yield [self[position] for position in range(start, min(start + size, len(self)))]

    @property
    def content(self) -> str:
        """A hash of these rows, wherever they are stored."""
        return digest(self.report.content, bytes_digest(self.index["prompt_hash"].astype("<i8").tobytes()))

    def representative(self) -> Row:
        """Return the first row that has media, or else the first row."""
        return self[int(self.index["has_media"].argmax())]

    def skipped(self) -> Iterator[dict[str, str]]:
        """Yield the place, reason and detail of each row that was left out."""
        with (self.folder / "skipped.jsonl").open(encoding="utf-8") as file:
            yield from map(json.loads, file)

    def split(self, fraction: float, seed: int) -> tuple[Self, Self]:
        """Hold out a fraction of the prompts, so that none is on both sides."""
        prompts = np.unique(self.index["prompt_hash"])
        if len(prompts) < 2:
            raise InputError(f"{self.report.source} has a single prompt, so none can be held out. Set data.eval=null.")
        count = min(max(1, round(fraction * len(prompts))), len(prompts) - 1)
        held = np.isin(self.index["prompt_hash"], np.random.default_rng(seed).permutation(prompts)[:count])
        return dataclasses.replace(self, index=self.index[~held]), dataclasses.replace(self, index=self.index[held])


def prepare(source: Source, options: ReadOptions, encoder: Encoder, reserve: int = 1, skip_bad: bool = False) -> Rows:
    """Return a source's rows, from the cache if its content, its media, the options and this package are unchanged."""
    code = [file_digest(path) for path in sorted(Path(__file__).parent.rglob("*.py"))]
    root = options.media_root and str(Path(options.media_root).resolve())
    key = digest(source.digest, vars(options), root, encoder.fingerprint, reserve, code, transformers.__version__)
    folder = cache_folder("rows") / key
    with FileLock(folder.with_suffix(".lock")):  # one process prepares; the others wait and read
        if not _is_current(folder):
            with atomic(folder) as draft:
                _write(draft, source, options, encoder, reserve)
        report = Report(**json.loads((folder / "report.json").read_text(encoding="utf-8")))
        rows = Rows(folder, report, np.load(folder / "index.npy"))
    if report.errors and not (skip_bad and len(rows)):
        count = report.skipped[MALFORMED]
        more = [f"... and {count - _SHOWN_ERRORS} more."] if count > _SHOWN_ERRORS else []
        way_on = f"Fix them, or set data.on_bad_row=skip to train without the {count} malformed row(s)."
        raise InputError("\n".join([*report.errors, *more, way_on if len(rows) else "No usable row is left."]))
    if not len(rows):
        raise InputError("\n".join([*report.lines(), "No usable row is left."]))
    return rows


def _is_current(folder: Path) -> bool:
    if not folder.exists():
        return False
    try:
        digests = json.loads((folder / "digests.json").read_text(encoding="utf-8"))
        if any(file_digest(folder / name) != expected for name, expected in digests.items()):
            raise ValueError
    except (OSError, ValueError):
        log.warning(f"The cached rows in {folder} are damaged; preparing them again.")
        return False
    # A malformed row may have been mended from outside the data file, by putting a missing picture in place.
    if json.loads((folder / "report.json").read_text(encoding="utf-8"))["errors"]:
        return False
    with (folder / "media.jsonl").open(encoding="utf-8") as stamps:
        return all(Path(path).exists() and file_stamp(Path(path)) == stamp for path, stamp in map(json.loads, stamps))


def _write(folder: Path, source: Source, options: ReadOptions, encoder: Encoder, reserve: int) -> None:
    folder.mkdir()
    reader, report, index, skipped = Reader(options), Report(source.name), array.array("q"), Counter[str]()
    encoder.notes.clear()
    with (
        (folder / "rows.jsonl").open("wb") as row_file,
        (folder / "skipped.jsonl").open("wb") as skip_file,
        (folder / "media.jsonl").open("wb") as stamp_file,
    ):
        for places, example in reader.read(source):
            try:
                if not isinstance(example, Example):
                    raise example
                for files in (*example.media.values(), *example.corrupted.values()):
                    for file in files:
                        _append(stamp_file, [file.path, file_stamp(Path(file.path))])
                row = encoder.row(places[0], example, reserve, index=len(index) * index.itemsize // _INDEX.itemsize)
            except (BadRow, SkipRow) as problem:
                reason = problem.reason if isinstance(problem, SkipRow) else MALFORMED
                skipped[reason] += len(places)
                for place in places:
                    _append(skip_file, {"place": place, "reason": reason, "detail": str(problem)})
                if isinstance(problem, SkipRow):
                    report.needed_length = max(report.needed_length, problem.needed_length)
                elif len(report.errors) < _SHOWN_ERRORS:
                    report.errors.append(f"{places[0]}: {problem}")
                continue
            prompt = digest(row.prompt_ids, example.media_digests)
            own_corruptions = [file.digest for files in example.corrupted.values() for file in files]
            report.content = digest(report.content, prompt, row.answer_ids, own_corruptions, example.columns)
            report.rows_used += len(places)
            lengths = [*map(len, row.answer_ids), 0, 0][:2]
            index.extend([row_file.tell(), len(row.prompt_ids), *lengths, bool(example.media), int(prompt[:15], 16)])
            _append(row_file, row.to_json())
    if len(index):
        _check_names_were_met(source.name, options, reader)
    report.skipped, report.notes = dict(skipped), dict(+encoder.notes)
    report.layouts, report.columns = sorted(reader.layouts), reader.used
    report.unused_columns = sorted(reader.seen - set(reader.used))
    np.save(folder / "index.npy", np.frombuffer(index, _INDEX))
    (folder / "report.json").write_text(json.dumps(vars(report)), encoding="utf-8")
    digests = {path.name: file_digest(path) for path in folder.iterdir()}
    (folder / "digests.json").write_text(json.dumps(digests), encoding="utf-8")


def _check_names_were_met(name: str, options: ReadOptions, reader: Reader) -> None:
    """A setting that matched no row would otherwise do nothing, silently."""
    for role, column in options.columns.items():
        optional = options.need == "prompt" and role in ("chosen", "rejected", "completion")
        if column and normalise(column) not in reader.seen and not optional:
            raise InputError(f'data.columns.{role} is "{column}", but {name} has: {", ".join(sorted(reader.seen))}.')
    if options.prefer_by and not {"label", "score"} & set(reader.used.values()):
        raise InputError(f"data.prefer_by has no effect on {name}, which has no responses to rank. Remove it.")


def _append(file: IO[bytes], value: Any) -> None:
    file.write(json.dumps(value, separators=(",", ":"), default=str).encode() + b"\n")
