"""Supervised fine-tuning: the mean negative log-likelihood of a batch's answer tokens."""

from torch import Tensor

from forktune.engine.methods.items import Item, Totals, row_indices, sum_by_side
from forktune.engine.methods.offline import OfflineMethod
from forktune.engine.training.metrics import MetricAccumulator
from forktune.models.scoring.scorer import Scores


class Sft(OfflineMethod):
    def loss(self, items: list[Item], scores: Scores, totals: Totals, metrics: MetricAccumulator) -> Tensor:
        nll = -sum_by_side(items, scores.logps.detach().sum(-1))  # [rows]
        # Each row's is scaled so that their mean is the loss.
        metrics.note_rows({"loss": nll * totals.rows / totals.chosen_tokens}, row_indices(items))
        return -scores.logps.sum() / totals.chosen_tokens
