"""What the loop asks of a method."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from forktune.data import progress
from forktune.data.batching import prefetch
from forktune.data.row import Row
from forktune.data.rows import Rows
from forktune.engine.config import Config
from forktune.engine.distributed.accumulator import Metrics
from forktune.engine.distributed.updater import Updater
from forktune.engine.loading.models import ModelSet
from forktune.engine.loading.user_code import UserCode

Sample = dict[str, Any]  # a line of samples.jsonl, without its step


@dataclass(frozen=True)
class RowResult:
    figures: Metrics  # named as the metrics that are their means
    details: dict[str, Any] = field(default_factory=dict)  # such as the "response" that they are of


@dataclass(frozen=True)
class Result:
    """What a step or an evaluation has to report."""

    metrics: Metrics
    samples: list[Sample] = field(default_factory=list)
    by_row: dict[int, RowResult] = field(default_factory=dict)  # of an evaluation, by `Row.index`
    row_records: list[dict[str, Any]] = field(default_factory=list)  # those, in the rows' order and ready to be logged


class Method(ABC):
    """Every rank makes the same calls with the same rows, and works on its own part of them."""

    def __init__(self, config: Config, models: ModelSet, user_code: UserCode) -> None:
        self.config = config
        self.models = models
        self.cluster = models.cluster
        self.batcher = models.batcher

    @abstractmethod
    def load(self, rows: list[Row], epoch: int, among: Rows) -> Any:
        """Decode this rank's media and return a batch. This runs on a thread, while the previous step trains.

        `among` is all the rows that the batch was drawn from.
        """

    @abstractmethod
    def step(self, batch: Any, updater: Updater, step_number: int) -> Result:
        """Update the weights."""

    @abstractmethod
    def evaluate(self, rows: Rows) -> Result:
        """Measure the model on held-out rows."""

    def state(self) -> dict[str, Any]:
        """Return, as JSON values, what a checkpoint must hold beside the weights and the optimizer."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """Take back what `state` returned."""
        return

    def batches(self, rows: Rows, among: Rows | None = None) -> Iterator[Any]:
        """Load all the rows in order, a batch at a time. They may be a part of `among`."""
        batches_of_rows = rows.batches(self.config.train.batch_size)
        with progress.task("evaluating", len(rows)) as task:
            for batch in prefetch(lambda batch_rows: self.load(batch_rows, 0, among or rows), batches_of_rows):
                yield batch
                self.models.end_batch()
                task.done = min(task.done + self.config.train.batch_size, len(rows))


def sources_of(rows: Rows) -> dict[str, Rows]:
    """Return the rows of each source that has any, by its label."""
    return {label: of_source for label, of_source in rows.by_source().items() if len(of_source)}


def with_sources(overall: Metrics, by_source: dict[str, Metrics], rows: Rows) -> Metrics:
    """Add each source's own figures, where the rows come from several."""
    if len(rows.files) == 1:
        return overall
    return overall | {
        f"sources/{label}/{name}": value for label, metrics in by_source.items() for name, value in metrics.items()
    }


def build_method(config: Config, models: ModelSet, user_code: UserCode) -> Method:
    module_name, class_name = config.spec.implementation.split(":")
    module = importlib.import_module(f"forktune.engine.methods.{module_name}")
    return getattr(module, class_name)(config, models, user_code)
