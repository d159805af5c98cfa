"""The paired change of each metric from the starting model to the tuned one, and whether it is more than noise."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from forktune.engine.config import Config
from forktune.engine.metrics.definitions import GENERATED, HIGHER, LOWER, NEITHER, deciding, describe, format_value

RowRecord = dict[str, Any]  # a held-out row in one evaluation: its "figures", its "prompt_id", and what to show of it
CHOOSES = "chooses_best_step"  # true in the record of a row that `train.keep_best` goes by
Verdict = Literal["better", "worse", "higher", "lower", "noise"]

_RESAMPLES = 2000
_PERCENTILES = (2.5, 97.5)
_SIGN_FLIPS = 10_000
_DRAWS_AT_ONCE = 2**20
_ALPHA = 0.025  # how often noise alone may pass for a change, in each direction
_MIN_CHANGE = 0.005  # of a metric's size; see `_size`
_SMALL_ERROR = 0.01  # the least size of a metric whose best is 0. An error rate from 2% to 1.6% is a large gain.
# Each accuracy counts the signs of some rewards: a pair's margin, or else KTO's own.
_ACCURACIES = {
    "eval/rewards/accuracies": ("eval/rewards/margins", "eval/rewards/chosen", "eval/rewards/rejected"),
    "eval/rewards/corrupted_accuracies": ("eval/rewards/corrupted_margins",),
}
_CHANCE = 0.5
_ROUNDING = 0.01  # of a reward that should be 0

# For a metric that fell and for one that rose, by which way is better.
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
    negligible: bool = False  # it is too small to matter, so its verdict is "noise" however regular it is


class _Paired(NamedTuple):
    """One metric of the rows that have it in both evaluations. Each array is [rows]."""

    prompt_ids: np.ndarray
    old: np.ndarray
    new: np.ndarray


def paired_changes(
    config: Config, start: Sequence[RowRecord], tuned: Sequence[RowRecord], is_from_start: bool = True
) -> dict[str, Change]:
    """Return the change of each metric, over the rows that have it in both evaluations."""
    if len(start) != len(tuned):  # the start's rows are not in the log
        return {}
    before = [record["figures"] for record in start]
    if is_from_start and _all_rewards_tie(before):
        before = [metrics | dict.fromkeys(_ACCURACIES, _CHANCE) for metrics in before]
    paired = {}
    for key in dict.fromkeys(key for record in tuned for key in record["figures"]):
        rows = [
            (record["prompt_id"], metrics[key], record["figures"][key])
            for metrics, record in zip(before, tuned, strict=True)
            if key in metrics and key in record["figures"]
        ]
        if rows:
            paired[key] = _Paired(*map(np.array, zip(*rows, strict=True)))

    # Any one of these can make the verdict "better", so they share its false alarms (Bonferroni).
    of_verdict = deciding(paired)
    changes = {}
    for key, metric in paired.items():
        alpha = _ALPHA / len(of_verdict) if key in of_verdict else _ALPHA
        better = describe(key, config).better
        changes[key] = _change(metric, better, alpha, _is_negligible(key, paired, better))
    return changes


def interval(config: Config, key: str, change: Change) -> str:
    """Where every prompt changed alike, so does every resample, and "+50% to +50%" would look like a bug."""
    low, high = (format_value(bound, describe(key, config), "+") for bound in (change.low, change.high))
    return f"{low} on every prompt" if math.isclose(change.low, change.high) else f"{low} to {high}"


def is_from_chance(key: str, change: Change) -> bool:
    return key in _ACCURACIES and change.start == _CHANCE


def _all_rewards_tie(by_row: list[dict[str, float]]) -> bool:
    """A model that is its own reference has an accuracy of 0, and any training at all would seem to raise that."""
    rewards = [
        metrics.get(f"eval/rewards/{candidate}", 0) for metrics in by_row for candidate in ("chosen", "rejected")
    ]
    return all(abs(reward) < _ROUNDING for reward in rewards)


def _is_negligible(key: str, paired: dict[str, _Paired], better: int) -> bool:
    _, old, new = paired[key]
    # A margin of 0.00002 wins its pair, so an accuracy can leap while the model stays as it was.
    counted = [paired[name] for name in _ACCURACIES.get(key, ()) if name in paired]
    if counted and all(np.abs(reward.new - reward.old).mean() < _MIN_CHANGE for reward in counted):
        return True
    return bool(abs((new - old).mean()) < _MIN_CHANGE * _size(key, old, new, better))


def _size(key: str, old: np.ndarray, new: np.ndarray, better: int) -> float:
    """That is its starting value, or 1 near 0. A reward may have any unit and offset, so its range bounds that."""
    start = float(old.mean())
    is_error = better == LOWER and start >= 0 and not key.startswith("eval/rewards/")
    size = max(abs(start), _SMALL_ERROR if is_error else 1.0)
    is_reward = key.startswith((GENERATED, "eval/reward/"))
    return min(size, float(np.ptp(np.concatenate([old, new])))) if is_reward else size


def _change(metric: _Paired, better: int, alpha: float, is_negligible: bool) -> Change:
    """Rows with the same prompt are not independent, so it is the prompts that are resampled."""
    prompt_ids, old, new = metric
    _, prompt_of_row = np.unique(prompt_ids, return_inverse=True)
    sums = np.bincount(prompt_of_row, weights=new - old)  # [prompts]
    counts = np.bincount(prompt_of_row)
    resampled = [sums[drawn].sum(1) / counts[drawn].sum(1) for drawn in _draws(_RESAMPLES, len(sums), len(sums))]
    low, high = np.percentile(np.concatenate(resampled), _PERCENTILES)

    verdict: Verdict = "noise"
    if (low > 0 or high < 0) and not is_negligible and _sign_flip_p_value(sums) <= alpha:
        verdict = _VERDICTS[better][bool(low > 0)]
    means = float(old.mean()), float(new.mean()), float((new - old).mean())
    return Change(*means, float(low), float(high), len(sums), verdict, is_negligible)


def _sign_flip_p_value(sums: np.ndarray) -> float:
    """Return how often the prompts' changes add up to as much when each takes a random sign.

    This permutation test is exact for few prompts too, where a bootstrap is too sure.
    """
    changed = sums[sums != 0] * np.sign(sums.sum())
    # The total is no less where the changes that were flipped add up to 0 or less.
    flipped = np.concatenate([is_flipped @ changed for is_flipped in _draws(_SIGN_FLIPS, len(changed), 2)])
    rounding = 1e-9 * np.abs(changed).max()
    return float((flipped <= rounding).mean())


def _draws(count: int, length: int, below: int) -> Iterator[np.ndarray]:
    """Yield random integers, [count, length] in all, in parts that fit in memory. They are the same each time."""
    random = np.random.default_rng(0)
    at_once = max(1, _DRAWS_AT_ONCE // length)
    for done in range(0, count, at_once):
        yield random.integers(below, size=(min(at_once, count - done), length))


def to_json(changes: dict[str, Change]) -> dict[str, Any]:
    return {key: change._asdict() for key, change in changes.items()}
