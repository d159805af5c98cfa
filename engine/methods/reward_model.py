"""A Bradley-Terry reward model: −log σ(chosen − rejected), from a scalar head on each answer's last token."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from forktune.data.example import Row, text_of
from forktune.engine.methods.base import Sample
from forktune.engine.methods.items import Item, Totals, sum_by_side
from forktune.engine.methods.offline import OfflineMethod, reward_metrics
from forktune.engine.training.metrics import MetricAccumulator
from forktune.engine.training.micro_batches import score_forks
from forktune.models.scoring.scorer import Scores


class RewardModelling(OfflineMethod):
    def loss(self, items: list[Item], scores: Scores, totals: Totals, metrics: MetricAccumulator) -> Tensor:
        rewards = sum_by_side(items, scores.rewards)
        metrics.add(reward_metrics(rewards.chosen, rewards.rejected))
        return -logsigmoid(rewards.chosen - rewards.rejected).sum() / totals.rows

    def held_out_samples(self, rows: list[Row]) -> list[Sample]:
        """A reward model does not answer, so record its scores for the given answers."""
        forks = [self.models.renderer.fork(row) for row in rows]
        samples = []
        for row, scores in zip(rows, score_forks(self.batcher, self.models.policy, forks), strict=True):
            for answer, reward in zip(row.example.answers, scores.rewards.tolist(), strict=True):
                samples.append(row.sample_record("eval", text_of(answer), reward=reward))
        self.models.end_batch()
        return samples
