"""How sure a measured figure is, given that both the seeds and the test rows are only a sample."""

import math
from typing import Any

import numpy as np

_T = {2: 12.706, 3: 4.303, 4: 3.182, 5: 2.776}  # the 97.5th percentile of Student's t, for so many seeds
_Z = 1.96


def over_seeds(scores: np.ndarray) -> dict[str, Any]:
    """`scores` is [seeds, rows]."""
    return {"mean": _rounded(scores.mean()), "by seed": _rounded(scores.mean(1))}


def with_interval(scores: np.ndarray) -> dict[str, Any]:
    """Add a 95% interval, whose margin joins that of the seeds' means and that of the rows' in quadrature.

    Noise that belongs to one seed and one row counts in both, so it errs on the wide side. One seed is a fixed model.
    """
    seeds, rows = scores.shape
    of_seeds = _T[seeds] * scores.mean(1).std(ddof=1) / math.sqrt(seeds) if seeds > 1 else 0
    of_rows = _Z * scores.mean(0).std(ddof=1) / math.sqrt(rows) if rows > 1 else 0
    margin = math.hypot(of_seeds, of_rows)
    return over_seeds(scores) | {"interval": _rounded([scores.mean() - margin, scores.mean() + margin])}


def paired_difference(first: np.ndarray, second: np.ndarray) -> dict[str, Any]:
    """Return first − second, of [seeds, rows] each. It is clear if its interval leaves out 0."""
    difference = with_interval(first - second)
    low, high = difference["interval"]
    return difference | {"is clear": low > 0 or high < 0}


def lowest_among_best(scores: dict[float, np.ndarray]) -> float:
    """Choose the lowest setting that is within two standard errors of the best. Each has [rows] of the same rows.

    Between learning rates that tie, noise would otherwise decide, and the higher one is the likelier to diverge.
    """
    best = max(scores.values(), key=np.mean)

    def ties(own: np.ndarray) -> bool:
        shortfalls = best - own
        return shortfalls.mean() <= 2 * shortfalls.std(ddof=1) / math.sqrt(len(own))

    return min(setting for setting, own in scores.items() if ties(own))


def _rounded(values: Any) -> Any:
    return np.round(values, 3).tolist()
