"""GRPO's five successors on the task of the `dapo` recipe."""

import statistics
from typing import Any

from matplotlib.figure import Figure

from benchmarks.learning.runs import before_and_after, train
from forktune.engine.reports.page import curve

_METHODS = ("dapo", "dr_grpo", "gspo", "cispo", "rloo")
_SEEDS = (0, 1)
_CURVES = ("reward/mean", "entropy", "response/length")


def five_methods() -> dict[str, Any]:
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    panels = dict(zip(_CURVES, figure.subplots(1, len(_CURVES)), strict=True))
    results = {}
    for method in _METHODS:
        runs = [train(f"{method}-{seed}", "dapo", [f"method={method}", f"seed={seed}"]) for seed in _SEEDS]
        results[method] = [before_and_after(folder, *_CURVES) for folder in runs]
        for key, axes in panels.items():
            by_step = zip(*(curve(folder, key) for folder in runs), strict=True)
            means = [statistics.fmean(value for _, value in points) for points in by_step]
            axes.plot(range(1, len(means) + 1), means, label=method)
            axes.set(title=key, xlabel="step")
            axes.locator_params(axis="x", integer=True)
    panels["reward/mean"].legend()
    figure.savefig("online-methods.png", dpi=90)
    return results
