"""What may interrupt a run from outside: signals, and a disk that fills up."""

import contextlib
import errno
import signal
import threading
from collections.abc import Iterator
from typing import Any

from safetensors import SafetensorError

from forktune.data.errors import first_line
from forktune.data.log import log
from forktune.engine.errors import RunFailure

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class StopRequest:
    """While entered, SIGINT and SIGTERM only set `signal_number`, so that the step can finish and be saved."""

    def __init__(self, alone: bool) -> None:
        self.signal_number = 0
        self._alone = alone  # a launcher repeats the signal that the terminal sent to every rank
        self._before: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: object) -> None:
        is_second_ctrl_c = number == signal.SIGINT and self.signal_number == signal.SIGINT
        if is_second_ctrl_c and self._alone:
            raise KeyboardInterrupt
        self.signal_number = number
        log.info("Saving after this step, then stopping.")


@contextlib.contextmanager
def explaining_a_full_disk() -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        # safetensors gives the system's code only in its message.
        if not any(getattr(error, "errno", None) == code or f"os error {code})" in str(error) for code in _NO_SPACE):
            raise
        raise RunFailure(
            f"The disk is full ({first_line(error)}). The last complete checkpoint is intact. Free some space in "
            "output_dir or $FORKTUNE_CACHE, and run the same command again to resume."
        ) from None
