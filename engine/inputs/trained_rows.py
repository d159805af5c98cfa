"""trained-rows.npy: the sorted keys, as `data/groups.py` makes them, of what a run and those before it trained on."""

from pathlib import Path

import numpy as np

from forktune.data.errors import InputError
from forktune.data.storage import atomic
from forktune.engine.store.folder import RunFolder
from forktune.engine.store.saved_step import step_at

FILE = "trained-rows.npy"
NONE = np.empty(0, np.int64)


def write(folder: Path, keys: np.ndarray) -> None:
    with atomic(folder / FILE, durable=True) as draft, draft.open("wb") as file:
        np.save(file, keys)


def of_run(folder: RunFolder) -> np.ndarray:
    from forktune.migration import rows as migrated  # it reads data, and so builds on this module

    path = folder.path / FILE
    if not path.exists():
        return migrated.trained_keys(folder)
    try:
        return np.load(path)
    except (OSError, ValueError, EOFError):
        raise InputError(f"{path} is damaged. Copy it again, or delete it to have it made from the data.") from None


def of_model(name: str) -> np.ndarray:
    """A model that is no part of a run has none that we know of."""
    saved = step_at(name)
    return NONE if saved is None else of_run(saved.folder)
