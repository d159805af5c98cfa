"""Real processes on loopback. They are forked, since importing torch would take longer than their work."""

import multiprocessing
import os
import socket
import warnings

from accelerate.state import AcceleratorState


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def _as_rank(rank, count, in_a_node, port, work):
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(count)}
    os.environ |= {"LOCAL_RANK": str(rank % in_a_node), "LOCAL_WORLD_SIZE": str(in_a_node)}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    AcceleratorState._reset_state(reset_partial_state=True)  # earlier tests ran on one process
    work(rank)


def on_two_ranks(work):
    return on_ranks(2, work)


def on_ranks(count, work, in_a_node=None):
    """Call `work(rank)` in each, with the variables that torchrun sets, and return their exit statuses."""
    shared = (count, in_a_node or count, free_port(), work)
    forking = multiprocessing.get_context("fork")
    ranks = [forking.Process(target=_as_rank, args=(rank, *shared)) for rank in range(count)]
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of forking with threads
            for process in ranks:
                process.start()
        for process in ranks:
            process.join(timeout=300)
        return [process.exitcode for process in ranks]
    finally:
        for process in ranks:
            process.kill()
