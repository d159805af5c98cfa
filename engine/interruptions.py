"""What may interrupt a run from outside: signals, a disk that fills up, and memory that runs out."""

import contextlib
import errno
import gc
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from forktune.data.errors import first_line
from forktune.data.log import log
from forktune.engine.errors import RunFailure, Stopped
from forktune.models.device import is_out_of_memory

Result = TypeVar("Result")

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ECHO_SECONDS = 1.0  # a launcher repeats the signal that the terminal sent to every rank, and a shell its hang-up


class StopRequest:
    """While entered, SIGINT, SIGTERM or SIGHUP only sets `signal_number`, so that the step can finish and be saved.

    A second signal gives up the step, if the steps before it can be saved. A third stops whatever that costs.
    """

    def __init__(self, alone: bool, can_interrupt: Callable[[], bool]) -> None:
        self.signal_number = 0
        self._alone = alone
        self._can_interrupt = can_interrupt
        self._process = os.getpid()
        self._count = 0
        self._last_time = -math.inf
        self._before: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            numbers = [signal.SIGINT, signal.SIGTERM] + ([] if is_under_nohup else [signal.SIGHUP])
            self._before = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: object) -> None:
        if os.getpid() != self._process:  # a child that a reward forked must stay possible to stop
            self.__exit__()
            signal.raise_signal(number)
            return
        may_be_echo = not self._alone or number == signal.SIGHUP
        if may_be_echo and time.monotonic() - self._last_time < _ECHO_SECONDS:
            return
        self._last_time = time.monotonic()
        self._count += 1
        self.signal_number = number
        if self._count == 1:
            log.info("Saving after this step, then stopping. A second signal saves the steps before it, and stops now.")
        elif self._count == 2 and not self._can_interrupt():
            log.info("Stopping just now would lose steps, so this one goes on. A third signal stops now.")
        else:
            raise Stopped(number, "Stopped.")


@contextlib.contextmanager
def explaining_a_full_disk() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers give the system's code only in a message, the second in that of a bare Exception.
        if not any(getattr(error, "errno", None) == code or f"os error {code})" in str(error) for code in _NO_SPACE):
            raise
        explained = f"The disk is full ({first_line(error)}). Free some space, and run the same command again."
        raise _in_place_of(error, explained) from None


@contextlib.contextmanager
def explaining_a_lack_of_memory(while_doing: str, advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise _in_place_of(error, f"Out of memory {while_doing} ({first_line(error):.200}). {advice}") from None


def _in_place_of(error: Exception, message: str) -> RunFailure:
    failure = RunFailure(message)
    for note in getattr(error, "__notes__", ()):  # on where the run is saved
        failure.add_note(note)
    return failure


def retrying(work: Callable[[], Result], use_less_memory: Callable[[str], None]) -> Result:
    """Repeat work that runs out of memory. `use_less_memory` is told the cause, and raises where it cannot help."""
    while True:
        try:
            return work()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            cause = first_line(error)
        use_less_memory(cause)  # outside the `except`, whose traceback holds on to the failed pass's tensors
        gc.collect()
        torch.cuda.empty_cache()
