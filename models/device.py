"""Copying to a device, and measuring its memory."""

import os
import resource
import sys

import psutil
import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy from pinned memory, so that the host can go on queueing work during the transfer."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def favoured_dtype(device: torch.device) -> str:
    """GPUs before Ampere, such as the T4 and the V100, only emulate bfloat16, and have no fused attention for it."""
    if device.type != "cuda":
        return "float32"
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def use_expandable_segments() -> None:
    """Every pass has its own length, and the sampler's cache takes turns with them, which would fragment the memory.

    CUDA's allocator reads this when it starts. Any setting of the user's stands.
    """
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def free_memory_bytes(device: torch.device) -> int:
    """Return what this process could still allocate. On a CPU, the machine's processes share it."""
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def peak_memory_bytes(device: torch.device) -> int:
    """Return this process's peak: allocated memory on CUDA, and resident memory on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def is_out_of_memory(error: Exception) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    is_from_cpu = type(error) is RuntimeError and "can't allocate memory" in str(error)
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or is_from_cpu
