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


class _Display:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._tasks: list[Task] = []  # the outermost first
        self._bars: Live | None = None  # it is new each time, as a restarted one erases the lines that it once had
        self._last_line = 0.0
        self.is_paused = False
        self._all_closed = threading.Event()

    def open(self, task: Task) -> None:
        with self.lock:
            if not self._tasks:
                self._last_line = time.monotonic()
                self._all_closed = threading.Event()
                threading.Thread(target=self._keep_showing, args=(self._all_closed,), daemon=True).start()
            self._tasks.append(task)

    def close(self, task: Task) -> None:
        with self.lock:
            self._tasks.remove(task)
            if not self._tasks:
                self._all_closed.set()
            if self._bars is not None and all(other.total is None for other in self._tasks):
                self._bars.stop()  # at once, since the caller may go on to print
                self._bars = None

    def _keep_showing(self, all_closed: threading.Event) -> None:
        while not all_closed.wait(min(_SECONDS_BETWEEN_DRAWS, SECONDS_BETWEEN_LINES)):
            with self.lock:
                if not self.is_paused:
                    self._show()

    def _show(self) -> None:
        # Of the waits only the innermost is news, since the others are waiting for it.
        shown = [task for task in self._tasks if task.total is not None or task is self._tasks[-1]]
        lasting = [task for task in shown if task.seconds >= _SECONDS_BEFORE_A_BAR]
        has_bar = any(task.total is not None for task in lasting)
        if has_bar and is_main_process() and terminal(stderr=True).is_terminal:
            self._draw_bars(lasting)
        elif shown and time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES:
            self._write_line(shown)

    def _draw_bars(self, tasks: list[Task]) -> None:
        table = Table.grid(padding=(0, 1))
        for task in tasks:
            table.add_row(ProgressBar(task.total, task.done, _BAR_WIDTH), Text(printable(str(task))))
        if self._bars is None:
            self._bars = Live(console=terminal(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False)
            self._bars.start()
        self._bars.update(table, refresh=True)
        self._last_line = time.monotonic()

    def _write_line(self, tasks: list[Task]) -> None:
        innermost = tasks[-1]
        if is_main_process():
            log.info("; ".join(map(str, tasks)))
        elif innermost.on_every_rank and innermost.seconds >= SECONDS_BETWEEN_LINES:
            print(printable(f"Rank {os.environ['RANK']}: {innermost}"), file=sys.stderr, flush=True)
        else:
            return
        self._last_line = time.monotonic()


_display = _Display()


def _start_afresh() -> None:
    global _display
    _display = _Display()


# A child that was forked while the thread was writing would inherit stderr locked.
os.register_at_fork(
    before=lambda: _display.lock.acquire(),
    after_in_parent=lambda: _display.lock.release(),
    after_in_child=_start_afresh,
)


@contextlib.contextmanager
def task(label: str, total: int | None = None, done: int = 0, on_every_rank: bool = False) -> Iterator[Task]:
    """Show this work for as long as it lasts. Count it up in the task's `done`.

    Only rank 0 shows anything, unless `on_every_rank` says that this work may be stuck on one rank alone.
    """
    display = _display
    opened = Task(label, total, done, on_every_rank)
    display.open(opened)
    try:
        yield opened
    finally:
        display.close(opened)


def report(current: Task) -> None:
    """Give the task a line now, which stays on a terminal too."""
    log.info(str(current))


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Show nothing within this, as while the user is asked a question."""
    with _display.lock:
        was_paused, _display.is_paused = _display.is_paused, True
    try:
        yield
    finally:
        _display.is_paused = was_paused
