"""Which step of which run a path stands for: a run, its final/, or one of its checkpoints."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from forktune.data.errors import InputError
from forktune.engine.runs.folder import RunFolder

if TYPE_CHECKING:
    from forktune.models.io.locate import ModelLocation


class SavedStep(NamedTuple):
    folder: RunFolder
    step: int
    is_final: bool

    @property
    def checkpoint(self) -> Path:
        return self.folder.checkpoints / f"step-{self.step}"

    @property
    def model(self) -> Path:
        """Its weights as a plain model or adapter. A checkpoint's is written when it is first needed."""
        return self.folder.final if self.is_final else self.folder.snapshots / f"step-{self.step}"

    def make_model(self, trust_remote_code: bool, start: str | None = None) -> None:
        """`start` names the run's starting model, if that has moved."""
        if not self.is_final:
            from forktune.engine.runs import snapshots  # it needs torch, and itself finds models through this module

            snapshots.write_if_missing(self, trust_remote_code, start)


def step_at(name: str) -> SavedStep | None:
    """Return None if the path is no part of a run."""
    path = Path(name).expanduser()
    resolved = path.resolve()
    number = re.fullmatch(r"step-([1-9]\d*)", resolved.name)
    if number and resolved.parent.name in ("checkpoints", "snapshots") and _is_run(resolved.parents[1]):
        return SavedStep(RunFolder(resolved.parents[1]), int(number[1]), is_final=False)
    if path.name == "final" and path.is_dir() and _is_run(path.parent):
        path = path.parent
    if not _is_run(path):
        return None
    folder = RunFolder(path)
    if folder.final.exists():
        return SavedStep(folder, folder.final_step or 0, is_final=True)
    return SavedStep(folder, _step_of_stopped_run(folder), is_final=False)


def _is_run(path: Path) -> bool:
    return (path / "config.yaml").is_file() and RunFolder(path).is_run


def _step_of_stopped_run(folder: RunFolder) -> int:
    """Return its best step so far if it keeps one, and otherwise its newest."""
    from forktune.engine.runs import checkpoints  # it needs torch
    from forktune.engine.runs.best_step import BestStep

    steps = checkpoints.saved_steps(folder.checkpoints)
    if not steps:
        raise InputError(f"{folder.path} has not finished, and has no checkpoint. Run its training command again.")
    best = BestStep(folder.config())
    best.catch_up(folder.records("metrics.jsonl"), steps)
    return best.step or steps[0]


def find_model(name: str, revision: str | None = None, trust_remote_code: bool = False) -> "ModelLocation":
    """As `locate.find`, which takes a finished run. This takes a stopped one or a checkpoint too."""
    from forktune.models.io import locate  # it needs torch

    saved = step_at(name)
    if saved is not None and not saved.is_final:
        saved.make_model(trust_remote_code)
        name = str(saved.model.resolve())
    return locate.find(name, revision, trust_remote_code)


def lasting_name(name: str) -> str:
    """Return a name for the same model that works from any directory, and after a stopped run has gone on."""
    saved = step_at(name)
    path = saved.model if saved is not None and not saved.is_final else Path(name).expanduser()
    return str(path.resolve()) if path.is_dir() else name
