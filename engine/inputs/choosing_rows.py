"""The half of the held-out rows that chooses the step for `train.keep_best`. The other half reports on it.

The best of several steps is partly the luckiest, so it looks better than it is on the rows that chose it.
"""

import numpy as np

from forktune.data.errors import InputError
from forktune.data.rendering.renderer import Renderer
from forktune.data.rows import Rows
from forktune.engine.config import Config
from forktune.engine.store.folder import RunFolder
from forktune.migration import best_step as migrated
from forktune.migration.rows import were_held_out

_FILE = "choosing-rows.npy"  # their keys, as `data/split_groups.py` makes them


def split(folder: RunFolder, config: Config, held_out: Rows | None) -> tuple[Rows | None, Rows | None]:
    """Return the rows that are set aside to choose, and those that give the run's metrics."""
    if held_out is None or not config.train.keep_best or migrated.chooses_on_all_rows(folder):
        return None, held_out
    group_of_row = held_out.group_of_each()
    names, first_rows = np.unique(group_of_row, return_index=True)
    # Every other group of each source, so that both halves have every source. A name is a hash, so its order is random.
    by_source = names[np.argsort(held_out.index["source"][first_rows], kind="stable")]
    half = held_out.where(np.isin(group_of_row, by_source[1::2]))
    chooses = held_out.are_among(half.keys().hashes)
    if chooses.all() or not chooses.any():
        raise InputError(
            "train.keep_best: half of the held-out prompts choose the step and the others report on it, but the "
            f"{len(held_out)} held-out row(s) of {held_out.name} share one prompt, media file or value of "
            "data.group_by. Hold out more with data.eval, or remove train.keep_best."
        )
    return held_out.where(chooses), held_out.where(~chooses)


def write(folder: RunFolder, choosing: Rows) -> None:
    folder.write_keys(_FILE, choosing.keys().hashes)
    folder.update_record(rows_choosing=len(choosing))


def among(folder: RunFolder, renderer: Renderer, rows: Rows) -> np.ndarray:
    """Return [rows], true for those that helped to choose a stored run's best step."""
    if not folder.config().train.keep_best:
        return np.zeros(len(rows), bool)
    if migrated.chooses_on_all_rows(folder):
        return were_held_out(folder, renderer, rows)
    return rows.are_among(folder.read_keys(_FILE))


def without_choosing_rows(folder: RunFolder, renderer: Renderer, rows: Rows) -> tuple[Rows, int]:
    """Drop the rows that chose the step, unless that would leave none. Also return how many of them remain."""
    chose = among(folder, renderer, rows)
    return (rows, len(rows)) if chose.all() else (rows.where(~chose), 0)
