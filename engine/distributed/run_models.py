"""A run's loaded models. `engine/loading/models.py` makes them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from forktune.data import progress
from forktune.data.loader import DataLoader
from forktune.data.rendering.renderer import Renderer
from forktune.engine.distributed.frozen_model import FrozenModel, FrozenRequest
from forktune.engine.distributed.micro_batches import MicroBatcher
from forktune.engine.distributed.process_group import Cluster
from forktune.models.loaded_model import LoadedModel


@dataclass(frozen=True)
class Models:
    policy: LoadedModel
    reference: FrozenModel | None  # where the method and its loss need one
    reward_models: dict[FrozenRequest, FrozenModel]
    renderer: Renderer  # the policy's
    batcher: MicroBatcher
    bytes_per_sampled_token: float
    self_check_seconds: float

    @property
    def cluster(self) -> Cluster:
        return self.batcher.cluster

    def end_batch(self) -> None:
        """Let go of the tower outputs that were kept for this batch."""
        self.policy.tower_cache.end_batch()
        for frozen in filter(None, (self.reference, *self.reward_models.values())):
            frozen.host.tower_cache.end_batch()

    def each_batch(self, loader: DataLoader, label: str, rows: int, done: int = 0) -> Iterator[Any]:
        """Go once through a loader of so many rows, and show how far it has come."""
        with progress.task(label, rows, done) as task:
            for batch in loader:
                yield batch
                self.end_batch()
                task.done = loader.cursor.position
