"""The batch of a method that learns from given answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from forktune.data.fork import Fork
from forktune.data.row import Row


@dataclass(frozen=True)
class Item:
    """A row as the model takes it. A micro-batch never splits one."""

    row: Row
    forks: list[Fork]
    ref_logps: Tensor | None = None  # [answers], summed over tokens
    margin_rewards: Tensor | None = None  # [2, rewards]: MODPO's scores of the chosen and the rejected answer

    @property
    def sides(self) -> list[int]:
        """The side that each of the forks' answers belongs to, in order."""
        return [answer.side for fork in self.forks for answer in fork.answers]


class Totals(NamedTuple):
    """Counts over a whole batch on all ranks. Dividing by these makes a loss independent of how the batch is split."""

    rows: int
    chosen_tokens: int
    forks: int = 0  # only a mixture of experts' router loss needs this, and only in training


class Batch(NamedTuple):
    items: list[Item]  # this rank's
    totals: Totals


class BySide(NamedTuple):
    """[items] each, and 0 for a side that an item does not have."""

    chosen: Tensor
    rejected: Tensor
    corrupted: Tensor


def sum_by_side(items: Sequence[Item], per_answer: Tensor) -> BySide:
    """`per_answer` is [answers], in the order of the items' forks, as a pass over them gives it."""
    side_count = len(BySide._fields)
    slots = [number * side_count + side for number, item in enumerate(items) for side in item.sides]
    index = torch.tensor(slots, dtype=torch.long, device=per_answer.device)
    sums = per_answer.new_zeros(len(items) * side_count).index_add(0, index, per_answer)
    return BySide(*sums.view(len(items), side_count).unbind(1))
