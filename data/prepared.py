"""Every row of a source, checked and tokenised before the first step, and cached by content."""

import array
import dataclasses
import errno
import functools
import itertools
import tempfile
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from forktune.data import column_values, progress, split_groups
from forktune.data.cache import Cache, Dependencies
from forktune.data.column_names import normalise
from forktune.data.errors import BadRow, InputError, NoUsableRow, SkipRow
from forktune.data.example import Example, FrameSampling
from forktune.data.fork import CHOSEN, REJECTED
from forktune.data.formats.notes import notes_on
from forktune.data.formats.options import ReadOptions
from forktune.data.formats.reader import Outcome, Reader
from forktune.data.log import log
from forktune.data.rendering.renderer import Renderer
from forktune.data.report import Report
from forktune.data.row import Row
from forktune.data.row_file import IndexEntry, RowFile, RowFileWriter, with_inline_media
from forktune.data.rows import Rows
from forktune.data.sources.opening import Source
from forktune.data.storage import bytes_digest, digest
from forktune.data.workers import in_timed_batches, map_on_all_cores, tokenizing_in_this_thread

_SHOWN_ERRORS = 10
_SHOWN_REPEATS = 3  # of one and the same problem
_SECONDS_BEFORE_COUNTING = 1.0  # counting the rows takes a pass over a text file, and only a long wait needs the total
MALFORMED = "malformed"


def prepare(
    source: Source, options: ReadOptions, renderer: Renderer, skip_bad: bool = False, may_be_unmet: Collection[str] = ()
) -> Rows:
    """Return a source's rows, from the cache if its content, its media and the options are unchanged.

    `may_be_unmet` names the settings that need not match any row here, as they may be meant for another source.
    """
    file = _Preparation(source, options, renderer).cached_or_new(skip_bad)
    rows = Rows.of(file)
    report = file.report
    for setting, message in report.unmet.items():
        if setting not in may_be_unmet:
            raise InputError(message)
    if report.errors and not (skip_bad and len(rows)):
        count = report.skipped[MALFORMED]
        more = [f"... and {count - len(report.errors)} more."] if count > len(report.errors) else []
        way_on = f"Fix them, or set data.on_bad_row=skip to train without the {count} malformed row(s)."
        if not len(rows):
            raise NoUsableRow("\n".join([*report.errors, *more, "No usable row is left."]))
        raise InputError("\n".join([*report.errors, *more, way_on]))
    if not len(rows):
        raise NoUsableRow("\n".join([*report.lines(), "No usable row is left."]))
    return rows


class _Checked(NamedTuple):
    rows: list[tuple[Row, IndexEntry, str]]  # each with its digest. Only a document gives several.
    notes: Counter[str]


@dataclass(frozen=True)
class _Preparation:
    source: Source
    options: ReadOptions
    renderer: Renderer

    def cached_or_new(self, skip_bad: bool) -> RowFile:
        media_root = self.options.media_root and str(Path(self.options.media_root).expanduser().resolve())
        dependencies = Dependencies({"data": self.source.digest}) | self.renderer.dependencies
        dependencies = dependencies.computed_with(reading=vars(self.options), root=media_root)
        cache = Cache("rows", dependencies)
        key = None  # the dependencies say it all

        def cached() -> RowFile | None:
            with progress.task(f"Checking the cached rows of {self.source.name}"):
                for stored in cache.files(key):
                    file = RowFile(stored)
                    # A run is not refused on old evidence, since a file may have been unreadable only for a moment.
                    if file.media_are_unchanged and (skip_bad or not file.report.errors):
                        return file
            return None

        found = cached()
        if found is not None:
            return found
        with cache.taking_turns(key):  # one process prepares; the others wait and read
            found = cached()
            if found is not None:
                return found
            cache.forget(key)
            try:
                written = self._write(cache.scratch_file())
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                log.warning(f"The cache's disk is full, so the rows are prepared in {tempfile.gettempdir()}.")
                written = self._write(tempfile.TemporaryFile())  # noqa: SIM115 (the rows keep it open)
            with progress.task(f"Caching the rows of {self.source.name}"):
                path = cache.add(key, written)
                # Go on from the cache's copy where there is one, so that the rows are on disk only once.
                stored = next((file for file in cache.files(key) if file.name == str(path)), written)
            return RowFile(stored)

    def _write(self, file: IO[bytes]) -> IO[bytes]:
        writer = RowFileWriter(file)
        reader = Reader(self.options, writer)
        report = Report(self.source.name)
        notes: Counter[str] = Counter()
        outcomes, to_check = itertools.tee(in_timed_batches(reader.read(self.source)))
        results = in_timed_batches(
            map_on_all_cores(functools.partial(self._check, file), map(_without_columns, to_check))
        )
        with progress.task(f"Preparing {self.source.name}") as task, tokenizing_in_this_thread():
            for result, (places, example, keys) in zip(results, outcomes, strict=True):
                if isinstance(result, _Checked):
                    assert isinstance(example, Example)
                    window_keys = split_groups.window_keys([content for _, _, content in result.rows])
                    for (row, entry, content), own_keys in zip(result.rows, window_keys, strict=True):
                        row = row.with_example(columns=example.columns) if example.columns else row
                        writer.add_row(row, entry, [*keys, *own_keys])
                        report.content = digest(report.content, content, column_values.to_json(example.columns))
                    notes += result.notes
                    report.rows_used += len(places)
                else:
                    _record_skip(report, writer, places, result)
                task.done += len(places)
                if task.total is None and task.seconds > _SECONDS_BEFORE_COUNTING:
                    task.total = self.source.count(self.options.known_columns)
        if writer.row_count:
            report.unmet = _unmet_settings(self.source.name, self.options, reader)

        report.notes = dict(notes + reader.notes)
        report.formats = sorted(reader.formats)
        report.columns = reader.used
        report.unused_columns = sorted(reader.seen - set(reader.used))
        writer.finish(report)
        self.source.check_unchanged()  # or the new rows would be cached under the old content
        return file

    def _check(self, file: IO[bytes], outcome: Outcome) -> _Checked | BadRow | SkipRow:
        """Decode, render and tokenise one row. This is the part that runs on all cores."""
        places, example, _ = outcome
        if not isinstance(example, Example):
            return example
        renderer = self.renderer
        renderer.notes.clear()
        try:
            if example.is_document:
                windows = renderer.windows(places[0], example, self.options.document_tokens or 0)
                return _Checked([*map(_indexed, windows)], renderer.notes.copy())
            row = renderer.row(places[0], with_inline_media(example, file))
        except (BadRow, SkipRow) as problem:
            return problem
        if example.media or example.teacher_media:  # without the bytes again
            row = row.with_example(
                media=example.media, corrupted=example.corrupted, teacher_media=example.teacher_media
            )
        notes = notes_on(row.example, self.options.train_on)
        return _Checked([_indexed(row)], renderer.notes + notes)


def _indexed(row: Row) -> tuple[Row, IndexEntry, str]:
    return row, _index_entry(row), _content_digest(row)


def _without_columns(outcome: Outcome) -> Outcome:
    """The columns that rewards read may hold any Python object, which need not survive the way to a worker."""
    places, example, _ = outcome
    if isinstance(example, Example) and example.columns:
        return Outcome(places, dataclasses.replace(example, columns={}))
    return outcome


def _record_skip(report: Report, writer: RowFileWriter, places: list[str], problem: BadRow | SkipRow) -> None:
    if isinstance(problem, SkipRow):
        reason = problem.reason
        report.needed_length = max(report.needed_length, problem.needed_length)
    else:
        reason = MALFORMED
        repeats = sum(error.endswith(f": {problem}") for error in report.errors)
        if len(report.errors) < _SHOWN_ERRORS and repeats < _SHOWN_REPEATS:
            report.errors.append(f"{places[0]}: {problem}")
    report.skipped[reason] = report.skipped.get(reason, 0) + len(places)
    for place in places:
        writer.add_skip(place, reason, str(problem))


def _prompt_digest(row: Row) -> str:
    if row.example.is_document:  # they all begin alike
        return digest(row.answers[0].ids)
    return digest(row.prompt_ids, row.example.media_digests)


def _content_digest(row: Row) -> str:
    """Hash all of a row that decides what is learned, but for its columns."""
    example = row.example
    other_media = [
        file.digest for files in (*example.corrupted.values(), *example.teacher_media.values()) for file in files
    ]
    ids = array.array("i")  # as JSON, they would take longer than all the rest
    layout = []
    for fork in row.forks:
        ids.extend(fork.prompt)
        for answer in fork.answers:
            ids.extend(answer.ids)
        layout.append(
            [len(fork.prompt), *((len(one), one.loss_mask, one.candidate, one.weights) for one in fork.answers)]
        )
    feedback = example.ranked_pairs, example.labels
    return digest(bytes_digest(memoryview(ids)), layout, example.media_digests, other_media, feedback)


def _index_entry(row: Row) -> IndexEntry:
    lengths = [len(fork.prompt) + len(answer) for fork in row.forks for answer in fork.answers]
    labels = row.example.labels or []
    return IndexEntry(
        number=0,  # the writer knows it
        prompt_tokens=len(row.prompt_ids),
        chosen_tokens=row.scored_tokens(CHOSEN),
        rejected_tokens=row.scored_tokens(max(REJECTED, len(row.example.candidates) - 1)),
        longest_tokens=max(lengths, default=len(row.prompt_ids)),
        fork_tokens=row.tokens,
        scored_turns=max((len(candidate.scored) for candidate in row.example.candidates), default=0),
        has_media=bool(row.example.media),
        prompt_hash=int(_prompt_digest(row)[:15], 16),  # 60 bits, which fit an int64
        good_answers=labels.count(True),
        bad_answers=labels.count(False),
        is_document=row.example.is_document,
    )


def _unmet_settings(name: str, options: ReadOptions, reader: Reader) -> dict[str, str]:
    """A setting that matched no row would otherwise do nothing, silently."""
    unmet = {}
    for role, column in options.columns.items():
        optional = options.need == "prompt" and role in ("chosen", "rejected", "completion", "label")
        if column and normalise(column) not in reader.seen and not optional:
            unmet[f"columns.{role}"] = (
                f'data.columns.{role} is "{column}", but {name} has: {", ".join(sorted(reader.seen))}.'
            )
    if options.prefer_by and "score" not in reader.used.values():
        unmet["prefer_by"] = f"data.prefer_by has no effect on {name}, which has no choice of ranking. Remove it."
    if options.group_by and not reader.has_groups:
        unmet["group_by"] = f'data.group_by is "{options.group_by}", but {name} has: {", ".join(sorted(reader.seen))}.'
    if options.media_root and not reader.media_kinds:
        unmet["media_root"] = f"data.media_root has no effect on {name}, which has no media. Remove it."
    if options.max_pixels and not reader.media_kinds & {"image", "video"}:
        unmet["max_pixels"] = f"data.max_pixels has no effect on {name}, which has no images or video. Remove it."
    if options.video != FrameSampling() and "video" not in reader.media_kinds:
        unmet["video"] = f"data.video has no effect on {name}, which has no video. Remove it."
    return unmet
