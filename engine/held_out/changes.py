"""The paired change of each figure from the starting model to the tuned one, with a bootstrap interval."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from forktune.engine.config import Config
from forktune.engine.held_out.figures import HIGHER, LOWER, NEITHER, describe

RowRecord = dict[str, Any]  # a held-out row in one evaluation: its "figures", its "prompt_id", and what to show of it
Verdict = Literal["better", "worse", "higher", "lower", "noise"]

_RESAMPLES = 2000
_PERCENTILES = (2.5, 97.5)
# With fewer, the bootstrap is too sure: five changes that all point one way happen by chance once in 16 times.
_FEWEST_CHANGED_PROMPTS = 6
_ACCURACIES = ("eval/rewards/accuracies", "eval/rewards/corrupted_accuracies")
_CHANCE = 0.5
_ROUNDING = 0.01  # of a reward that should be 0

# For a figure that fell and for one that rose, by which way is better.
_VERDICTS: dict[int, tuple[Verdict, Verdict]] = {
    HIGHER: ("worse", "better"),
    LOWER: ("better", "worse"),
    NEITHER: ("lower", "higher"),
}


class Change(NamedTuple):
    start: float
    tuned: float
    change: float
    low: float  # of its 95% interval
    high: float
    prompts: int
    verdict: Verdict


def paired_changes(config: Config, start: Sequence[RowRecord], tuned: Sequence[RowRecord]) -> dict[str, Change]:
    """Return the change of each figure, over the rows that have it in both evaluations."""
    if len(start) != len(tuned):  # the start's rows are not in the log
        return {}
    before = [record["figures"] for record in start]
    if _all_rewards_tie(before):
        before = [figures | dict.fromkeys(_ACCURACIES, _CHANCE) for figures in before]
    changes = {}
    for key in dict.fromkeys(key for record in tuned for key in record["figures"]):
        pairs = [
            (record["prompt_id"], figures[key], record["figures"][key])
            for figures, record in zip(before, tuned, strict=True)
            if key in figures and key in record["figures"]
        ]
        if pairs:
            prompt_ids, old, new = map(np.array, zip(*pairs, strict=True))
            changes[key] = _change(prompt_ids, old, new, describe(key, config).better)
    return changes


def is_from_chance(key: str, change: Change) -> bool:
    return key in _ACCURACIES and change.start == _CHANCE


def _all_rewards_tie(by_row: list[dict[str, float]]) -> bool:
    """A model that is its own reference has an accuracy of 0, and any training at all would seem to raise that."""
    rewards = [figures.get(f"eval/rewards/{side}", 0) for figures in by_row for side in ("chosen", "rejected")]
    return all(abs(reward) < _ROUNDING for reward in rewards)


def _change(prompt_ids: np.ndarray, old: np.ndarray, new: np.ndarray, better: int) -> Change:
    """The arrays are [rows]. Rows with the same prompt are not independent, so it is the prompts that are resampled."""
    _, prompt_of_row = np.unique(prompt_ids, return_inverse=True)
    sums = np.bincount(prompt_of_row, weights=new - old)  # [prompts]
    counts = np.bincount(prompt_of_row)
    random = np.random.default_rng(0)
    resampled = []
    for _ in range(_RESAMPLES):
        drawn = random.integers(len(sums), size=len(sums))
        resampled.append(sums[drawn].sum() / counts[drawn].sum())
    low, high = np.percentile(resampled, _PERCENTILES)

    verdict: Verdict = "noise"
    if (low > 0 or high < 0) and np.count_nonzero(sums) >= _FEWEST_CHANGED_PROMPTS:
        verdict = _VERDICTS[better][bool(low > 0)]
    means = float(old.mean()), float(new.mean()), float((new - old).mean())
    return Change(*means, float(low), float(high), len(sums), verdict)


def to_json(changes: dict[str, Change]) -> dict[str, Any]:
    return {key: change._asdict() for key, change in changes.items()}
