"""Rows from JSON, JSON Lines, CSV and text files, each with its line number.

These use the standard library's readers. Arrow's infer column types, which turns "007" into 7 and "2024-01-01" into a
timestamp, and they cannot say which line is broken.
"""

import gzip
import itertools
import re
import sys
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

from forktune.data import limits
from forktune.data.errors import BadRow, InputError
from forktune.data.sources import json_text
from forktune.data.sources.spreadsheets import Numbered, csv_rows, reading_advice

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

WORKBOOK_FORMATS = (".xlsx", ".xlsm", ".xls", ".ods")
DOCUMENT_FORMATS = (".txt", ".md")
_TEXT_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", *DOCUMENT_FORMATS)
_DOCUMENT_CHARACTERS = 1_000_000  # a tokenizer needs a hundred times its text's memory
FORMATS = (*_TEXT_FORMATS, ".parquet", *WORKBOOK_FORMATS)
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".zst": zstd.open, ".zstd": zstd.open}
_JSON_ROW = re.compile(r'\s*+\[?\s*+\{\s*+"\w+"\s*:')
_ARRAY_START = re.compile(r"\s*\[\s*(\{|$)")


def format_of(path: Path) -> str:
    """Return the file's ending. That of compressed text is the one before the last."""
    inner = Path(path.stem).suffix.lower()
    return inner if path.suffix.lower() in _OPENERS and inner in _TEXT_FORMATS else path.suffix.lower()


def read_text_file(path: Path, known_columns: Collection[str]) -> Iterator[Numbered]:
    opener = _OPENERS.get(path.suffix.lower(), open)
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            if format_of(path) == ".json":
                yield from json_text.values(file, path)
            elif format_of(path) in (".csv", ".tsv"):
                yield from csv_rows(_lines(file, path), path, known_columns)
            elif format_of(path) in DOCUMENT_FORMATS:
                yield from _documents(file, path)
            else:
                yield from _json_lines(_lines(file, path), path)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}). Save it with the UTF-8 encoding.") from None
    except (OSError, EOFError, zlib.error, zstd.ZstdError) as error:
        raise InputError(f"{path} cannot be read: {error}. {reading_advice(error)}") from None


def _documents(file: IO[str], path: Path) -> Iterator[Numbered]:
    """A very long file is several, each of which ends with a line."""
    number = 1
    while text := file.read(_DOCUMENT_CHARACTERS) + file.readline(_DOCUMENT_CHARACTERS):
        if number == 1 and _JSON_ROW.match(text):
            raise InputError(f"{path} holds JSON, and a text file is learned as it is. Rename it to .jsonl or .json.")
        if "\0" in text:  # as UTF-16 has, which may pass for UTF-8
            raise InputError(f"{path} is not UTF-8 text (it has zero bytes). Save it with the UTF-8 encoding.")
        yield number, {"text": text}
        number += text.count("\n")


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    bounded_lines = iter(lambda: file.readline(limits.LINE_CHARACTERS + 1), "")
    for number, line in enumerate(bounded_lines, 1):
        if len(line) > limits.LINE_CHARACTERS:
            raise InputError(
                f"{path}, line {number}: longer than the limit of {limits.LINE_CHARACTERS:,} characters. "
                "Put one row on each line, and large media in files of their own."
            )
        yield line


def _json_lines(lines: Iterator[str], path: Path) -> Iterator[Numbered]:
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    start = list(itertools.islice(filled, 2))
    if start and _ARRAY_START.match(start[0][1]) and (len(start) == 1 or not start[0][1].rstrip().endswith("]")):
        raise InputError(f"{path} holds one JSON array, and not an object on each line. Rename it to end in .json.")
    for number, line in itertools.chain(start, filled):
        try:
            yield number, json_text.DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            yield number, BadRow(f"{json_text.problem(error)} Each line must hold one whole JSON object.")
