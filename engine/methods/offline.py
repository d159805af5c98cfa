"""What the methods that learn from given answers share: one update a step, and the same loss on held-out rows."""

import dataclasses
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from forktune.data.batching import random_stream
from forktune.data.example import Row
from forktune.data.fork import Fork
from forktune.data.prepared import Rows
from forktune.engine.methods.base import Method, Metrics
from forktune.engine.training.metrics import Means
from forktune.models.scoring.scorer import Scores

_SHOWN_TOKENS = 48
_PARTNER_TRIES = 100


@dataclass(frozen=True)
class Item:
    row: Row
    forks: list[Fork]  # the row's own comes first
    fixed: dict[str, Tensor] = field(default_factory=dict)  # what frozen models say of it


class Totals(NamedTuple):
    """Counts over a whole batch on all ranks. Dividing by these makes a loss independent of how the batch is cut."""

    rows: int
    first_answer_tokens: int


class Batch(NamedTuple):
    items: list[Item]  # this rank's
    totals: Totals
    forks: int


class OfflineMethod(Method):
    @abstractmethod
    def loss(self, items: list[Item], scores: Scores, totals: Totals, means: Means) -> Tensor:
        """Return these items' share of the batch's loss, and add their metrics to `means`."""

    def forks(self, row: Row, epoch: int) -> list[Fork]:
        return [self.encoder.fork(row)]

    def fix(self, items: list[Item]) -> None:
        """Fill in each item's `fixed`."""

    def load(self, rows: list[Row], epoch: int) -> Batch:
        mine = self.cluster.share([len(row.prompt_ids) + sum(map(len, row.answer_ids)) for row in rows])
        items = [Item(rows[index], self.forks(rows[index], epoch)) for index in mine]
        forks = len(rows) + sum(bool(row.example.media) for row in rows) * (self.config.method == "mdpo")
        return Batch(items, Totals(len(rows), sum(len(row.answer_ids[0]) for row in rows)), forks)

    def step(self, batch: Batch, step: int) -> Metrics:
        self.fix(batch.items)

        def loss_share(members: list[int], scores: Scores, means: Means) -> Tensor:
            return self.loss([batch.items[member] for member in members], scores, batch.totals, means)

        updater = self.session.updater
        metrics = updater.backward([item.forks for item in batch.items], batch.forks, loss_share)
        return metrics | {"grad_norm": updater.apply(metrics["loss"])}

    @torch.no_grad()
    def evaluate(self, rows: Rows) -> Metrics:
        passes, scorer = self.session.passes, self.session.policy.scorer
        means, totals = Means(), Totals(len(rows), int(rows.index["first"].sum()))
        for batch in self.batches(rows):
            self.fix(batch.items)

            def attempt(items: list[Item] = batch.items) -> list[tuple[list[Item], Scores]]:
                forks = [item.forks for item in items]
                cuts = passes.each(scorer, forks, passes.cut(scorer, forks))
                return [([items[member] for member in members], scorer(own)) for members, own, _ in cuts]

            first_logps: list[tuple[Item, Tensor]] = []
            for items, scores in passes.retrying(attempt):
                if items:
                    means.add_shares({"loss": self.loss(items, scores, totals, means)})
                    first_logps += zip(items, scores.logps.sum(-1)[first_answers(items)].cpu(), strict=True)
            if scorer.head_kind != "reward" and rows.index["has_media"].any():
                means.add({"media_reliance": self._media_reliance(first_logps, rows)})
        self.show([rows[index] for index in _spread(len(rows), self.config.train.eval_samples)])
        return means.result(self.cluster)

    def show(self, rows: list[Row]) -> None:
        """Record what the model now says to a few held-out prompts."""
        for row, answer in zip(rows, self.session.answer(rows, _SHOWN_TOKENS), strict=True):
            self.session.record(row, "eval", self.session.response_text(answer))

    def _media_reliance(self, first_logps: list[tuple[Item, Tensor]], rows: Rows) -> Tensor:
        """The first answer's log-prob with its own media, minus that with another held-out row's."""
        own, swapped = [], []
        for item, logp in first_logps:
            if (partner := self._partner(item.row, rows)) is not None:
                example = dataclasses.replace(item.row.example, media=partner.example.media)
                fork = self.encoder.fork(dataclasses.replace(item.row, example=example))
                swapped.append(fork.with_answers(fork.answers[:1]))
                own.append(float(logp))
        others = self.session.passes.score(self.session.policy.scorer, swapped)
        return torch.tensor(own, device=self.cluster.device) - torch.tensor(
            [float(scores.logps.sum()) for scores in others], device=self.cluster.device
        )

    def _partner(self, row: Row, rows: Rows) -> Row | None:
        """Pick a row with as many pictures and clips as this one, but different ones."""

        def counts(of: Row) -> dict[str, int]:
            return {kind: len(files) for kind, files in of.example.media.items()}

        with_media = np.flatnonzero(rows.index["has_media"] * bool(row.example.media))
        for position in random_stream(self.config.seed, "partner", row.index).permutation(with_media)[:_PARTNER_TRIES]:
            other = rows[position]
            if counts(other) == counts(row) and other.example.media_digests != row.example.media_digests:
                return other
        return None


def first_answers(items: list[Item]) -> list[int]:
    """Return where each item's first answer is among the scores of a pass."""
    counts = [sum(len(fork.answers) for fork in item.forks) for item in items]
    return [sum(counts[:index]) for index in range(len(items))]


def _spread(total: int, count: int) -> list[int]:
    return [index * total // min(count, total) for index in range(min(count, total))]
