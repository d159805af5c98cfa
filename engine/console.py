"""What the terminal shows. Text from users and models is printed as text: no markup, and no control characters."""

import contextlib
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

log = logging.getLogger("forktune")

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_SECONDS_BETWEEN_LINES = 10


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


def terminal(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if is_main_process():
            prefix = "Warning: " if record.levelno >= logging.WARNING else ""
            print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)


log.addHandler(_Handler())
log.setLevel(logging.INFO)
log.propagate = False


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]], lines: bool = False) -> None:
    if not is_main_process():
        return
    table = Table(box=box.SQUARE if lines else box.SIMPLE_HEAD, show_lines=lines)
    for title in header:
        table.add_column(printable(title), overflow="fold")
    for row in rows:
        table.add_row(*(f"{cell:.4g}" if isinstance(cell, float) else printable(str(cell)) for cell in row))
    terminal().print(table)


def print_comparison(before: Mapping[str, float], after: Mapping[str, float]) -> None:
    print_table(("held out", "start", "tuned"), [(key, before.get(key, ""), value) for key, value in after.items()])


@contextlib.contextmanager
def progress(done: int, total: int) -> Iterator[Callable[[int, str], None]]:
    """Yield a function to call after each step. It draws a bar on a terminal, and writes occasional lines elsewhere."""
    console = terminal(stderr=True)
    if console.is_terminal and is_main_process():
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
        with Progress(*columns, console=console, speed_estimate_period=600) as bar:
            task = bar.add_task("", total=total, completed=done)
            yield lambda step, text: bar.update(task, completed=step, description=text)
        return
    started, last_line = time.monotonic(), -float("inf")

    def write(step: int, text: str) -> None:
        nonlocal last_line
        now = time.monotonic()
        if step == total or now - last_line >= _SECONDS_BETWEEN_LINES:
            minutes, seconds = divmod(round((now - started) / (step - done) * (total - step)), 60)
            log.info(f"step {step}/{total}  {text}  {minutes}:{seconds:02} left")
            last_line = now

    yield write
