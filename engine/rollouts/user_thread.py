"""Calling a tool or an environment, plain or async, so that it holds up nothing else and cannot hang the run."""

import asyncio
import concurrent.futures
import functools
import inspect
import math
import queue
import re
import threading
import time
import weakref
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any

from forktune.data.log import log

_Job = tuple[Callable[[], Any], "Future[Any]"]

# What Python and sqlite3 say to code that is tied to the main thread, on which TRL calls its tools.
_WRONG_THREAD = re.compile("only works in main thread|can only be used in that same thread")
_POLL_SECONDS = 0.002
_BACKGROUND = "forktune-background"

_for_the_main_thread: "queue.SimpleQueue[_Job]" = queue.SimpleQueue()
_has_run_on_a_thread: set[Any] = set()  # functions, by their code
_needs_the_main_thread: set[Any] = set()


class CallFailed(Exception):
    """The user's code raised `error`, or, where that is None, did not answer in time."""

    def __init__(self, error: BaseException | None) -> None:
        super().__init__()
        self.error = error


def message_of(error: BaseException | None) -> str:
    try:
        return str(error)
    except ValueError:  # it holds a number too long to print
        return ""


class UserThread:
    """All of one environment's calls are made here, since a database connection or a browser may be tied to its thread.

    It is a daemon and not a pool's thread, which Python would wait for at exit.
    """

    def __init__(self) -> None:
        self.has_hung = False
        self._start()

    async def call(self, function: Callable[..., Any], seconds: float | None, /, *arguments: Any, **named: Any) -> Any:
        """An async function is awaited on the caller's event loop. Raises `CallFailed`.

        A call that turns out to need the main thread is made again there, without a time limit. So are the function's
        later calls, unless it has worked on a thread: then the cause was an argument, such as the model's own code.
        """
        bound, code = functools.partial(function, *arguments, **named), getattr(function, "__code__", None)
        if code not in _needs_the_main_thread:
            try:
                result = await self._call(bound, self._jobs, seconds)
                _has_run_on_a_thread.add(code)
                return result
            except CallFailed as failure:
                if not _WRONG_THREAD.search(message_of(failure.error)):
                    raise
            if code is not None and code not in _has_run_on_a_thread | _needs_the_main_thread:
                _needs_the_main_thread.add(code)
                log.warning(f"{code.co_name} needs the main thread, so rollout.tool_timeout does not apply to it.")
        return await self._call(bound, _for_the_main_thread, seconds=None)

    async def _call(self, function: Callable[[], Any], jobs: "queue.SimpleQueue[Any]", seconds: float | None) -> Any:
        future: Future[Any] = Future()
        jobs.put((function, future))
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


def wait_for(futures: Collection[Future[Any]], until: float = math.inf) -> None:
    """Wait for any of them, at most `until` a time of the monotonic clock. Meanwhile, make the main thread's calls."""
    while True:
        while not _for_the_main_thread.empty() and threading.current_thread().name != _BACKGROUND:
            _run(*_for_the_main_thread.get(), failures=(Exception, SystemExit))
        seconds = min(_POLL_SECONDS, until - time.monotonic())
        if concurrent.futures.wait(futures, max(0, seconds), return_when="FIRST_COMPLETED").done or seconds <= 0:
            return


def result_of(future: Future[Any]) -> Any:
    wait_for([future])
    return future.result()


def in_background(function: Callable[[], Any]) -> Future[Any]:
    """Call our own function on a new thread. Waits in it leave the main thread's calls to the main thread."""
    future: Future[Any] = Future()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, name=_BACKGROUND, daemon=True).start()
    return future


def _work(jobs: "queue.SimpleQueue[_Job | None]") -> None:
    for function, future in iter(jobs.get, None):
        _run(function, future, failures=(BaseException,))
        del function, future  # an exception's traceback holds the `UserThread`, whose end must stop this loop


def _run(function: Callable[[], Any], future: "Future[Any]", failures: tuple[type[BaseException], ...]) -> None:
    try:
        future.set_result(function())
    except failures as error:
        future.set_exception(CallFailed(error))
