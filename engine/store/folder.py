"""A run's folder: who may write to it, its files and its logs."""

import contextlib
import itertools
import json
import math
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import filelock
import numpy as np
import pydantic

from forktune.data.errors import InputError
from forktune.data.rendering.options import RenderOptions
from forktune.data.storage import atomic, remove
from forktune.engine.config import Config, dump_config, yaml_text
from forktune.engine.config.loading import RawConfig
from forktune.engine.store import provenance
from forktune.engine.store.state import FORMAT, RunRecord, Summary
from forktune.migration import records as migrated
from forktune.models.files.names import SNAPSHOTS, is_model

if TYPE_CHECKING:
    from forktune.models.files.locate import ModelLocation

_RUN_FILES = (
    "run.json", "config.yaml", "metrics.jsonl", "summary.json", "samples.jsonl", "skipped.jsonl", "trained-rows.npy",
    "report.html", "checkpoints", "final",
)  # fmt: skip
_WEIGHT_FILE = re.compile(r"(model(-\d+-of-\d+)?|adapter_model)\.safetensors(\.index\.json)?|adapter_config\.json")
HELD_OUT_ROWS = "held-out-scores.jsonl"
_LOGS = ("metrics.jsonl", "samples.jsonl", HELD_OUT_ROWS)

# The names under which run.json holds what a run began with. They are stored, so their spelling is fixed.
TRAINING_DATA = "training data"
HELD_OUT_DATA = "held-out data"
PYTHON_EPISODES = "list of tools and environments from Python"
PYTHON_REWARDS = "list of reward functions from Python"
STARTING_MODEL = "starting model"
REFERENCE = "reference model"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.checkpoints = self.path / "checkpoints"
        self.final = self.path / "final"
        self.snapshots = self.path / SNAPSHOTS

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder against other runs. The system lets go of the lock if this process is killed."""
        if self.path.is_file():
            raise InputError(f"output_dir {self.path} is a file. Name a folder.")
        is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock", blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"Another run is using {self.path}. Wait for it, or choose another output_dir.") from None
        try:
            yield
        finally:
            lock.release()
            if is_new and {path.name for path in self.path.iterdir()} <= {".lock"}:  # it never started
                remove(self.path)

    @property
    def has_progress(self) -> bool:
        """Before its first step a run has nothing to lose, so a corrected config may take its place."""
        metrics = self.path / "metrics.jsonl"
        return (metrics.exists() and metrics.stat().st_size > 0) or self.checkpoints.exists() or self.final.exists()

    @property
    def is_run(self) -> bool:
        """Other tools write a run.json too."""
        described = self.read("run.json")
        return isinstance(described.get("format"), int) and isinstance(described.get("content"), dict)

    @property
    def can_be_opened(self) -> bool:
        """As `is_run`, for a path that may be anything. Another tool's run.json need not even be JSON."""
        return (self.path / "config.yaml").is_file() and self.is_run

    def check_nothing_is_overwritten(self) -> None:
        """Call this before a folder that is not a run becomes one."""
        if is_model(self.path):
            raise InputError(f"output_dir {self.path} is a model's folder. Choose one of its own for the run.")
        for name in _RUN_FILES:
            if (self.path / name).exists():
                raise InputError(
                    f"{self.path} is not a run, and its {name} would be overwritten. Choose another output_dir."
                )

    @property
    def record(self) -> RunRecord:
        """It has only defaults until the run has begun."""
        try:
            return RunRecord(**migrated.run_record(self)) if self.is_run else RunRecord()
        except pydantic.ValidationError:
            raise InputError(f"{self.path / 'run.json'} is damaged. Restore it, or choose a new output_dir.") from None

    def update_record(self, **fields: Any) -> None:
        assert fields.keys() <= RunRecord.model_fields.keys()
        self.write("run.json", self.read("run.json") | fields)

    @property
    def summary(self) -> Summary:
        """It is empty until the run has finished."""
        return cast(Summary, self.read("summary.json"))

    def render_options(self, config: Config) -> RenderOptions:
        """Return the options with which the run's rows were tokenised."""
        return provenance.render_options(self.record.rendering, config.model.chat_template_kwargs)

    def check_started_from(self, start: "ModelLocation") -> None:
        if not start.has_fingerprint(self.record.content[STARTING_MODEL]):
            raise InputError(
                f"{start.folder} is not the model that {self.path} started from: its files differ. Put the original "
                "back, or give it with model.name=PATH."
            )

    def write_keys(self, name: str, keys: np.ndarray) -> None:
        """Store the keys of some rows, as `data/split_groups.py` makes them."""
        with atomic(self.path / name, durable=True) as draft, draft.open("wb") as file:
            np.save(file, np.unique(keys))

    def read_keys(self, name: str, other_fix: str = "") -> np.ndarray:
        try:
            return np.load(self.path / name)
        except (OSError, ValueError, EOFError):
            raise InputError(f"{self.path / name} is missing or damaged. Copy it again{other_fix}.") from None

    def begin(self, config: Config, record: dict[str, Any], skipped: Iterable[Any]) -> None:
        for leftover in (*self.path.glob(".*.partial"), *self.checkpoints.glob(".*.partial")):
            remove(leftover)
        self.update_record(**record, **({} if self.has_progress else {"format": FORMAT}))
        self._write_lines("config.yaml", [yaml_text.dump(dump_config(config))])
        self.write_records("skipped.jsonl", skipped)

    @property
    def last_logged_step(self) -> int:
        return max((record["step"] for record in self.records("metrics.jsonl")), default=0)

    def cut_logs(self, steps_done: int, logged_steps: int) -> None:
        """Drop what will be written again. A step's own samples are written before it is saved, and the rest after."""
        for name in _LOGS:
            earlier = self.records(name) if steps_done else ()
            kept = (
                record
                for record in earlier
                if record["step"] <= (steps_done if record.get("split") == "train" else logged_steps)
            )
            self.write_records(name, kept)

    @property
    def final_step(self) -> int | None:
        """The step whose weights are in final/. The run may have been extended since."""
        return provenance.read(self.final).get("step") or self.summary.get("steps")

    @property
    def was_extended(self) -> bool:
        """Say whether training began again after final/ was written."""
        asked_for = self.record.steps
        ended_at = max(self.final_step or 0, self.summary.get("steps", 0))  # the best may be earlier
        return asked_for > (ended_at or math.inf)

    @contextlib.contextmanager
    def new_final(self) -> Iterator[Path]:
        """Yield a folder that then replaces final/, keeping any files that the user put there."""
        with atomic(self.final, durable=True, keep_old=self._keep_as_snapshot) as draft:
            if self.final.exists():
                shutil.copytree(self.final, draft, ignore=self._weight_files)
            draft.mkdir(exist_ok=True)
            yield draft

    def _keep_as_snapshot(self, old_final: Path) -> None:
        """Other runs may be built on it. They know it by its bytes, so another model of that step is no substitute."""
        step = provenance.read(old_final).get("step") or self.summary.get("steps", 0)
        names = itertools.chain([f"step-{step}"], (f"step-{step}.{number}" for number in itertools.count(2)))
        self.snapshots.mkdir(exist_ok=True)
        old_final.rename(next(path for name in names if not (path := self.snapshots / name).exists()))

    def _weight_files(self, folder: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(folder) == self.final and _WEIGHT_FILE.fullmatch(name)]

    def config(self, overrides: Iterable[str] = ()) -> Config:
        return self.stored_config().overridden(list(overrides)).checked()

    def stored_config(self) -> RawConfig:
        if not (self.path / "config.yaml").exists() or not self.is_run:
            raise InputError(f"{self.path} is not a run's folder. Give the output_dir of a run.")
        version = self.read("run.json")["format"]
        if version > FORMAT:
            raise InputError(
                f"{self.path} has format {version}, and this version reads up to {FORMAT}. Upgrade Forktune."
            )
        given = RawConfig.read(self.path / "config.yaml")
        return given.with_tree(migrated.config_tree(self, given.tree))

    def read(self, name: str) -> dict[str, Any]:
        """Return a JSON file's content, which is empty if the file is not there or holds no object."""
        try:
            content = json.loads((self.path / name).read_text(encoding="utf-8"))
        except FileNotFoundError:
            return {}
        except ValueError:
            raise InputError(f"{self.path / name} is damaged. Restore it, or choose a new output_dir.") from None
        return content if isinstance(content, dict) else {}

    def write(self, name: str, content: dict[str, Any]) -> None:
        self._write_lines(name, [json.dumps(content, indent=2) + "\n"])

    def write_records(self, name: str, records: Iterable[dict[str, Any]]) -> None:
        self._write_lines(name, map(_line, records))

    def records(self, name: str) -> Iterator[dict[str, Any]]:
        """Yield a log's objects. A last line without its end is still being written, or its writer was killed."""
        with contextlib.suppress(FileNotFoundError), (self.path / name).open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):
                    return
                try:
                    yield json.loads(line)
                except ValueError:
                    raise InputError(f"{self.path / name}, line {number}: not valid JSON. Fix or delete it.") from None

    def held_out_rows(self, step: int) -> list[dict[str, Any]]:
        """Return the record of each held-out row in that step's evaluation."""
        return [record for record in self.records(HELD_OUT_ROWS) if record["step"] == step]

    def append(self, name: str, records: Iterable[dict[str, Any]]) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.writelines(map(_line, records))

    def flush_logs(self) -> None:
        """Put the logs on disk, so that a checkpoint is never ahead of them by more than its own step."""
        for name in _LOGS:
            with (self.path / name).open("ab") as file:
                os.fsync(file.fileno())

    def _write_lines(self, name: str, lines: Iterable[str]) -> None:
        with atomic(self.path / name, durable=True) as draft, draft.open("w", encoding="utf-8") as file:
            file.writelines(lines)


def saved_steps(root: Path) -> list[int]:
    """Return the checkpoints' steps, the newest first."""
    numbers = [path.name.removeprefix("step-") for path in root.glob("step-*")]
    return sorted((int(number) for number in numbers if number.isdecimal() and number[0] != "0"), reverse=True)


def _line(record: dict[str, Any]) -> str:
    return json.dumps(record, ensure_ascii=False) + "\n"
