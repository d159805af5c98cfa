"""KTO: each answer is good or bad, and is moved away from a baseline that the whole batch shares.

Its step is `OfflineMethod.step`. The baseline is taken before that step's first pass with gradients, so it is the same
for any micro-batch size and any number of ranks.
"""

import dataclasses
import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from forktune.data.fork import Answer, Fork
from forktune.data.row import Row
from forktune.data.rows import Rows
from forktune.engine.distributed.accumulator import MetricAccumulator
from forktune.engine.distributed.micro_batches import score_forks
from forktune.engine.methods.items import Batch, Item, Totals, reference_logprobs, sum_by_candidate
from forktune.engine.methods.offline import OfflineMethod
from forktune.losses import UnpairedLoss
from forktune.models.scoring.scores import Scores


@dataclass(frozen=True)
class _LabelledItem(Item):
    mismatched: Fork | None = None  # its prompt with the previous row's answers; None in a batch of one row
    baseline: float = 0.0


class Unpaired(OfflineMethod):
    def loss(self, items: list[Any], scores: Scores, totals: Totals, metrics: MetricAccumulator) -> Tensor:
        device = scores.logprobs.device
        labels = [is_good for item in items for is_good in item.row.example.labels]
        logprobs = sum_by_candidate(items, scores.logprobs.sum(-1))  # [answers, T] to [candidates]
        baseline = items[0].baseline
        tensors = {
            "policy": logprobs,
            "desirable": torch.tensor(labels, device=device),
            "baseline": logprobs.new_tensor(baseline),
        }
        reference = reference_logprobs(items, device)
        if reference is not None:
            tensors["ref"] = reference
        result = self.loss_function(tensors, UnpairedLoss)

        good = [number for number, is_good in enumerate(labels) if is_good]
        bad = [number for number, is_good in enumerate(labels) if not is_good]
        rows = [item.row.index for item in items for _ in item.row.example.labels]
        for name, candidates in (("chosen", good), ("rejected", bad)):
            values = {f"rewards/{name}": result.rewards[candidates], f"logps/{name}": logprobs[candidates]}
            metrics.add(values, [rows[candidate] for candidate in candidates])
        is_right = torch.cat([result.rewards[good] > 0, result.rewards[bad] < 0])
        metrics.add({"rewards/accuracies": is_right}, [rows[candidate] for candidate in good + bad])
        metrics.add({"kto/baseline": torch.full_like(logprobs, baseline)})

        loss = result.losses.sum() / totals.candidates
        if self.config.loss.sft_weight:
            nll = -logprobs[good].sum() / max(totals.chosen_tokens, 1)  # a batch may have no good answer
            metrics.add_normalized({"loss/sft": nll})
            loss = loss + self.config.loss.sft_weight * nll
        return loss

    def with_frozen_scores(self, items: list[Any]) -> list[Item]:
        baseline = self._baseline([item.mismatched for item in items if item.mismatched is not None])
        return super().with_frozen_scores([dataclasses.replace(item, baseline=baseline) for item in items])

    def _baseline(self, mismatched: list[Fork]) -> float:
        """Return the mean log-ratio of the whole batch's mismatched answers, or 0 if that is less."""
        reference = self.models.reference
        if reference is None or "baseline" not in self.loss_function.inputs:
            return 0.0
        of_policy = score_forks(self.batcher, self.models.policy, mismatched)
        of_reference = reference.score(mismatched, are_samples=False)  # not cached: the next epoch matches others
        log_ratios = [
            log_ratio
            for policy, frozen in zip(of_policy, of_reference, strict=True)
            for log_ratio in (policy.logprobs.sum(-1) - frozen.logprobs.sum(-1)).tolist()
        ]
        log_ratios = self.processes.all_gather(log_ratios)
        return max(0.0, math.fsum(log_ratios) / max(len(log_ratios), 1))

    def load(self, rows: list[Row], epoch: int, all_rows: Rows) -> Batch:
        batch = super().load(rows, epoch, all_rows)
        previous = {row.index: rows[number - 1] for number, row in enumerate(rows)}  # the first takes the last
        items: list[Item] = []
        for item in batch.items:
            mismatched = self._mismatched(item, previous[item.row.index]) if len(rows) > 1 else None
            items.append(_LabelledItem(item.row, item.forks, mismatched=mismatched))
        return batch._replace(items=items)

    def _mismatched(self, item: Item, other: Row) -> Fork:
        """Return the item's prompt, with its media, and the first scored turn of each of the other's candidates."""
        renderer = self.models.renderer
        prompt = item.forks[0]
        if prompt.answers[0].loss_mask is not None:  # a chat of several turns, whose fork may have later media too
            prompt = renderer.prompt_fork(item.row)
        room = renderer.max_length - len(prompt.prompt)
        first_answers = {answer.candidate: answer for answer in reversed(other.answers)}
        return prompt.with_answers(
            Answer(_first_turn(first_answers[candidate])[:room]) for candidate in sorted(first_answers)
        )


def _first_turn(answer: Answer) -> list[int]:
    if answer.loss_mask is None:
        return answer.ids
    start = len(answer.leading_context)
    length = sum(1 for _ in itertools.takewhile(bool, answer.loss_mask[start:]))
    return answer.ids[start : start + length]
