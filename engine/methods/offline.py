"""What the methods that learn from given answers share: one update a step, and the same loss on held-out rows."""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterable

import torch
from torch import Tensor

from forktune.data.loader import DataLoader, RowBatch
from forktune.data.row import Row
from forktune.data.rows import Rows
from forktune.engine.distributed.accumulator import MetricAccumulator
from forktune.engine.distributed.loss_scale import retry_on_overflow
from forktune.engine.distributed.micro_batches import retry_on_oom
from forktune.engine.distributed.updater import Updater
from forktune.engine.methods.base import Method, Result, RowResult, SampleRecord, sources_of, with_sources
from forktune.engine.methods.items import Batch, Item, Totals, first_candidates, sum_by_candidate
from forktune.engine.methods.other_media import media_reliance
from forktune.engine.rollouts.source import RolloutSource, Sampling
from forktune.engine.rollouts.trajectory import trajectories_of
from forktune.models.scoring.scores import Scores

_SAMPLE_TOKENS = 48


class OfflineMethod(Method):
    @abstractmethod
    def loss(self, items: list[Item], scores: Scores, totals: Totals, metrics: MetricAccumulator) -> Tensor:
        """Return these items' part of the batch's loss, a sum divided by one of `totals`, and add their metrics."""

    @retry_on_overflow
    @retry_on_oom
    def step(self, batch: Batch, updater: Updater, step_number: int) -> Result:
        items = self.with_frozen_scores(batch.items)  # the reference's log-probs
        metrics = MetricAccumulator()
        for micro_batch in updater.micro_batches(items):
            scores = updater.forward(micro_batch.forks)  # the policy's
            loss = self.loss(micro_batch.items, scores, batch.totals, metrics)
            router_loss = scores.router_losses.sum() / batch.totals.forks  # 0 but for a mixture of experts
            updater.backward(loss, router_loss, metrics)
        means = metrics.all_reduce(self.processes)
        grad_norm = updater.step(means["loss"])
        return Result(means | {"grad_norm": grad_norm})

    def tokens_in(self, batch: Batch) -> int:
        return batch.totals.tokens

    def with_frozen_scores(self, items: list[Item]) -> list[Item]:
        """Add the reference's log-probs, where the method has a reference. They are cached by content."""
        if self.models.reference is None:
            return items
        ref_logprobs = self.models.reference.sequence_logprobs(items)
        return [
            dataclasses.replace(item, ref_logprobs=torch.tensor(logprobs))
            for item, logprobs in zip(items, ref_logprobs, strict=True)
        ]

    def source(self, batches: Iterable[RowBatch], all_rows: Rows) -> DataLoader:
        return DataLoader(batches, lambda batch: self.load(batch.rows, batch.end.epoch, all_rows))

    def load(self, rows: list[Row], epoch: int, all_rows: Rows) -> Batch:
        """Decode this rank's media. This runs on a thread, while the step before trains."""
        local_indices = self.processes.indices_for_rank([row.tokens for row in rows])
        totals = Totals.of(rows)._replace(forks=sum(self.fork_count(row) for row in rows))
        return Batch([self.item(rows[index], epoch, all_rows) for index in local_indices], totals)

    def item(self, row: Row, epoch: int, all_rows: Rows) -> Item:
        return Item(row, self.models.renderer.forks(row))

    def fork_count(self, row: Row) -> int:
        """Say how many forks `item` gives, without decoding the media of another rank's row."""
        return len(row.forks)

    @torch.no_grad()
    def evaluate(self, rows: Rows, samples: int = 0) -> Result:
        metrics = MetricAccumulator(keeps_rows=True)
        totals = Totals.of(rows)
        by_source = {}
        for label, source_rows in sources_of(rows).items():
            source_metrics = MetricAccumulator()
            self._measure(source_rows, rows, [(totals, metrics), (Totals.of(source_rows), source_metrics)])
            by_source[label] = source_metrics.all_reduce(self.processes)

        count = min(samples, len(rows))
        evenly_spaced = [rows[number * len(rows) // count] for number in range(count)]
        records = self.held_out_samples(evenly_spaced) if count else []
        by_row = {index: RowResult(values) for index, values in metrics.by_row(self.processes).items()}
        return Result(with_sources(metrics.all_reduce(self.processes), by_source, rows), records, by_row)

    def _measure(self, rows: Rows, held_out: Rows, tallies: list[tuple[Totals, MetricAccumulator]]) -> None:
        """Score the rows once, and add their metrics to each tally. `held_out` has them among others."""
        measures_media = self.config.spec.head != "reward" and rows.index["has_media"].any()
        for batch in self.batches(rows, held_out):
            chosen_logprobs: list[tuple[Row, float]] = []
            for items, scores in self.score(self.with_frozen_scores(batch.items)):
                for totals, metrics in tallies:
                    metrics.add_normalized({"loss": self.loss(items, scores, totals, metrics)})
                logprobs = sum_by_candidate(items, scores.logprobs.sum(-1))[first_candidates(items)].tolist()
                chosen_logprobs += zip((item.row for item in items), logprobs, strict=True)
            if measures_media:
                reliance, with_partners = media_reliance(self.models, chosen_logprobs, held_out, self.config.seed)
                for _, metrics in tallies:
                    metrics.add({"media_reliance": reliance}, with_partners)

    def held_out_samples(self, rows: list[Row]) -> list[SampleRecord]:
        """Return what the model now says to a few held-out prompts."""
        greedy = Sampling(self.config.seed, _SAMPLE_TOKENS)
        groups = next(RolloutSource([RowBatch(rows)], self.models, self.sampler, greedy))
        self.models.end_batch()
        return [one.prompt.row.sample_record("eval", one.text) for one in trajectories_of(groups)]

    @retry_on_oom
    def score(self, items: list[Item]) -> list[tuple[list[Item], Scores]]:
        """Return each micro-batch's items and scores."""
        policy = self.models.policy
        scored = []
        for micro_batch in self.batcher.iterate(self.batcher.split(items, policy.plan), policy):
            scores = policy.score(micro_batch.forks)
            if micro_batch.items:
                scored.append((micro_batch.items, scores))
        return scored
