"""Distillation: at each token of an answer, the student's distribution moves toward its teacher's.

The answers are the student's own samples, as in GKD (Agarwal et al., 2024), or else those in the data.
"""

import itertools
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from forktune import losses
from forktune.data.fork import Fork
from forktune.data.loader import DataLoader, RowBatch
from forktune.data.row import Row
from forktune.data.rows import Rows
from forktune.engine.distributed.accumulator import MetricAccumulator
from forktune.engine.distributed.loss_scale import retry_on_overflow
from forktune.engine.distributed.micro_batches import retry_on_oom
from forktune.engine.distributed.updater import Updater
from forktune.engine.methods.base import Method, Result, RowResult, SampleRecord, sources_of, with_sources
from forktune.engine.methods.items import Totals
from forktune.engine.methods.minibatches import divided, share_of_rank
from forktune.engine.methods.rollout_tensors import rollout_metrics, sample_records
from forktune.engine.methods.teacher import Teacher
from forktune.engine.metrics.definitions import Metrics, mean_by_name
from forktune.engine.rollouts.sampler_gap import importance_weights, require_same_model
from forktune.engine.rollouts.trajectory import Group, grouped, trajectories_of, without_failures
from forktune.models.device import to_device
from forktune.models.scoring.plan import Distribution


@dataclass
class DistillItem:
    """Some answers to one row, which go through the student in one pass. The tensors are [their tokens]."""

    row: Row
    forks: list[Fork]
    view: Group  # the same answers, as the teacher reads them
    sampler_logprobs: Tensor | None = None
    is_stale: bool = False
    from_teacher: Tensor | None = None  # its hidden states, [tokens, H], or a server's log-probs

    @property
    def ids(self) -> list[int]:
        return [token for fork in self.forks for answer in fork.answers for token in answer.scored_ids]

    @property
    def weights(self) -> list[float]:
        return [weight for fork in self.forks for answer in fork.answers for weight in answer.scored_weights]


class DistillBatch(NamedTuple):
    local: list[DistillItem]  # this rank's
    total_weight: float  # of the tokens on all ranks, which is their number unless a turn has a weight
    parts: int  # on all ranks, over which a mixture of experts' balance loss is averaged
    tokens: int = 0  # of given rows, on all ranks


class Divergence:
    """One pass's `TokenTerm`. It notes each token's metrics while a chunk's logits are there."""

    def __init__(self, method: "Distillation", items: list[DistillItem]) -> None:
        device = method.processes.device
        self._teacher, self._loss = method.own_teacher, method.loss_function
        self._ids = to_device(torch.tensor([token for item in items for token in item.ids]), device)
        self._from_teacher = to_device(
            torch.cat([one.from_teacher for one in items if one.from_teacher is not None]), device
        )
        turns = [turn for item in items for one in item.view for turn in one.turns]
        self._opens_turn = to_device(torch.tensor([at == 0 for turn in turns for at in range(len(turn.ids))]), device)
        self.logprobs = torch.zeros(len(self._ids), device=device)
        self.kl = torch.zeros_like(self.logprobs)
        self.preferred = self._ids.clone()  # the teacher's likeliest tokens

    def __call__(self, logits: Tensor, tokens: slice) -> Tensor:
        """From the student's [N, V] to the loss, [N]."""
        logprobs = logits.gather(-1, self._ids[tokens, None])[:, 0] - logits.logsumexp(-1)
        self.logprobs[tokens] = logprobs.detach()
        if self._teacher.model is None:
            # This has the sampled token's estimate of the reverse KL as its value, and on average that KL's gradient.
            self.kl[tokens] = log_ratio = logprobs.detach() - self._from_teacher[tokens]
            return log_ratio * (1 + logprobs - logprobs.detach())
        of_teacher = self._teacher.logits(self._from_teacher[tokens], self._opens_turn[tokens])
        token_losses = self._loss.for_logits(logits, of_teacher)
        is_reverse_kl = self._loss.function is losses.reverse_kl
        self.kl[tokens] = (
            token_losses.detach() if is_reverse_kl else losses.reverse_kl(logits.detach(), of_teacher).losses
        )
        self.preferred[tokens] = of_teacher.argmax(-1)
        return token_losses


class Distillation(Method):
    distribution: Distribution  # the student's, in sampling and in the loss
    are_samples: bool

    @property
    def own_teacher(self) -> Teacher:
        assert self.teacher is not None
        return self.teacher

    @abstractmethod
    def items(self, batch: Any) -> DistillBatch: ...

    @abstractmethod
    def batch_result(self, batch: Any, split: str) -> Result:
        """Return what is known of a batch before any pass."""

    def step(self, batch: Any, updater: Updater, step_number: int) -> Result:
        means = self._update(batch, updater)
        self.sampler.note_new_weights()
        own = self.batch_result(batch, "train")
        return Result(own.metrics | means, own.samples)

    @retry_on_overflow
    @retry_on_oom
    def _update(self, batch: Any, updater: Updater) -> Metrics:
        items, total_weight, parts, _ = self._with_teacher_outputs(batch)
        if not total_weight:  # every episode failed
            return {"loss": 0.0, "grad_norm": 0.0}
        metrics = MetricAccumulator()
        for micro_batch in updater.micro_batches(items, self.are_samples):
            divergence = Divergence(self, micro_batch.items)
            balance: Any = "answer" if self.are_samples else "fork"
            scores = updater.forward(micro_batch.forks, self.distribution, balance, token_term=divergence)
            token_losses = scores.logprobs[scores.mask]
            if sampled := [one.sampler_logprobs for one in micro_batch.items if one.sampler_logprobs is not None]:
                log_ratios = divergence.logprobs - to_device(torch.cat(sampled), token_losses.device)
                name = "rollout/stale_gap" if micro_batch.items[0].is_stale else "rollout/sampler_gap"
                metrics.add({name: log_ratios.abs()})
                if self.config.rollout.server and self.own_teacher.model is None:  # its loss is of the sampled token
                    token_losses = token_losses * importance_weights(log_ratios)
            weights = torch.tensor([weight / total_weight for item in micro_batch.items for weight in item.weights])
            loss = token_losses @ to_device(weights, token_losses.device)
            updater.backward(loss, scores.router_losses.sum() / parts, metrics)
            metrics.add({"distill/kl": divergence.kl})
        means = metrics.all_reduce(self.processes)
        if self.config.rollout.server is not None and "rollout/sampler_gap" in means:
            require_same_model(means["rollout/sampler_gap"], self.config.rollout, self.models.policy.location.base)
        return means | {"grad_norm": updater.step(means["loss"])}

    def _with_teacher_outputs(self, batch: Any) -> DistillBatch:
        """Run the teacher on the whole batch first. If it shares the student's weights, they are swapped only once."""
        items, teacher = self.items(batch), self.own_teacher
        views = [item.view for item in items.local]
        # A prompt's answers are read together, however the student's passes divide them.
        by_prompt = [Group(itertools.chain(*own)) for _, own in itertools.groupby(views, lambda view: view.prompt)]
        by_trajectory = iter(teacher.logprobs(by_prompt) if teacher.model is None else teacher.states(by_prompt))
        for item in items.local:
            item.from_teacher = torch.cat([next(by_trajectory) for _ in item.view])
        return items

    @torch.no_grad()
    def evaluate(self, rows: Rows, samples: int = 0) -> Result:
        sums: dict[int, Tensor] = defaultdict(lambda: torch.zeros(4, dtype=torch.float64))  # see `_measure`
        details: dict[int, dict[str, Any]] = {}
        records: list[SampleRecord] = []
        of_rows: dict[int, Metrics] = {}
        for batch in self.batches(rows):
            for index, own, disagreement in self.processes.all_gather(self._measure(batch)):
                sums[index] += own
                details.setdefault(index, {"disagreement": disagreement})
            known = self.batch_result(batch, "eval")
            records += known.samples
            for index, result in known.by_row.items():
                of_rows[index] = result.metrics
                details[index] = details.get(index, {}) | result.details

        def measured(part: Rows) -> tuple[Metrics, dict[int, Metrics]]:
            """A row's loss and KL are scaled so that the rows' mean is the mean over all their tokens."""
            indices = [int(index) for index in part.index["identity"]]
            taught = [index for index in indices if index in sums]
            by_row = {index: dict(of_rows.get(index, {})) for index in indices}
            _, weight, _, tokens = sum((sums[index] for index in taught), torch.zeros(4)).tolist()
            for index in taught:
                loss, _, kl, _ = (sums[index] * len(taught)).tolist()
                by_row[index] |= {"loss": loss / weight, "distill/kl": kl / tokens}
            return mean_by_name(by_row.values()), by_row

        means, by_row = measured(rows)
        metrics = with_sources(means, {label: measured(own)[0] for label, own in sources_of(rows).items()}, rows)
        return Result(metrics, records, {at: RowResult(own, details.get(at, {})) for at, own in by_row.items()})

    @retry_on_oom
    def _measure(self, batch: Any) -> list[tuple[int, Tensor, Any]]:
        """For each local item: its row's index; its summed loss, weights, KL and tokens; and its marked answer."""
        policy, measured = self.models.policy, []
        micro_batches = self.batcher.split(self._with_teacher_outputs(batch).local, policy.plan)
        for micro_batch in self.batcher.iterate(micro_batches, policy, are_samples=self.are_samples):
            items = micro_batch.items
            divergence = Divergence(self, items) if items else None
            scores = policy.scorer(micro_batch.forks, policy.plan, self.distribution, token_term=divergence)
            if divergence is None:  # an idle pass
                continue
            sizes = [len(item.ids) for item in items]
            per_token = (scores.logprobs[scores.mask], divergence.kl, divergence.preferred)
            for item, loss, kl, preferred in zip(items, *(one.cpu().split(sizes) for one in per_token), strict=True):
                weights = torch.tensor(item.weights, dtype=torch.float64)
                sums = torch.tensor([loss.double() @ weights, weights.sum(), kl.sum(), len(kl)], dtype=torch.float64)
                first = len(item.view[0])
                marked = self.own_teacher.disagreement(item.ids[:first], kl[:first], preferred[:first].tolist())
                measured.append((item.row.index, sums, marked))
        return measured


class OnSamples(Distillation):
    are_samples = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.distribution = self.sampling.distribution(self.models.policy)

    def items(self, batch: list[Group]) -> DistillBatch:
        trajectories = trajectories_of(without_failures(batch))
        items = []
        for group in grouped(share_of_rank(trajectories, self.processes)):
            views = iter(self.own_teacher.view.of_samples(group))
            for own, forks in divided(group, self.batcher.divide(group.fork, self.models.policy, group.answer_counts)):
                sampled = torch.cat([one.sampler_logprobs for one in own])
                view = Group(next(views) for _ in own)
                items.append(DistillItem(group.prompt.row, forks, view, sampled, own[0].is_stale))
        return DistillBatch(items, sum(map(len, trajectories)), len(trajectories))

    def batch_result(self, batch: list[Group], split: str) -> Result:
        def measured(groups: list[Group]) -> Metrics:
            return rollout_metrics(groups, self.rewards.labels, self.config.kl.estimator)

        by_row = {group.prompt.row.index: RowResult(measured([group]), group[0].description()) for group in batch}
        return Result(measured(batch), sample_records(batch, self.rewards.labels, split), by_row)


class OnGivenAnswers(Distillation):
    are_samples = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.distribution = Distribution(banned_ids=self.own_teacher.banned_ids)

    def source(self, batches: Iterable[RowBatch], all_rows: Rows) -> DataLoader:
        return DataLoader(batches, lambda batch: self._load(batch.rows))

    def _load(self, rows: list[Row]) -> DistillBatch:
        local = [rows[index] for index in self.processes.indices_for_rank([row.tokens for row in rows])]
        items = [
            DistillItem(row, self.models.renderer.forks(row), self.own_teacher.view.of_given(row)) for row in local
        ]
        totals = Totals.of(rows)
        return DistillBatch(items, totals.chosen_weight, sum(len(row.forks) for row in rows), totals.tokens)

    def tokens_in(self, batch: DistillBatch) -> int:
        return batch.tokens

    def items(self, batch: DistillBatch) -> DistillBatch:
        return batch

    def batch_result(self, batch: DistillBatch, split: str) -> Result:
        return Result({})
