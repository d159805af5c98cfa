"""What the experiments share: training through the public API, and reading and drawing a run's logs."""

import contextlib
import gc
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.learning import spread
from forktune.engine import load_config, run
from forktune.engine.errors import AlreadyFinished
from forktune.engine.reports.page import curve
from forktune.engine.store.folder import RunFolder


def train(name: str, config: Any, overrides: Sequence[str] = (), rows: Any = None, held_out: Any = None) -> RunFolder:
    with contextlib.suppress(AlreadyFinished):
        run(load_config(config, [*overrides, f"output_dir=runs/{name}"]), rows, eval_data=held_out)
    gc.collect()
    return RunFolder(f"runs/{name}")


def before_and_after(folder: RunFolder, *keys: str) -> dict[str, list[float]]:
    summary = folder.read("summary.json")
    return {key: [round(summary[when][f"eval/{key}"], 4) for when in ("eval_before", "eval_after")] for key in keys}


def over_seeds(values: Sequence[float]) -> dict[str, Any]:
    """Return the mean of the seeds' figures, with its 95% interval. Each seed may have had its own rows."""
    return spread.with_interval(np.array(values)[:, None])


def held_out_samples(folder: RunFolder) -> tuple[list[Any], list[Any]]:
    """Return those of the starting model and those of the tuned one."""
    samples = [sample for sample in folder.records("samples.jsonl") if sample["split"] == "eval"]
    return [s for s in samples if s["step"] == 0], [s for s in samples if s["step"] == samples[-1]["step"]]


def draw_reward_and_kl(folder: RunFolder, file: str) -> None:
    figure = Figure(figsize=(8, 2.6), layout="constrained")
    steps = folder.read("summary.json")["steps"]
    for axes, (key, ends) in zip(
        figure.subplots(1, 2), before_and_after(folder, "reward/mean", "kl/mean").items(), strict=True
    ):
        axes.plot(*zip(*curve(folder, key), strict=True), label="training")
        axes.plot([0, steps], ends, "o", label="held out")
        axes.set(title=key, xlabel="step")
        axes.locator_params(axis="x", integer=True)
    axes.legend()
    figure.savefig(file, dpi=90)
