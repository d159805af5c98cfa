"""The ways in which input can be wrong. This module is light enough to import before torch."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A mistake in the config or the data. The message names the place and the fix; commands exit with status 2."""


class NoUsableRow(InputError):
    """None of a source's rows has what was asked of it."""


class NoRanking(InputError):
    """A source's answers could be ranked by a column, and none was named."""


class UnusedData(InputError):
    """Rows hold something that may change their meaning, and the config does not say what to do with it."""

    def __init__(self, message: str, names: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.names = list(names)  # the columns or message keys, as `data.ignore` takes them


class BadRow(Exception):
    """A malformed row. It stops the run unless `data.on_bad_row` is `skip`."""


class SkipRow(Exception):
    """A well-formed row that cannot be learned from. `reason` is what it is counted under."""

    def __init__(self, reason: str, detail: str = "", needed_length: int = 0) -> None:
        super().__init__(detail or reason)
        self.reason = reason
        self.needed_length = needed_length


def nearest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests what `name` was meant to be."""
    known = sorted(known)
    close = difflib.get_close_matches(name.strip().lower(), known, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(known)}."


def first_line(error: BaseException) -> str:
    """Return the gist of a library's error, for quoting inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
