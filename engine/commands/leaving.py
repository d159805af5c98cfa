"""Ending a command's process although a thread of the user's code hangs."""

import os
import sys
import threading

_SECONDS_FOR_THREADS = 5.0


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
