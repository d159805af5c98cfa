"""A Bradley-Terry reward model: −log σ(chosen − rejected), from a scalar head on each answer's last token.

A candidate has one answer however many turns it has, since a chat is scored at its end.
"""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from forktune.data.row import Row
from forktune.data.rows import Rows
from forktune.engine.distributed.accumulator import MetricAccumulator
from forktune.engine.distributed.micro_batches import score_forks
from forktune.engine.methods.base import Result, RowResult, SampleRecord
from forktune.engine.methods.items import Item, Pairs, Totals, reward_metrics, row_indices, sum_by_candidate
from forktune.engine.methods.offline import OfflineMethod
from forktune.models.scoring.scores import Scores


class RewardModelling(OfflineMethod):
    def loss(self, items: list[Item], scores: Scores, totals: Totals, metrics: MetricAccumulator) -> Tensor:
        pairs = Pairs(items, scores.rewards.device)
        rewards = sum_by_candidate(items, scores.rewards)
        chosen, rejected = rewards[pairs.chosen], rewards[pairs.rejected]
        metrics.add(pairs.metrics(reward_metrics(chosen, rejected)), row_indices(items))
        return pairs.mean_by_row(-logsigmoid(chosen - rejected)).sum() / totals.rows

    @torch.no_grad()
    def evaluate(self, rows: Rows, samples: int = 0) -> Result:
        if rows.have_pairs:
            return super().evaluate(rows, samples)
        metrics = MetricAccumulator(keeps_rows=True)  # of a file that `evaluate` was given, with one answer a row
        for batch in self.batches(rows):
            for items, scores in self.score(batch.items):
                metrics.add({"reward": sum_by_candidate(items, scores.rewards)}, row_indices(items))
        by_row = {index: RowResult(values) for index, values in metrics.by_row(self.processes).items()}
        return Result(metrics.all_reduce(self.processes), by_row=by_row)

    def held_out_samples(self, rows: list[Row]) -> list[SampleRecord]:
        """A reward model does not answer, so record its scores for the given answers."""
        items = [Item(row, self.models.renderer.forks(row)) for row in rows]
        forks = [fork for item in items for fork in item.forks]
        per_fork = score_forks(self.batcher, self.models.policy, forks)
        per_answer = [reward for scores in per_fork for reward in scores.rewards.tolist()]
        rewards = iter(sum_by_candidate(items, torch.tensor(per_answer)).tolist())
        samples = [
            row.sample_record("eval", candidate.text, reward=next(rewards))
            for row in rows
            for candidate in row.example.candidates
        ]
        self.models.end_batch()
        return samples
