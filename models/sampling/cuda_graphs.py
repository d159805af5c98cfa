"""Replaying a decoding step as a CUDA graph. From Python, launching its kernels takes longer than running them."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from forktune.models.device import to_device


def padded_size(size: int) -> int:
    """Return the next of 1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256 and so on. A few rows more cost a GPU nothing."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if 64 < size <= power * 3 // 4 else power


@functools.cache
def _stream_on(device: torch.device) -> torch.cuda.Stream:
    """One for the whole process, since cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)


class Graphs:
    """Calls functions of one tensor. Each shape first runs as it is, which warms it up, and is captured the next time.

    A function must not wait for the device, and all other tensors that it uses must stay where they are.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = _stream_on(device)
        self._memory = torch.cuda.graph_pool_handle()  # the graphs share it, so a result lasts until the next call
        self._warm: set[object] = set()
        self._captured: dict[object, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}

    def run(self, name: object, function: Callable[[Tensor], Tensor], on_host: Tensor) -> Tensor:
        """`name` tells apart the functions that take one shape."""
        key = (name, on_host.shape)
        if key not in self._warm:
            self._warm.add(key)
            with self._on_own_stream():
                return function(to_device(on_host, self._device))
        if key not in self._captured:
            given = torch.empty_like(on_host, device=self._device).copy_(on_host.pin_memory(), non_blocking=True)
            graph = torch.cuda.CUDAGraph()
            # Other threads may use CUDA meanwhile, as NCCL's watchdog does.
            with torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
                self._captured[key] = graph, given, function(given)
        graph, given, result = self._captured[key]
        given.copy_(on_host.pin_memory(), non_blocking=True)
        graph.replay()
        return result

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """Libraries set up a workspace for each stream, which must be there before a capture on it."""
        usual = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(usual)
        with torch.cuda.stream(self._stream):
            yield
        usual.wait_stream(self._stream)


@contextlib.contextmanager
def refusing_waits() -> Iterator[None]:
    """Within this, waiting for the device raises. A capture would fail on it too, but might leave CUDA unusable."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
