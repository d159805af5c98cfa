"""Saying what a process is busy with: bars on a terminal, and elsewhere a line every ten seconds.

A thread does the showing, so it goes on while the work itself is stuck in a library or in a user's reward.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from forktune.data.log import is_main_process, log, printable, terminal

SECONDS_BETWEEN_LINES = 10.0
_SECONDS_BETWEEN_DRAWS = 0.25
_SECONDS_BEFORE_A_BAR = 1.0  # so that quick work does not flicker past
_BAR_WIDTH = 24


class Task:
    """Work of `total` units, or a wait of unknown length where that is None."""

    def __init__(self, label: str, total: int | None, done: int, on_every_rank: bool) -> None:
        self.label = label
        self.total = total
        self.note = ""
        self.on_every_rank = on_every_rank
        self._done_at_start = done
        self._started = time.monotonic()
        self.done = done

    @property
    def done(self) -> int:
        return self._done

    @done.setter
    def done(self, units: int) -> None:
        self._seconds_for_done = self.seconds  # so that the unit in hand does not count against the rate
        self._done = units

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def __str__(self) -> str:
        if self.total is None:
            return f"{self.label}, {_clock(self.seconds)} so far"
        finished_here = self.done - self._done_at_start
        timing = f"{_clock(self.seconds)} so far"
        if finished_here > 0:
            expected = self._seconds_for_done / finished_here * (self.total - self._done_at_start)
            timing = f"{_clock(max(0, expected - self.seconds))} left"
        return "  ".join(
            part for part in (f"{self.label} {min(self.done, self.total)}/{self.total}", self.note, timing) if part
        )


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


_lock = threading.RLock()
_tasks: list[Task] = []  # the outermost first
_displays: list[Live] = []  # at most one. It is new each time, as a restarted one erases the lines that it once had.
# A child that was forked while the thread was writing would inherit stderr locked. It has none of our tasks.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
os.register_at_fork(after_in_child=_tasks.clear)
os.register_at_fork(after_in_child=_displays.clear)


@contextlib.contextmanager
def task(label: str, total: int | None = None, done: int = 0, on_every_rank: bool = False) -> Iterator[Task]:
    """Show this work for as long as it lasts. Count it up in the task's `done`.

    Only rank 0 shows anything, unless `on_every_rank` says that this work may be stuck on one rank alone.
    """
    opened = Task(label, total, done, on_every_rank)
    closed = threading.Event()
    with _lock:
        if not _tasks:
            threading.Thread(target=_heartbeat, args=(closed,), daemon=True).start()
        _tasks.append(opened)
    try:
        yield opened
    finally:
        with _lock:
            closed.set()
            _tasks[:] = [other for other in _tasks if other is not opened]
            if _displays and all(other.total is None for other in _tasks):
                _displays.pop().stop()  # at once, since the caller may go on to print


def _heartbeat(closed: threading.Event) -> None:
    last_shown = time.monotonic()
    has_bars = is_main_process() and terminal(stderr=True).is_terminal
    while not closed.wait(min(_SECONDS_BETWEEN_DRAWS, SECONDS_BETWEEN_LINES)):
        with _lock:
            # Of the waits only the innermost is news, since the others are waiting for it.
            shown = [one for one in _tasks if one.total is not None or one is _tasks[-1]]
            lasting = [one for one in shown if one.seconds >= _SECONDS_BEFORE_A_BAR]
            if has_bars and any(one.total is not None for one in lasting):
                _draw(lasting)
            elif not shown or time.monotonic() - last_shown < SECONDS_BETWEEN_LINES:
                continue
            elif is_main_process():
                log.info("; ".join(map(str, shown)))
            elif shown[-1].on_every_rank and shown[-1].seconds >= SECONDS_BETWEEN_LINES:
                print(printable(f"Rank {os.environ['RANK']}: {shown[-1]}"), file=sys.stderr, flush=True)
            else:
                continue
            last_shown = time.monotonic()


def _draw(tasks: list[Task]) -> None:
    if not _displays:
        _displays.append(Live(console=terminal(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False))
        _displays[0].start()
    bars = Table.grid(padding=(0, 1))
    for one in tasks:
        bars.add_row(ProgressBar(one.total, one.done, _BAR_WIDTH), Text(printable(str(one)), no_wrap=True))
    _displays[0].update(bars, refresh=True)


def report(current: Task) -> None:
    """Give the task a line now, which stays on a terminal too."""
    log.info(str(current))


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Show nothing within this, as while the user is asked a question."""
    with _lock:
        yield
