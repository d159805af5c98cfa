"""Decoding JSON strictly, and streaming the rows of a .json file."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from forktune.data import limits
from forktune.data.errors import InputError
from forktune.data.sources.spreadsheets import Numbered

_CHUNK_CHARACTERS = 2**20
_LONGEST_TOKEN = 16  # a cut within a number, an escape or a word such as -Infinity shows this near the end of the text
_VALUE_START = re.compile(r"[^\s,]")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f'the key "{max(fields, key=keys.count)}" appears twice')
    return fields


DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)


def problem(error: Exception, columns_before: int = 0) -> str:
    if isinstance(error, RecursionError):
        return f"nested more than {limits.NESTING} levels deep. Flatten it."
    cause = f"{error.msg}, column {columns_before + error.colno}" if isinstance(error, json.JSONDecodeError) else error
    return f"not valid JSON ({cause})."


def values(file: IO[str], path: Path) -> Iterator[Numbered]:
    """Read an array of rows, or rows one after another. Only the row in hand is held in memory."""
    window = _Window(file, path)
    is_array = window.peek() == "["
    if is_array:
        window.skip_character()
    closing = "]" if is_array else ""
    previous_line = 0
    row = 0
    while window.peek() != closing:
        row += 1
        line = window.line
        value = window.value(is_array)
        shares_line = line == previous_line or (window.peek() != closing and window.line == line)
        yield (f"{line}, row {row}" if shares_line else line), value
        previous_line = line
    if is_array:
        window.skip_character()
        if window.peek():
            raise InputError(f"{path}, line {window.line}: the file goes on after its JSON array. Make it one array.")


class _Window:
    """The part of a file that has been read and not yet decoded, which is `_text` from `_position` on."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self._file = file
        self._path = path
        self._text = ""
        self._position = 0
        self._columns_before = 0  # of the line in which `_text` begins
        self.line = 1  # of `_position`

    def peek(self) -> str:
        """Move past spaces and commas, and return the next character, or "" at the end of the file."""
        while not (found := _VALUE_START.search(self._text, self._position)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found.group()

    def skip_character(self) -> None:
        self._move_to(self._position + 1)

    def value(self, in_array: bool) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated string") or self._is_near_end(error.pos)
                if not (may_be_cut and self._read_more()):
                    raise self._syntax_error(error, in_array and may_be_cut) from None
            except (ValueError, RecursionError) as error:
                raise InputError(f"{self._path}, line {self.line}: {problem(error)}") from None
            else:
                if not (self._is_near_end(end) and self._read_more()):
                    self._move_to(end)
                    return value

    def _syntax_error(self, error: json.JSONDecodeError, ends_in_array: bool) -> InputError:
        if ends_in_array and not self._text.rstrip().endswith("]"):
            return InputError(f"{self._path}: the JSON array does not end with ]. Check that the file is whole.")
        self._move_to(error.pos)
        columns_before = self._columns_before if error.lineno == 1 else 0
        return InputError(f"{self._path}, line {self.line}: {problem(error, columns_before)}")

    def _is_near_end(self, position: int) -> bool:
        return position > len(self._text) - _LONGEST_TOKEN

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Double what is held, so that decoding a long row again and again takes linear time in all."""
        held = len(self._text) - self._position
        room = limits.LINE_CHARACTERS + _LONGEST_TOKEN - held
        if room <= 0:
            raise InputError(
                f"{self._path}, line {self.line}: a row is longer than the limit of {limits.LINE_CHARACTERS:,} "
                "characters. Make the file an array of rows, and put large media in files of their own."
            )
        more = self._file.read(min(max(held, _CHUNK_CHARACTERS), room))
        if more:
            line_start = self._text.rfind("\n", 0, self._position) + 1
            self._columns_before = self._position - line_start + (0 if line_start else self._columns_before)
            self._text = self._text[self._position :] + more
            self._position = 0
        return bool(more)
