"""Which step of which run a path stands for: a run, its final/, or one of its checkpoints."""

import contextlib
import dataclasses
import re
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from forktune.data.errors import InputError
from forktune.engine.store import pins, provenance
from forktune.engine.store.best_step import best_so_far
from forktune.engine.store.folder import RunFolder, saved_steps
from forktune.engine.store.pins import Pins
from forktune.migration import records as migrated

if TYPE_CHECKING:
    from forktune.models.files.locate import ModelLocation


class SavedStep(NamedTuple):
    folder: RunFolder
    step: int
    is_final: bool
    copy: str = ""  # such as ".2", for a second snapshot of the step

    @property
    def checkpoint(self) -> Path:
        return self.folder.checkpoints / f"step-{self.step}"

    @property
    def model(self) -> Path:
        """Its weights as a plain model or adapter. A checkpoint's is written when it is first needed."""
        return self.folder.final if self.is_final else self.folder.snapshots / f"step-{self.step}{self.copy}"

    def make_model(self, trust_remote_code: bool, start: str | None = None) -> None:
        """`start` names the run's starting model, if that has moved."""
        if not self.is_final:
            from forktune.engine.store import snapshots  # it needs torch, and itself finds models through this module

            snapshots.write_if_missing(self, trust_remote_code, start)


def step_at(name: str) -> SavedStep | None:
    """Return None if the path is no part of a run."""
    path = Path(name).expanduser()
    resolved = path.resolve()
    number = re.fullmatch(r"step-([1-9]\d*)(\.\d+)?", resolved.name)
    if number and resolved.parent.name in ("checkpoints", "snapshots") and RunFolder(resolved.parents[1]).can_be_opened:
        return SavedStep(RunFolder(resolved.parents[1]), int(number[1]), is_final=False, copy=number[2] or "")
    if path.name == "final" and path.is_dir() and RunFolder(path.parent).can_be_opened:
        path = path.parent
    if not RunFolder(path).can_be_opened:
        return None
    folder = RunFolder(path)
    if folder.final.exists():
        return SavedStep(folder, folder.final_step or 0, is_final=True)
    return SavedStep(folder, _step_of_stopped_run(folder), is_final=False)


def _step_of_stopped_run(folder: RunFolder) -> int:
    """Return its best step so far if it keeps one, and otherwise its newest."""
    steps = saved_steps(folder.checkpoints)
    if not steps:
        raise InputError(f"{folder.path} has not finished, and has no checkpoint. Run its training command again.")
    return best_so_far(folder, folder.config()).step or steps[0]


def find_model(name: str, revision: str | None = None, trust_remote_code: bool = False) -> "ModelLocation":
    """As `locate.find`, but it takes a stopped run or a checkpoint too, and obeys the pins that are in force."""
    saved = _pinned_step(name, trust_remote_code)
    if saved is None:
        return pins.in_force().find(name, revision, trust_remote_code)
    saved.make_model(trust_remote_code)
    return _own_model(saved, revision, trust_remote_code)


def _own_model(saved: SavedStep, revision: str | None, trust_remote_code: bool) -> "ModelLocation":
    """Locate the step's model, on the commit of its base that its own run recorded."""
    from forktune.models.files import locate  # it needs torch

    recorded = Pins.of(saved.folder).commits
    location = locate.find(str(saved.model.resolve()), revision, trust_remote_code, recorded)
    if not location.commits.keys() <= recorded.keys():
        location = migrated.on_its_base(location, saved.folder)
    return dataclasses.replace(location, commits={})


def _pinned_step(name: str, trust_remote_code: bool = False) -> SavedStep | None:
    """As `step_at`. But a run that has gone on since it was pinned stands for the model that it had then."""
    path = Path(name).expanduser()
    run = RunFolder(path.parent if path.name == "final" and not RunFolder(path).can_be_opened else path)
    digests = pins.in_force().digests
    if digests and run.snapshots.is_dir() and run.can_be_opened:
        for saved in _models_of(run):
            with contextlib.suppress(InputError):  # one that cannot be opened is not the one
                location = _own_model(saved, None, trust_remote_code)
                location.download_weights()
                if location.has_fingerprint(*digests):
                    return saved
    return step_at(name)


def _models_of(run: RunFolder) -> list[SavedStep]:
    """Return those on disk, in the order in which the run's name may have meant them: each final/, the newest first."""
    paths = [path for path in (run.final, *run.snapshots.glob("step-*")) if path.is_dir()]

    def order(saved: SavedStep) -> tuple[bool, bool, int]:
        return not saved.is_final, "checkpoint" in provenance.read(saved.model), -saved.step

    return sorted(filter(None, (step_at(str(path)) for path in paths)), key=order)


def absolute_model_name(name: str, of_run: RunFolder | None = None) -> str:
    """Return a name for a model of `of_run` that works from any directory, and after a stopped run has gone on."""
    with Pins.of(of_run).applied():
        saved = _pinned_step(name)
    path = saved.model if saved is not None and not saved.is_final else Path(name).expanduser()
    return str(path.resolve()) if path.is_dir() else name
