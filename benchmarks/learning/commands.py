"""The experiments on the papers' claims run the product's own commands, side by side.

Each command has one thread, so its result does not depend on how many cores there are. What is finished is kept.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from forktune.engine.config import yaml_text
from forktune.engine.store.folder import RunFolder

Row = dict[str, Any]
Job = TypeVar("Job")
Result = TypeVar("Result")

_MAX_PROCESSES = 6  # each takes up to 2.5 GiB
_free_cores = threading.Semaphore(min(os.cpu_count() or 1, _MAX_PROCESSES))


def forktune(*arguments: object, cache: Path | None = None) -> None:
    command = ["forktune", *map(str, arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    if cache is not None:
        environment["FORKTUNE_CACHE"] = str(cache)
    with _free_cores:
        sys.stderr.write(" ".join(command[:3]) + "\n")  # in one piece, since other threads write too
        done = subprocess.run([sys.executable, "-m", *command], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed with status {done.returncode}:\n{done.stderr[-3000:]}")


def train(path: Path, config: dict[str, Any], is_timed: bool = False) -> RunFolder:
    """A timed run has a cache of its own, or else an earlier run would have paid for its reference and its rewards."""
    folder = RunFolder(str(path))
    file = _written_beside(path, config | {"output_dir": str(path)})
    if not folder.read("summary.json"):
        forktune("train", file, cache=path.with_name(f"{path.name}-cache") if is_timed else None)
    return folder


def sample(path: Path, config: dict[str, Any], *options: str) -> list[Row]:
    """These samples are measured, so the cut ones count too."""
    file = _written_beside(path, config)
    if not path.exists():
        try:
            forktune("sample", file, path, "--include-cut", *options)
        except RuntimeError as error:
            if "No row is left" not in str(error):
                raise
            path.touch()  # the model has diverged, and all its answers are empty
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def _written_beside(path: Path, config: dict[str, Any]) -> Path:
    return _written(path.with_name(f"{path.name}.yaml"), yaml_text.dump(config))


def _written(file: Path, text: str) -> Path:
    """Finished runs are reused, so their configs and data must be the ones that are wanted now."""
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8")
    elif file.read_text(encoding="utf-8") != text:
        raise RuntimeError(f"{file.resolve()} is from another design of this experiment. Give another --out.")
    return file


def overrides(settings: dict[str, Any]) -> list[str]:
    return [f"{key}={json.dumps(value)}" for key, value in settings.items()]


def side_by_side(work: Callable[[Job], Result], jobs: Iterable[Job]) -> dict[Job, Result]:
    """A job may wait for jobs of its own, so each has a thread. Only the commands are limited by the cores."""
    jobs = list(jobs)
    with ThreadPoolExecutor(len(jobs)) as pool:
        return dict(zip(jobs, pool.map(work, jobs), strict=True))


def write_rows(path: Path, rows: Iterable[Row]) -> str:
    return str(_written(path, "".join(json.dumps(row) + "\n" for row in rows)))


def plot_file(experiment: str, seed: int) -> str:
    return f"{experiment}-{seed}.png" if seed else f"{experiment}.png"
