"""What the loop asks of a method."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from forktune.data.loader import DataLoader, RowBatch, in_order
from forktune.data.rows import Rows
from forktune.engine.config import Config
from forktune.engine.distributed.run_models import Models
from forktune.engine.distributed.updater import Updater
from forktune.engine.methods.loss_binding import BoundLoss
from forktune.engine.methods.teacher import Teacher
from forktune.engine.metrics.definitions import Metrics
from forktune.engine.rewards import Rewards
from forktune.engine.rollouts.environments import Harness
from forktune.engine.rollouts.source import RolloutSource, Sampling, pacing
from forktune.engine.rollouts.trajectory import trajectories_of
from forktune.models.sampling.interface import Sampler

SampleRecord = dict[str, Any]  # a line of samples.jsonl, without its step


@dataclass(frozen=True)
class RowResult:
    metrics: Metrics  # named as the metrics that are their means
    details: dict[str, Any] = field(default_factory=dict)  # such as the "response" that they are of


@dataclass(frozen=True)
class Result:
    """What a step or an evaluation has to report."""

    metrics: Metrics
    samples: list[SampleRecord] = field(default_factory=list)
    by_row: dict[int, RowResult] = field(default_factory=dict)  # of an evaluation, by `Row.index`
    row_records: list[dict[str, Any]] = field(default_factory=list)  # those, in the rows' order and ready to be logged


@dataclass
class Method(ABC):
    """Every rank makes the same calls with the same rows, and works on its own part of them."""

    config: Config
    models: Models
    sampler: Sampler
    rewards: Rewards
    bound_loss: BoundLoss | None
    harness: Harness | None = None  # the tools and the environment of an online method

    def __post_init__(self) -> None:
        self.processes, self.batcher = self.models.processes, self.models.batcher
        view, temperature = self.models.teacher_view, self.config.rollout.temperature
        self.teacher = None if view is None else Teacher(view, self.models.teacher, temperature)

    @property
    def loss_function(self) -> BoundLoss:
        """The function that `loss.name` names, such as `losses.dpo`, bound to the config's keywords."""
        assert self.bound_loss is not None, "this method's spec names no loss"
        return self.bound_loss

    @property
    def sampling(self) -> Sampling:
        """How an online method samples. It never draws a token that its teacher lacks."""
        banned_ids = () if self.teacher is None else self.teacher.banned_ids
        return replace(Sampling.of(self.config.rollout, self.config.seed), banned_ids=banned_ids)

    def source(self, batches: Iterable[RowBatch], all_rows: Rows) -> DataLoader:
        """Return what turns each batch of `all_rows` into the input of `step`. By default, that is rewarded samples."""
        steps = pacing(batches, self.config.rollout)
        return RolloutSource(batches, self.models, self.sampler, self.sampling, self.rewards, self.harness, **steps)

    @abstractmethod
    def step(self, batch: Any, updater: Updater, step_number: int) -> Result:
        """Update the weights."""

    @abstractmethod
    def evaluate(self, rows: Rows, samples: int = 0) -> Result:
        """Measure the model on held-out rows, and answer at least `samples` of them for the report."""

    def tokens_in(self, batch: Any) -> int:
        """Count a step's tokens on all ranks. Of rollouts, only those that were sampled count."""
        return sum(map(len, trajectories_of(batch)))

    def state(self) -> dict[str, Any]:
        """Return, as JSON values, what a checkpoint must hold beside the weights and the optimizer."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """Take back what `state` returned."""
        return

    def batches(self, rows: Rows, all_rows: Rows | None = None) -> Iterator[Any]:
        """Go once through held-out rows, which may be a part of `all_rows`."""
        source = self.source(in_order(rows, self.config.train.batch_size), all_rows or rows)
        return self.models.each_batch(source, "evaluating", len(rows))


def sources_of(rows: Rows) -> dict[str, Rows]:
    """Return the rows of each source that has any, by its label."""
    return {label: of_source for label, of_source in rows.by_source().items() if len(of_source)}


def with_sources(overall: Metrics, by_source: dict[str, Metrics], rows: Rows) -> Metrics:
    """Add each source's own metrics, where the rows come from several."""
    if len(rows.files) == 1:
        return overall
    return overall | {
        f"sources/{label}/{name}": value for label, metrics in by_source.items() for name, value in metrics.items()
    }


def build_method(
    config: Config,
    models: Models,
    sampler: Sampler,
    rewards: Rewards,
    loss: BoundLoss | None,
    harness: Harness | None = None,
) -> Method:
    module_name, class_name = config.spec.implementation.split(":")
    module = importlib.import_module(f"forktune.engine.methods.{module_name}")
    return getattr(module, class_name)(config, models, sampler, rewards, loss, harness)
