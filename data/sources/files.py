"""Rows from JSON, JSON Lines and CSV files, each with its line number.

These use the standard library's readers. Arrow's infer column types, which turns "007" into 7 and "2024-01-01" into a
timestamp, and they cannot say which line is broken.
"""

import csv
import gzip
import itertools
import json
import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

from forktune.data import limits
from forktune.data.errors import BadRow, InputError
from forktune.data.formats.columns import normalise
from forktune.data.log import log

# A line number, and the row there or what is wrong with it.
Numbered = tuple[int, Any]

TEXT_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_TITLE_LINES = 20
_VALUE_START = re.compile(r"[^\s,]")


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_text_file(path: Path, known_columns: Collection[str]) -> Iterator[Numbered]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            if format_of(path) == ".json":
                yield from _json_values(file.read(), path)
            elif format_of(path) in (".csv", ".tsv"):
                yield from _csv_rows(_lines(file, path), path, known_columns)
            else:
                yield from _json_lines(_lines(file, path))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}). Save it with the UTF-8 encoding.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}. Check that the file is whole.") from None


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    bounded_lines = iter(lambda: file.readline(limits.LINE_CHARACTERS + 1), "")
    for number, line in enumerate(bounded_lines, 1):
        if len(line) > limits.LINE_CHARACTERS:
            raise InputError(
                f"{path}, line {number}: longer than the limit of {limits.LINE_CHARACTERS:,} characters. "
                "Put one row on each line, and large media in files of their own."
            )
        yield line


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f'the key "{max(fields, key=keys.count)}" appears twice')
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)


def _json_problem(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return f"nested more than {limits.NESTING} levels deep. Flatten it."
    cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    return f"not valid JSON ({cause})."


def _json_lines(lines: Iterator[str]) -> Iterator[Numbered]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield number, _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                yield number, BadRow(f"{_json_problem(error)} Each line must hold one whole JSON object.")


def _json_values(text: str, path: Path) -> Iterator[Numbered]:
    """Read an array of rows, or rows one after another, a value at a time so that each has a line number."""
    start = len(text) - len(text.lstrip())
    end = len(text.rstrip())
    if text.startswith("[", start):
        if not text.endswith("]", 0, end):
            raise InputError(f"{path}: the JSON array does not end with ]. Check that the file is whole.")
        start, end = start + 1, end - 1
    line = 1
    counted_to = 0  # the line breaks before this position are in `line`
    while first_character := _VALUE_START.search(text, start, end):
        start = first_character.start()
        line += text.count("\n", counted_to, start)
        counted_to = start
        try:
            value, start = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {getattr(error, 'lineno', line)}: {_json_problem(error)}") from None
        yield line, value


def _csv_rows(lines: Iterator[str], path: Path, known_columns: Collection[str]) -> Iterator[Numbered]:
    csv.field_size_limit(limits.LINE_CHARACTERS)
    head = list(itertools.islice(lines, _TITLE_LINES))
    if not "".join(head).strip():
        return
    above, separator = _find_header(head, known_columns)
    if "".join(head[:above]).strip():
        log.info(f"{path}: the header is on line {above + 1}; the lines above it are not data.")
    separators = head[above].count(separator)
    spaced = separators > 0 and head[above].count(f"{separator} ") == separators
    if spaced:
        log.info(f"{path}: the header has a space after each {separator!r}, so cells' leading spaces are not text.")
    reader = csv.reader(itertools.chain(head[above:], lines), delimiter=separator, strict=True, skipinitialspace=spaced)
    number = above + 1
    try:
        header = next(reader)
        names = [normalise(name) for name in header if name.strip()]
        if len(set(names)) < len(names):
            raise InputError(
                f'{path}, line {number}: two columns are named "{max(names, key=names.count)}". Rename one.'
            )
        number = above + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield number, _csv_row(header, cells, separator)
            number = above + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f'{path}, line {number}: broken quoting ({error}). Close the quote, and write a quote in a cell as "".'
        ) from None


def _find_header(head: list[str], known_columns: Collection[str]) -> tuple[int, str]:
    """Return the index and separator of the line that names the most columns we know; the first, if none does."""

    def evidence(candidate: tuple[int, str]) -> tuple[int, int, int]:
        index, separator = candidate
        cells = next(csv.reader([head[index]], delimiter=separator), [])
        known_cells = {normalise(cell) for cell in cells} & set(known_columns)
        return len(known_cells), -index, len(cells)  # ties go to the earlier line, then to the one with more cells

    filled_lines = [index for index, line in enumerate(head) if line.strip()]
    return max(itertools.product(filled_lines, ",;\t|"), key=evidence)


def _csv_row(header: list[str], cells: list[str], separator: str) -> dict[str, str] | BadRow:
    # Spreadsheets add empty columns on the right, so count only up to the last one that has a name.
    named = max(index for index, name in enumerate(header) if name.strip() or index == 0) + 1
    if len(cells) < named or any(cell.strip() for cell in cells[named:]):
        return BadRow(f"{len(cells)} cells under {named} column names. Quote each cell that contains {separator!r}.")
    if [normalise(cell) for cell in cells] == [normalise(name) for name in header]:
        return BadRow("the header is repeated here. Delete this line.")
    names = [name if name.strip() else f"column {position}" for position, name in enumerate(header[:named], 1)]
    return dict(zip(names, cells, strict=False))
