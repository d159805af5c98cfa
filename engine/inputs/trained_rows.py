"""trained-rows.npy: the sorted keys, from `data/split_groups.py`, of what a run and those before it trained on."""

import numpy as np

from forktune.engine.store.folder import RunFolder
from forktune.engine.store.saved_step import step_at

FILE = "trained-rows.npy"
NONE = np.empty(0, np.int64)


def of_run(folder: RunFolder) -> np.ndarray:
    from forktune.migration import rows as migrated  # it reads data, and so builds on this module

    if not (folder.path / FILE).exists():
        return migrated.trained_keys(folder)
    return folder.read_keys(FILE, ", or delete it to have it made from the data")


def of_model(name: str) -> np.ndarray:
    """A model that is no part of a run has none that we know of."""
    saved = step_at(name)
    return NONE if saved is None else of_run(saved.folder)
