"""The device's attention kernels against the formula. A whole run in bfloat16 rounds too much to show a wrong mask."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from forktune.models.attention.packing import AttentionKind, AttentionScale, LayerKeys
from forktune.models.attention.paged_attention import FlashPages, LayerPages, PlainPages
from forktune.models.device import default_device
from forktune.models.self_check.attention import pages_error, tiles_error

_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.03, "float16": 0.01}  # of a tensor's norm
_HEAD_SIZES = (64, 128, 256)
_MASKS = {"causal": (9999, None), "window": (100, None), "soft cap": (9999, 5.0)}  # all have sinks too
NAMES = [f"{kind} attention, {dtype}" for kind in ("packed", "paged") for dtype in _TOLERANCES]


def jobs() -> dict[str, Callable[[], dict[str, Any]]]:
    return {name: functools.partial(_check, *name.split(", ")) for name in NAMES}


def _check(run: str, dtype: str) -> dict[str, Any]:
    device = default_device()
    errors = _of_packed if run.startswith("packed") else _of_paged
    differences = {
        f"{mask}, head size {size}{kernel}": error
        for size, (mask, settings) in itertools.product(_HEAD_SIZES, _MASKS.items())
        for kernel, error in errors(device, getattr(torch, dtype), size, *settings).items()
    }
    worst = max(differences, key=differences.__getitem__)
    row = {"run": run, "dtype": dtype, "device": device.type}
    error = {} if differences[worst] < _TOLERANCES[dtype] else {"error": "The kernel's result is not the formula's."}
    return row | {"largest difference": differences[worst], "in": worst} | error


def _of_packed(device: torch.device, dtype: torch.dtype, size: int, window: int, cap: float | None) -> dict[str, float]:
    """The largest of the output's error and the gradients'."""
    return {"": max(tiles_error(device, dtype, window, size, cap, unit=4))}


def _of_paged(device: torch.device, dtype: torch.dtype, size: int, window: int, cap: float | None) -> dict[str, float]:
    keys = torch.zeros(1, 2, size, device=device)
    has_flash = FlashPages.can_serve(LayerKeys(keys, keys, AttentionKind(4, AttentionScale(1.0, cap))), dtype)
    kinds: list[type[LayerPages]] = [PlainPages, FlashPages] if has_flash else [PlainPages]
    return {
        f", {kind.__name__}{', large keys' * are_large}": pages_error(kind, device, dtype, window, size, cap, are_large)
        for kind, are_large in itertools.product(kinds, (False, True))
    }
