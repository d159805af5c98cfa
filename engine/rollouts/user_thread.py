"""Calling a tool or an environment, plain or async, so that it holds up nothing else and cannot hang the run."""

import asyncio
import functools
import inspect
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

_Job = tuple[Callable[[], Any], "Future[Any]"]


class CallFailed(Exception):
    """The user's code raised `error`, or, where that is None, did not answer in time."""

    def __init__(self, error: BaseException | None) -> None:
        super().__init__()
        self.error = error


class UserThread:
    """All of one environment's calls are made here, since a database connection or a browser may be tied to its thread.

    It is a daemon and not a pool's thread, which Python would wait for at exit.
    """

    def __init__(self) -> None:
        self.has_hung = False
        self._start()

    async def call(self, function: Callable[..., Any], arguments: dict[str, Any], seconds: float | None) -> Any:
        """An async function is awaited on the caller's event loop. Raises `CallFailed`."""
        future: Future[Any] = Future()
        self._jobs.put((functools.partial(function, **arguments), future))
        try:
            async with asyncio.timeout(seconds) as limit:
                result = await asyncio.shield(asyncio.wrap_future(future))
                return await result if inspect.isawaitable(result) else result
        except CallFailed:
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:  # the user's code may raise anything
            if not limit.expired():
                raise CallFailed(error) from error
        self.has_hung = True
        if not future.done():  # a thread cannot be killed, so that one is left to its call
            self._stop()
            self._start()
        raise CallFailed(None)

    def _start(self) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._stop = weakref.finalize(self, self._jobs.put, None)
        threading.Thread(target=_work, args=(self._jobs,), name="forktune-environment", daemon=True).start()


def _work(jobs: "queue.SimpleQueue[_Job | None]") -> None:
    for function, future in iter(jobs.get, None):
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(CallFailed(error))
