"""A Bradley-Terry reward model: −log σ(chosen − rejected), from a scalar head on each answer's last token."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from forktune.data.example import Row, text_of
from forktune.engine.methods.offline import Item, OfflineMethod, Totals
from forktune.engine.methods.preference import reward_metrics
from forktune.engine.training.metrics import Means
from forktune.models.scoring.scorer import Scores


class RewardModelling(OfflineMethod):
    def loss(self, items: list[Item], scores: Scores, totals: Totals, means: Means) -> Tensor:
        chosen, rejected = scores.rewards.view(-1, 2).unbind(1)
        means.add(reward_metrics(chosen, rejected))
        return -logsigmoid(chosen - rejected).sum() / totals.rows

    def show(self, rows: list[Row]) -> None:
        """A reward model does not answer, so record its scores for the given answers."""
        forks = [self.encoder.fork(row) for row in rows]
        for row, scores in zip(rows, self.session.passes.score(self.session.policy.scorer, forks), strict=True):
            for answer, reward in zip(row.example.answers, scores.rewards.tolist(), strict=True):
                self.session.record(row, "eval", text_of(answer), reward=reward)
        self.session.end_batch()
