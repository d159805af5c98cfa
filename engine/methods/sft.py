"""Supervised fine-tuning: the mean negative log-likelihood of a batch's answer tokens."""

from torch import Tensor

from forktune.engine.methods.items import Item, Totals
from forktune.engine.methods.offline import OfflineMethod
from forktune.engine.training.metrics import MetricAccumulator
from forktune.models.scoring.scorer import Scores


class Sft(OfflineMethod):
    def loss(self, items: list[Item], scores: Scores, totals: Totals, metrics: MetricAccumulator) -> Tensor:
        return -scores.logps.sum() / totals.chosen_tokens
