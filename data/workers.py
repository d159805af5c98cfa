"""Spreading work on rows over this machine's cores."""

import collections
import contextlib
import itertools
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

_SECONDS_ALONE = 1.0  # less work than this is not worth starting processes for
_ROWS_A_CHUNK = 32
_SECONDS_A_STRETCH = 0.01
_TOKENIZER_THREADS = "TOKENIZERS_PARALLELISM"
_MAX_WORKERS = 32  # one process reads the rows, and cannot feed more

_function: Callable[[Any], Any]  # in a worker


def map_on_all_cores(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield `function(item)` for each item, in order, taking only a few items ahead.

    The workers are forked, so they have the function and all that it refers to without loading anything.
    """
    items = iter(items)
    workers = _worker_count()
    started = time.monotonic()
    for item in items:
        yield function(item)
        if workers > 1 and time.monotonic() - started > _SECONDS_ALONE:
            yield from _in_workers(function, items, workers)
            return


@contextlib.contextmanager
def tokenizing_in_this_thread() -> Iterator[None]:
    """A tokenizer would hand each short text to its pool of threads, which takes a third as long as the work."""
    before = os.environ.get(_TOKENIZER_THREADS)
    os.environ[_TOKENIZER_THREADS] = "false"
    try:
        yield
    finally:
        os.environ.pop(_TOKENIZER_THREADS, None)
        if before is not None:
            os.environ[_TOKENIZER_THREADS] = before


def in_timed_batches(items: Iterable[Item]) -> Iterator[Item]:
    """Yield the items, computing a few milliseconds' worth at a time.

    Stages that take turns for each item push one another out of the processor's caches.
    """
    items = iter(items)
    while True:
        stretch = []
        until = time.monotonic() + _SECONDS_A_STRETCH
        for item in items:
            stretch.append(item)
            if time.monotonic() > until:
                break
        if not stretch:
            return
        yield from stretch


def _worker_count() -> int:
    if multiprocessing.current_process().daemon:  # such a process may not have children
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MAX_WORKERS)


def _in_workers(function: Callable[[Item], Result], items: Iterator[Item], workers: int) -> Iterator[Result]:
    pending: collections.deque[Future[list[Result]]] = collections.deque()
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (function,))
    try:
        while chunk := list(itertools.islice(items, _ROWS_A_CHUNK)):
            pending.append(pool.submit(_work_on, chunk))
            if len(pending) > 4 * workers:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()
    except BrokenProcessPool:
        raise ChildProcessError(
            "A process that was preparing rows was killed, most likely for its memory. Run the command on fewer "
            "cores, as with `taskset -c 0-3`."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    # Thread pools do not survive a fork, and the cores are taken anyway.
    torch.set_num_threads(1)
    os.environ[_TOKENIZER_THREADS] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to answer
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """The worker of a killed run would otherwise wait for ever, holding the lock on the run's folder."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _work_on(chunk: list[Any]) -> list[Any]:
    return [_function(item) for item in chunk]
