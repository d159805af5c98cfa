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
    ref_logprobs: Tensor | None = None  # [answers], summed over tokens
    margin_rewards: Tensor | None = None  # [candidates, rewards]: MODPO's scores of each candidate

    @property
    def candidates(self) -> list[int]:
        """The candidate that each of the forks' answers belongs to, in order."""
        return [answer.candidate for fork in self.forks for answer in fork.answers]

    @property
    def candidate_count(self) -> int:
        return max(self.candidates) + 1


class Totals(NamedTuple):
    """Counts over a whole batch on all ranks. Dividing by these makes a loss independent of how the batch is split."""

    rows: int
    candidates: int
    chosen_tokens: float
    chosen_weight: float  # the sum of SFT's tokens' weights
    tokens: int  # with the prompts'
    forks: int = 0  # only a mixture of experts' router loss needs this, and only in training

    @classmethod
    def of(cls, rows: Iterable[Row]) -> "Totals":
        count = candidates = all_tokens = 0
        tokens = weight = 0.0
        for row in rows:
            count += 1
            candidates += len(row.example.candidates)
            tokens += row.chosen_tokens
            all_tokens += row.tokens
            weight += sum(sum(answer.scored_weights) for answer in row.answers if answer.candidate == CHOSEN)
        return cls(count, candidates, tokens, weight, all_tokens)


class Batch(NamedTuple):
    items: list[Item]  # this rank's
    totals: Totals


def first_candidates(items: Sequence[Item]) -> list[int]:
    """Return where each item's candidates begin among those of all the items."""
    return list(itertools.accumulate((item.candidate_count for item in items), initial=0))[:-1]


def sum_by_candidate(items: Sequence[Item], per_answer: Tensor) -> Tensor:
    """From [answers], in the order in which a pass over the items' forks gives them, to [all their candidates]."""
    slots = [
        first + candidate
        for first, item in zip(first_candidates(items), items, strict=True)
        for candidate in item.candidates
    ]
    index = torch.tensor(slots, dtype=torch.long, device=per_answer.device)
    return per_answer.new_zeros(sum(item.candidate_count for item in items)).index_add(0, index, per_answer)


def reference_logprobs(items: Sequence[Item], device: torch.device) -> Tensor | None:
    """Return [candidates of all the items], or None where the loss has no use for a reference."""
    per_answer = [item.ref_logprobs for item in items if item.ref_logprobs is not None]
    return sum_by_candidate(items, torch.cat(per_answer).to(device)) if per_answer else None


def row_indices(items: Sequence[Item]) -> list[int]:
    return [item.row.index for item in items]


class Pairs:
    """`chosen`, `rejected` and `corrupted` are [pairs] each, and index what `sum_by_candidate` gives."""

    def __init__(self, items: Sequence[Item], device: torch.device, has_media_term: bool = False) -> None:
        entries = []
        self.has_corrupted = []  # for each item
        for number, (item, first) in enumerate(zip(items, first_candidates(items), strict=True)):
            example = item.row.example
            # mDPO's corrupted candidates follow the row's own, in order. A row without media is its own corruption.
            to_corrupted = len(example.candidates) if item.candidate_count > len(example.candidates) else 0
            is_by_media = has_media_term and example.is_media_pair  # its second side is the corruption
            for better, worse in example.pairs:
                rejected, corrupted = (better, worse) if is_by_media else (worse, better + to_corrupted)
                entries.append((first + better, first + rejected, first + corrupted, number))
            self.has_corrupted.append(is_by_media or to_corrupted > 0)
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
