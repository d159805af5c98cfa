"""The second release chose `train.keep_best`'s step on all the held-out rows. Its runs go on doing so."""

from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np

from forktune.engine.held_out.changes import ROWS_CHOOSING
from forktune.engine.held_out.figures import CHOICE, as_choice

if TYPE_CHECKING:
    from forktune.data.rendering.renderer import Renderer
    from forktune.data.rows import Rows
    from forktune.engine.runs.folder import RunFolder


def chooses_on_all_rows(folder: "RunFolder") -> bool:
    if not folder.has_progress or ROWS_CHOOSING in folder.read("run.json"):
        return False
    return bool(folder.config().train.keep_best)


def choice_key(key: str, logged: Collection[str]) -> str:
    """Return the name, among those that a step has `logged`, under which it competes in the held-out metric `key`."""
    return as_choice(key) if any(name.startswith(CHOICE) for name in logged) else key


def were_held_out(folder: "RunFolder", renderer: "Renderer", rows: "Rows") -> np.ndarray:
    """Return [rows], true for those whose prompt is in the run's own evaluations."""
    from forktune.engine.held_out.evaluator import question_of  # it needs torch

    config = folder.config()
    evaluated = {record["prompt_id"] for record in folder.held_out_rows(0)}
    with_hashes = zip(rows, rows.index["prompt_hash"], strict=True)
    return np.array([question_of(config, renderer, *row)[1] in evaluated for row in with_hashes])
