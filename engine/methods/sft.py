"""Supervised fine-tuning: the mean negative log-likelihood of a batch's answer tokens, by their turns' weights."""

import torch
from torch import Tensor

from forktune.engine.distributed.accumulator import MetricAccumulator
from forktune.engine.methods.items import Item, Totals, row_indices, sum_by_candidate
from forktune.engine.methods.offline import OfflineMethod
from forktune.models.device import to_device
from forktune.models.scoring.scores import Scores


class Sft(OfflineMethod):
    def loss(self, items: list[Item], scores: Scores, totals: Totals, metrics: MetricAccumulator) -> Tensor:
        logprobs = scores.logprobs * relative_weights(items, scores, totals)  # [answers, T]
        nll = -sum_by_candidate(items, logprobs.detach().sum(-1))  # [rows]
        # Each row's is scaled so that their mean is the loss.
        metrics.note_rows({"loss": nll * totals.rows / totals.chosen_tokens}, row_indices(items))
        return -logprobs.sum() / totals.chosen_tokens


def relative_weights(items: list[Item], scores: Scores, totals: Totals) -> Tensor:
    """Return each token's weight over the whole batch's mean weight, which fits float32 at any scale: [answers, T]."""
    mean = totals.chosen_weight / totals.chosen_tokens
    weights = torch.ones(scores.logprobs.shape)
    answers = (answer for item in items for fork in item.forks for answer in fork.answers)
    for row, answer in enumerate(answers):
        own = torch.tensor(answer.scored_weights, dtype=torch.float64)
        weights[row, : len(own)] = own / mean
    return to_device(weights, scores.logprobs.device)
