"""Supervised fine-tuning: the mean negative log-likelihood of a batch's answer tokens."""

from torch import Tensor

from forktune.engine.methods.offline import Item, OfflineMethod, Totals
from forktune.engine.training.metrics import Means
from forktune.models.scoring.scorer import Scores


class Sft(OfflineMethod):
    def loss(self, items: list[Item], scores: Scores, totals: Totals, means: Means) -> Tensor:
        return -scores.logps.sum() / totals.first_answer_tokens
