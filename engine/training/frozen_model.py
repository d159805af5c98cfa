"""Models that score and never train: the reference, and those behind rewards."""

import functools
from collections.abc import Sequence

import torch

from forktune.data.fork import Fork
from forktune.data.storage import digest
from forktune.engine.training.micro_batches import Item, Passes, by_fork
from forktune.engine.training.score_cache import ScoreCache
from forktune.models.loaded_model import Policy
from forktune.models.scoring.scorer import Scores


class Frozen:
    """A loaded model as it was at step 0, or its base with the hosted `adapters`."""

    def __init__(self, policy: Policy, passes: Passes, fingerprint: str, adapters: list[str] | None = None) -> None:
        self.policy, self.passes, self.adapters = policy, passes, adapters
        self.fingerprint = fingerprint

    def score(self, forks: Sequence[Fork]) -> list[Scores]:
        if not self.passes.cluster.in_step(len(forks)):
            return []
        with self.policy.at_start(self.adapters):
            return self.passes.score(self.policy.scorer, forks)

    def summed_logps(self, items: Sequence[Item]) -> list[list[float]]:
        """Return each item's answers' log-probs, from the cache where it has them.

        The rest are computed in the very passes that the policy will run, so that both round alike.
        """
        scorer, cache = self.policy.scorer, self._cache

        @torch.no_grad()
        def attempt() -> None:
            batches = self.passes.cut(scorer, items)
            missing = [b for b in batches if any(fork.digest not in cache.values for item in b for fork in items[item])]
            if not self.passes.cluster.in_step(len(missing)):
                return
            with self.policy.at_start(self.adapters):
                for batch, forks, _ in self.passes.each(scorer, items, missing):
                    scores = by_fork(scorer(forks), forks)
                    if batch:
                        cache.add({f.digest: own.logps.sum(-1).tolist() for f, own in zip(forks, scores, strict=True)})

        self.passes.retrying(attempt)
        return [[logp for fork in item for logp in cache.values[fork.digest]] for item in items]

    @functools.cached_property
    def _cache(self) -> ScoreCache:
        return ScoreCache(digest(self.fingerprint, self.policy.scorer.shared))
