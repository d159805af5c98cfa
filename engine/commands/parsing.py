"""What every command shares: the parsing of its arguments, and its exit status."""

import argparse
import errno
import io
import logging
import math
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from forktune.data import progress
from forktune.data.errors import InputError
from forktune.data.log import is_main_process, printable
from forktune.engine.errors import RunFailure, Stopped

Arguments = Sequence[str] | None

RUN_HELP = "a run's folder, finished or stopped, or RUN/checkpoints/step-N"
MODEL_HELP = f"a hub id, a model's or an adapter's folder, or {RUN_HELP}"
_SECONDS_FOR_THREADS = 5.0


def parser(name: str, description: str | None, takes: str | None = None) -> argparse.ArgumentParser:
    """`takes` is "config" or "model": the first argument, which overrides may follow."""
    started_as = "forktune " if sys.argv[0].endswith(("forktune", "forktune.exe")) else "python -m engine."
    result = argparse.ArgumentParser(prog=started_as + name, description=description)
    if takes:
        result.add_argument(takes, help="a YAML file or a bundled recipe" if takes == "config" else MODEL_HELP)
        add_overrides(result)
    return result


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="dotted keys with YAML values")


def add_trust_code(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trust-code", action="store_true", help="run the Python code that the run names, though it was made elsewhere"
    )


def positive(kind: type) -> Callable[[str], Any]:
    """Return an argparse type for numbers above 0."""

    def number(text: str) -> Any:
        value = kind(text)
        if not 0 < value < math.inf:
            raise argparse.ArgumentTypeError(f"must be greater than 0, not {text}")
        return value

    return number


def exit_status(main: Callable[[Arguments], None], arguments: Arguments = None) -> int:
    """Run a command. What the user can fix is reported in a few lines, without a traceback."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # on import, it advertises optional kernels
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model's answer may not fit the terminal's encoding
    if not sys.stderr.isatty() or not is_main_process():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        with progress.task("Still working"):  # for any wait that has no name of its own, such as importing torch
            main(arguments)
    except InputError as error:
        status, message = 2, _with_notes(str(error), error)
    except (RunFailure, FloatingPointError, ChildProcessError) as error:
        status, message = 1, _with_notes(str(error), error)
    except Stopped as stop:
        status, message = 128 + stop.signal_number, _with_notes(str(stop), stop)
    except KeyboardInterrupt as interrupt:
        status, message = 130, _with_notes("Interrupted.", interrupt)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.ENOTDIR, errno.EEXIST):
            raise
        status = 1 if error.errno == errno.ENOSPC else 2
        message = _with_notes(f"{error.filename or 'A file'} cannot be used: {error.strerror}.", error)
    else:
        return 0
    print(printable(message), file=sys.stderr)
    if arguments is None:  # they were the process's own, so it ends here
        limit_wait_for_threads(status)
    return status


def _with_notes(message: str, error: BaseException) -> str:
    """The training loop notes on an error where the run is saved, and how to go on."""
    return "\n".join([message, *getattr(error, "__notes__", ())])


def limit_wait_for_threads(status: int) -> None:
    """Call this as a failed or stopped command ends.

    Python waits for every thread before it exits, and a reward's thread pool may be stuck in a call for ever.
    """

    def leave_if_kept() -> None:
        # Without such a thread, the time is going to exit handlers, which must be left to finish.
        if any(not thread.daemon and thread is not threading.main_thread() for thread in threading.enumerate()):
            sys.stdout.flush()
            os._exit(status)

    timer = threading.Timer(_SECONDS_FOR_THREADS, leave_if_kept)
    timer.daemon = True
    timer.start()
