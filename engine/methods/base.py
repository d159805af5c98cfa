"""What the loop asks of a method."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from forktune.data.batching import one_ahead
from forktune.data.example import Row
from forktune.data.prepared import Rows
from forktune.engine.rewards import Rewards
from forktune.engine.training.model_set import Session

Metrics = dict[str, float]


class Method(ABC):
    """Every rank makes the same calls with the same rows, and works on its own share of them."""

    def __init__(self, session: Session, rewards: Rewards) -> None:
        self.session, self.rewards = session, rewards
        self.config, self.cluster, self.encoder = session.config, session.cluster, session.encoder

    @abstractmethod
    def load(self, rows: list[Row], epoch: int) -> Any:
        """Decode this rank's media and return a batch. This runs on a thread, while the previous step trains."""

    @abstractmethod
    def step(self, batch: Any, step: int) -> Metrics:
        """Update the weights."""

    @abstractmethod
    def evaluate(self, rows: Rows) -> Metrics:
        """Measure the model on held-out rows."""

    def state(self) -> dict[str, Any]:
        """Return, as JSON values, what a checkpoint must hold beside the weights and the optimizer."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """Take back what `state` returned."""
        return

    def batches(self, rows: Rows) -> Iterator[Any]:
        """Load all the rows in order, a batch at a time."""
        for batch in one_ahead(lambda own: self.load(own, epoch=0), rows.batches(self.config.train.batch_size)):
            yield batch
            self.session.end_batch()
