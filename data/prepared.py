"""Every row of a source, checked and tokenised before the first step, and cached by content."""

import array
import json
from collections import Counter
from pathlib import Path
from typing import IO, Any

import numpy as np
import transformers
from filelock import FileLock

from forktune.data.answer import CHOSEN, REJECTED
from forktune.data.errors import BadRow, InputError, SkipRow
from forktune.data.example import Example
from forktune.data.formats.columns import normalise
from forktune.data.formats.notes import notes_on
from forktune.data.formats.reader import Reader, ReadOptions
from forktune.data.log import log
from forktune.data.rendering.renderer import Renderer
from forktune.data.report import Report
from forktune.data.row import Row
from forktune.data.rows import INDEX_DTYPE, IndexEntry, Rows
from forktune.data.sources.opening import Source
from forktune.data.storage import atomic, cache_folder, digest, file_digest, file_stamp

_SHOWN_ERRORS = 10
MALFORMED = "malformed"


def prepare(source: Source, options: ReadOptions, renderer: Renderer, reserve: int = 1, skip_bad: bool = False) -> Rows:
    """Return a source's rows, from the cache if its content, its media, the options and this package are unchanged."""
    code = [file_digest(path) for path in sorted(Path(__file__).parent.rglob("*.py"))]
    root = options.media_root and str(Path(options.media_root).resolve())
    key = digest(source.digest, vars(options), root, renderer.fingerprint, reserve, code, transformers.__version__)
    folder = cache_folder("rows") / key
    with FileLock(folder.with_suffix(".lock")):  # one process prepares; the others wait and read
        if not _is_current(folder):
            with atomic(folder) as draft:
                _write(draft, source, options, renderer, reserve)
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


def _write(folder: Path, source: Source, options: ReadOptions, renderer: Renderer, reserve: int) -> None:
    folder.mkdir()
    reader = Reader(options)
    report = Report(source.name)
    index = array.array("q")  # IndexEntry after IndexEntry; a list of tuples would take several times the memory
    row_count = 0
    notes: Counter[str] = Counter()
    renderer.notes.clear()
    with (
        (folder / "rows.jsonl").open("wb") as row_file,
        (folder / "skipped.jsonl").open("wb") as skip_file,
        (folder / "media.jsonl").open("wb") as stamp_file,
    ):
        for places, example in reader.read(source):
            if not isinstance(example, Example):
                _record_skip(report, skip_file, places, example)
                continue
            for files in (*example.media.values(), *example.corrupted.values()):
                for file in files:
                    _append(stamp_file, [file.path, file_stamp(Path(file.path))])
            try:
                row = renderer.row(places[0], example, reserve, index=row_count)
            except (BadRow, SkipRow) as problem:
                _record_skip(report, skip_file, places, problem)
                continue
            row_count += 1
            notes += notes_on(row.example, options.train_on, has_template=bool(renderer.template_source))
            report.rows_used += len(places)
            report.content = _extended_digest(report.content, row)
            index.extend(_index_entry(row, offset=row_file.tell()))
            _append(row_file, row.to_json())
    if row_count:
        _check_names_were_met(source.name, options, reader)

    report.notes = dict(renderer.notes + notes)
    report.formats = sorted(reader.formats)
    report.columns = reader.used
    report.unused_columns = sorted(reader.seen - set(reader.used))
    np.save(folder / "index.npy", np.frombuffer(index, INDEX_DTYPE))
    (folder / "report.json").write_text(json.dumps(vars(report)), encoding="utf-8")
    digests = {path.name: file_digest(path) for path in folder.iterdir()}
    (folder / "digests.json").write_text(json.dumps(digests), encoding="utf-8")


def _record_skip(report: Report, skip_file: IO[bytes], places: list[str], problem: BadRow | SkipRow) -> None:
    if isinstance(problem, SkipRow):
        reason = problem.reason
        report.needed_length = max(report.needed_length, problem.needed_length)
    else:
        reason = MALFORMED
        if len(report.errors) < _SHOWN_ERRORS:
            report.errors.append(f"{places[0]}: {problem}")
    report.skipped[reason] = report.skipped.get(reason, 0) + len(places)
    for place in places:
        _append(skip_file, {"place": place, "reason": reason, "detail": str(problem)})


def _prompt_digest(row: Row) -> str:
    return digest(row.prompt_ids, row.example.media_digests)


def _extended_digest(so_far: str, row: Row) -> str:
    """Stored runs hold this digest of their data, so what goes into it must not change for the rows that they had."""
    corruptions = [file.digest for files in row.example.corrupted.values() for file in files]
    return digest(so_far, _prompt_digest(row), row.answers_content(), corruptions, row.example.columns)


def _index_entry(row: Row, offset: int) -> IndexEntry:
    lengths = [len(fork.prompt) + len(answer) for fork in row.forks for answer in fork.answers]
    return IndexEntry(
        offset=offset,
        prompt_tokens=len(row.prompt_ids),
        chosen_tokens=row.scored_tokens(CHOSEN),
        rejected_tokens=row.scored_tokens(REJECTED),
        longest_tokens=max(lengths, default=len(row.prompt_ids)),
        fork_tokens=row.tokens,
        scored_turns=max((len(branch.scored) for branch in row.example.branches), default=0),
        has_media=bool(row.example.media),
        prompt_hash=int(_prompt_digest(row)[:15], 16),  # 60 bits, which fit an int64
    )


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
