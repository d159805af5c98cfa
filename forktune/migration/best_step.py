"""The second release chose `train.keep_best`'s step on all the held-out rows. Its runs go on doing so."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from forktune.engine.metrics.definitions import CHOICE, as_choice

if TYPE_CHECKING:
    from forktune.engine.store.folder import RunFolder


def chooses_on_all_rows(folder: "RunFolder") -> bool:
    if not folder.has_progress or folder.record.rows_choosing is not None:
        return False
    return bool(folder.config().train.keep_best)


def choice_key(key: str, logged: Collection[str]) -> str:
    """Return the name, among those that a step has `logged`, under which it competes in the held-out metric `key`."""
    return as_choice(key) if any(name.startswith(CHOICE) for name in logged) else key
