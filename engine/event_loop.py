"""The event loop on which async rewards and the requests to a vLLM server run.

It lasts as long as the process, since a user's client is tied to the loop that it was first used on. And it has a
thread of its own, since a notebook's thread is already running another.
"""

import asyncio
import functools
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

Result = TypeVar("Result")


def start(coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
    return asyncio.run_coroutine_threadsafe(coroutine, _loop_of(os.getpid()))


@functools.cache
def _loop_of(process: int) -> asyncio.AbstractEventLoop:
    """A forked process inherits its parent's loop, but not the thread that runs it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="forktune-rewards", daemon=True).start()
    return loop
