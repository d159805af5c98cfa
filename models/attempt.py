"""Running a check so that its outcome says what really went wrong."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from forktune.data.errors import first_line
from forktune.models.device import is_out_of_memory


class Objection(NamedTuple):
    reason: str
    error: Exception | None = None  # where the check did not finish, and so says nothing about the model


def attempt(check: Callable[[], str | None]) -> Objection | None:
    """`check` returns a reason against its shortcut, or None. Running out of memory is no such reason."""
    try:
        reason = check()
    except Exception as error:  # it runs the model's own code, which may raise anything
        if is_out_of_memory(error):
            raise
        frame = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {first_line(error)}"
        return Objection(f"trying it failed, which may be a fault of Forktune's and is worth a report ({cause})", error)
    return None if reason is None else Objection(reason)
