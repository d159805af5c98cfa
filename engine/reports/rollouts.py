"""The training samples that a report lets one browse: a bounded choice, from one pass over samples.jsonl."""

import heapq
import itertools
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from forktune.engine.store.folder import RunFolder

_STEPS = 20
_SAMPLES_OF_A_STEP = 24
_SAMPLES_OF_A_GROUP = 8
_GROUPS_OF_A_STEP = 6
_EXTREME_GROUPS = 4  # of the whole run, at each end

Sample = dict[str, Any]  # a line of samples.jsonl
Anything = TypeVar("Anything")


class ShownGroup(NamedTuple):
    mean_reward: float
    number: int  # among the run's groups
    size: int
    samples: list[Sample]  # from the best


class Rollouts(NamedTuple):
    groups: list[ShownGroup]
    total: int  # of the run's samples
    labels: list[str]  # of its rewards


def choose(folder: RunFolder, last_step: int) -> Rollouts:
    """Of some steps, take prompts from the best to the worst. Add the best and the worst prompts of the whole run."""
    steps = set(_spread(range(1, last_step + 1), _STEPS))
    shown: list[ShownGroup] = []
    best: list[ShownGroup] = []
    worst: list[ShownGroup] = []
    numbers = itertools.count()
    total = 0
    of_training = (sample for sample in folder.records("samples.jsonl") if sample["split"] == "train")
    for step, of_step in itertools.groupby(of_training, lambda sample: sample["step"]):
        by_prompt = itertools.groupby(of_step, lambda sample: (sample.get("place"), sample["prompt"]))
        groups = sorted((_group(list(samples), next(numbers)) for _, samples in by_prompt), reverse=True)
        total += sum(group.size for group in groups)
        if step in steps:
            shown += _spread(groups, min(_GROUPS_OF_A_STEP, _SAMPLES_OF_A_STEP // len(groups[0].samples)))
        if any("reward" in group.samples[0] for group in groups):
            best = heapq.nlargest(_EXTREME_GROUPS, best + groups)
            worst = heapq.nsmallest(_EXTREME_GROUPS, worst + groups)

    distinct = {group.number: group for group in shown + best + worst}.values()
    groups = sorted(distinct, key=lambda group: (group.samples[0]["step"], group.mean_reward), reverse=True)
    labels = (label for group in groups for sample in group.samples for label in sample.get("rewards", ()))
    return Rollouts(groups, total, list(dict.fromkeys(labels)))


def _group(samples: list[Sample], number: int) -> ShownGroup:
    samples.sort(key=lambda sample: -sample.get("reward", 0))
    rewards = [sample.get("reward", 0) for sample in samples if "failure" not in sample]
    return ShownGroup(statistics.fmean(rewards or [0]), number, len(samples), _spread(samples, _SAMPLES_OF_A_GROUP))


def _spread(items: Sequence[Anything], count: int) -> list[Anything]:
    """Return up to `count` at even distances, with the first and the last."""
    if len(items) <= count:
        return list(items)
    return [items[round(number * (len(items) - 1) / (count - 1))] for number in range(count)]
