"""How the log and tables are printed."""

import contextlib
import logging
import sys
from collections.abc import Mapping, Sequence

from rich import box
from rich.table import Table

from forktune.data.log import is_main_process, log, printable, terminal


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if is_main_process():
            prefix = "Warning: " if record.levelno >= logging.WARNING else ""
            with contextlib.suppress(OSError):  # the terminal may have closed, and the run must still be saved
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


def print_comparison(before: Mapping[str, float], after: Mapping[str, float], title: str = "held out") -> None:
    print_table((title, "start", "tuned"), [(key, before.get(key, ""), value) for key, value in after.items()])


def print_findings(findings: Sequence[tuple[str, str]]) -> None:
    """Each is a kind and a sentence."""
    for kind, text in findings if is_main_process() else ():
        print(printable(f"Warning: {text}" if kind == "warning" else text))
