"""The batch of a method that learns from given answers, and the pairs among its answers."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from forktune.data.fork import CHOSEN, Fork
from forktune.data.row import Row


@dataclass(frozen=True)
class Item:
    """A row as the model takes it. A micro-batch never splits one."""

    row: Row
    forks: list[Fork]
    ref_logps: Tensor | None = None  # [answers], summed over tokens
    margin_rewards: Tensor | None = None  # [sides, rewards]: MODPO's scores of each side

    @property
    def sides(self) -> list[int]:
        """The side that each of the forks' answers belongs to, in order."""
        return [answer.side for fork in self.forks for answer in fork.answers]

    @property
    def side_count(self) -> int:
        return max(self.sides) + 1


class Totals(NamedTuple):
    """Counts over a whole batch on all ranks. Dividing by these makes a loss independent of how the batch is split."""

    rows: int
    sides: int
    chosen_tokens: float
    chosen_weight: float  # the sum of SFT's tokens' weights
    forks: int = 0  # only a mixture of experts' router loss needs this, and only in training

    @classmethod
    def of(cls, rows: Iterable[Row]) -> "Totals":
        count = sides = 0
        tokens = weight = 0.0
        for row in rows:
            count += 1
            sides += len(row.example.branches)
            tokens += row.chosen_tokens
            weight += sum(sum(answer.scored_weights) for answer in row.answers if answer.side == CHOSEN)
        return cls(count, sides, tokens, weight)


class Batch(NamedTuple):
    items: list[Item]  # this rank's
    totals: Totals


def first_sides(items: Sequence[Item]) -> list[int]:
    """Return where each item's sides begin among those of all the items."""
    return list(itertools.accumulate((item.side_count for item in items), initial=0))[:-1]


def sum_by_side(items: Sequence[Item], per_answer: Tensor) -> Tensor:
    """From [answers], in the order in which a pass over the items' forks gives them, to [sides of all the items]."""
    slots = [first + side for first, item in zip(first_sides(items), items, strict=True) for side in item.sides]
    index = torch.tensor(slots, dtype=torch.long, device=per_answer.device)
    return per_answer.new_zeros(sum(item.side_count for item in items)).index_add(0, index, per_answer)


def reference_logps(items: Sequence[Item], device: torch.device) -> Tensor | None:
    """Return [sides of all the items], or None where the loss has no use for a reference."""
    per_answer = [item.ref_logps for item in items if item.ref_logps is not None]
    return sum_by_side(items, torch.cat(per_answer).to(device)) if per_answer else None


def row_indices(items: Sequence[Item]) -> list[int]:
    return [item.row.index for item in items]


class Pairs:
    """`chosen`, `rejected` and `corrupted` are [pairs] each, and index what `sum_by_side` gives."""

    def __init__(self, items: Sequence[Item], device: torch.device) -> None:
        entries = []
        for number, (item, first) in enumerate(zip(items, first_sides(items), strict=True)):
            example = item.row.example
            # mDPO's corrupted sides follow the row's own, in the same order. A row without media is its own corruption.
            to_corrupted = len(example.branches) if item.side_count > len(example.branches) else 0
            for better, worse in example.pairs:
                entries.append((first + better, first + worse, first + better + to_corrupted, number))
        table = torch.tensor(entries, dtype=torch.long, device=device).view(-1, 4)
        self.chosen, self.rejected, self.corrupted, self._rows = table.unbind(1)
        self._counts = torch.tensor([len(item.row.example.pairs) for item in items], device=device)

    def mean_by_row(self, per_pair: Tensor) -> Tensor:
        """From [pairs] to [rows], so that a row weighs the same however many pairs it has."""
        per_pair = per_pair.float()
        return per_pair.new_zeros(len(self._counts)).index_add(0, self._rows, per_pair) / self._counts

    def metrics(self, per_pair: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: self.mean_by_row(values.detach()) for name, values in per_pair.items()}


def reward_metrics(chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
    """The metrics of every method that learns from pairs. The rewards are [pairs] each."""
    return {
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/margins": chosen - rejected,
        "rewards/accuracies": chosen > rejected,
    }
