"""How sure a measured difference is."""

from typing import Any

import numpy as np

_RESAMPLES = 2000


def over_seeds(scores: np.ndarray) -> dict[str, Any]:
    """`scores` is [seeds, rows]."""
    return {"mean": _rounded(scores.mean()), "by seed": _rounded(scores.mean(1))}


def paired_difference(first: np.ndarray, second: np.ndarray) -> dict[str, Any]:
    """Return first − second, of [seeds, rows] each, with a 95% bootstrap interval over the rows.

    That interval knows nothing of the seeds, so a difference is clear only where every seed has its sign too.
    """
    differences = first - second
    by_row = differences.mean(0)
    resampled = np.random.default_rng(0).choice(by_row, (_RESAMPLES, len(by_row))).mean(1)
    interval = np.percentile(resampled, (2.5, 97.5))
    signs = set(np.sign([*interval, *differences.mean(1)]))
    return over_seeds(differences) | {"interval": _rounded(interval), "is clear": signs in ({1}, {-1})}


def _rounded(values: Any) -> Any:
    return np.round(values, 3).tolist()
