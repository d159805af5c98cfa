"""A run's loaded models: the policy, and the frozen ones, which are the reference, a teacher and the rewards'."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from forktune.data import progress
from forktune.data.fork import Fork
from forktune.data.loader import DataLoader
from forktune.data.rendering.renderer import Renderer
from forktune.data.storage import digest
from forktune.engine.distributed.micro_batches import HasForks, MicroBatcher, retry_on_oom, score_forks
from forktune.engine.distributed.process_group import ProcessGroup
from forktune.engine.distributed.score_cache import ScoreCache
from forktune.models.build import arithmetic
from forktune.models.files.locate import ModelLocation
from forktune.models.loaded_model import LoadedModel
from forktune.models.scoring.plan import UNMODIFIED, Distribution, Head
from forktune.models.scoring.scores import Scores


class FrozenRequest(NamedTuple):
    """A frozen model that a reward needs. It is asked for before the policy loads, whose weights it may then share."""

    name: str
    head: Head | None = None


@dataclass(eq=False)
class FrozenModel:
    """The model at `location`, run on the weights of `backbone`: the policy, or a model that was loaded for it."""

    location: ModelLocation
    backbone: LoadedModel
    renderer: Renderer
    batcher: MicroBatcher

    def __post_init__(self) -> None:
        self.dependencies = self.location.dependencies() | arithmetic(self.backbone.trainable, self.backbone.runtime)

    def score(self, forks: Sequence[Fork], are_samples: bool, distribution: Distribution = UNMODIFIED) -> list[Scores]:
        """Return each fork's scores, on the CPU."""
        if not self.batcher.processes.max_if_in_step(len(forks)):
            return []
        with self.backbone.as_frozen(self.location):
            return score_forks(self.batcher, self.backbone, forks, distribution, are_samples=are_samples)

    def sequence_logprobs(self, items: Sequence[HasForks]) -> list[list[float]]:
        """Return the summed log-prob of each answer of each item, from the cache where it has them."""
        self._cache.add_on_all_ranks(self._uncached_logprobs(items), self.batcher.processes)
        values = self._cache.values
        by_fork = {
            fork: values.get(key_in_pass) or values[fork.digest]
            for micro_batch in self.batcher.split(items, self.backbone.plan)
            for fork, key_in_pass in _keys_in_pass(micro_batch.forks).items()
        }
        return [[logprob for fork in item.forks for logprob in by_fork[fork]] for item in items]

    @retry_on_oom
    @torch.no_grad()
    def _uncached_logprobs(self, items: Sequence[HasForks]) -> dict[str, list[float]]:
        # These are the very micro-batches that the policy will run, so both round alike and the first loss is exact.
        micro_batches = self.batcher.split(items, self.backbone.plan)
        missing = [
            micro_batch
            for micro_batch in micro_batches
            if any(fork.digest not in self._cache.values for fork in micro_batch.forks)
        ]
        if not self.batcher.processes.max_if_in_step(len(missing)):
            return {}
        logprobs: dict[str, list[float]] = {}
        with self.backbone.as_frozen(self.location):
            for micro_batch in self.batcher.iterate(missing, self.backbone):
                forks = micro_batch.forks
                per_fork = zip(forks, self.backbone.score(forks).by_fork(forks), strict=True)
                if not micro_batch.items:  # an idle pass
                    continue
                keys_in_pass = _keys_in_pass(forks)
                for fork, scores in per_fork:
                    is_known = fork.digest in self._cache.values
                    logprobs[keys_in_pass[fork] if is_known else fork.digest] = scores.logprobs.sum(-1).tolist()
        return logprobs

    @functools.cached_property
    def _cache(self) -> ScoreCache:
        slices = {"slices": self.batcher.processes.sequence_ranks} if self.backbone.plan.slices_rows else {}
        return ScoreCache(self.dependencies.computed_with(layout=self.backbone.plan.layout, **slices))


def _keys_in_pass(forks: Sequence[Fork]) -> dict[Fork, str]:
    """Return a key for each fork's scores in this very pass.

    Rounding depends on what shares a pass. So a cached fork that is scored again beside a new one gets a second
    entry under this key, which is preferred, and the result is the same as with an empty cache.
    """
    of_pass = digest([fork.digest for fork in forks])
    return {fork: f"{of_pass} {fork.digest}" for fork in forks}


class TokenBytes(NamedTuple):
    """An estimate of what a token takes in sampling."""

    cached: float  # its keys and values in all the layers
    passing: float  # one block's activations, while its prompt is read


@dataclass(frozen=True)
class Models:
    policy: LoadedModel
    reference: FrozenModel | None  # where the method and its loss need one
    reward_models: dict[FrozenRequest, FrozenModel]
    renderer: Renderer  # the policy's
    batcher: MicroBatcher
    bytes_per_sampled_token: TokenBytes
    self_check_seconds: float
    teacher: FrozenModel | None = None  # unless it is behind a server
    teacher_view: Any = None  # a `TeacherView`, of `engine/rollouts/`

    @property
    def processes(self) -> ProcessGroup:
        return self.batcher.processes

    def end_batch(self) -> None:
        """Let go of the tower outputs that were kept for this batch."""
        self.policy.tower_cache.end_batch()
        for frozen in filter(None, (self.reference, self.teacher, *self.reward_models.values())):
            frozen.backbone.tower_cache.end_batch()

    def each_batch(self, loader: DataLoader, label: str, rows: int, done: int = 0) -> Iterator[Any]:
        """Go once through a loader of so many rows, and show how far it has come."""
        with progress.task(label, rows, done) as task:
            for batch in loader:
                yield batch
                self.end_batch()
                task.done = loader.cursor.position
