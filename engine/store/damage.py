"""Telling that a command failed because a file of final/ is cut short, as after a copy that did not finish."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open

from forktune.data.errors import InputError


@contextlib.contextmanager
def explaining_damage(model: Path) -> Iterator[None]:
    try:
        yield
    except Exception:  # each library fails in its own way on half a file
        damaged = [path for path in sorted(model.glob("*")) if not _is_whole(path)]
        if not damaged:
            raise
        command = "the training command" if model.name == "final" else "this command"
        raise InputError(
            f"{damaged[0]} is damaged or cut short. Copy it again. Or move {model} away and run {command} again, "
            "which writes it anew from its checkpoint."
        ) from None


def _is_whole(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, "numpy")
    except (ValueError, SafetensorError):
        return False
    return True
