"""Cutting work into forward passes that fit in memory and keep the ranks in step."""

import gc
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch

from forktune.data.batching import micro_batches, pass_tokens
from forktune.data.fork import Fork
from forktune.engine.console import log
from forktune.engine.errors import RunFailure
from forktune.engine.training.distributed import Cluster
from forktune.models.sampling.decoding import Sampler
from forktune.models.scoring.scorer import Scorer, Scores

Result = TypeVar("Result")
Item = Sequence[Fork]  # forks that must be in the same pass, because one loss term needs them all


class Passes:
    def __init__(self, cluster: Cluster, budget: int, sampling_factor: int) -> None:
        self.cluster = cluster
        self.budget = budget  # tokens
        self.sampling_factor = sampling_factor  # a cached token takes less memory than one kept for a backward pass
        self._divisible_tokens = 0  # of the pass now running, or 0 if it cannot be made smaller

    def cut(self, scorer: Scorer, items: Sequence[Item]) -> list[list[int]]:
        return micro_batches(items, self.budget, scorer.shared)

    def each(
        self, scorer: Scorer, items: Sequence[Item], batches: list[list[int]], at_least: int = 0
    ) -> Iterator[tuple[list[int], list[Fork], bool]]:
        """Yield each pass's items, its forks, and whether it is the last. A pass without items only keeps step."""
        count = max(at_least, self.cluster.in_step(len(batches)))
        for number, batch in enumerate(batches + [[]] * (count - len(batches)), 1):
            forks = [fork for item in batch for fork in items[item]] or [_idle_fork(scorer)]
            self._divisible_tokens = pass_tokens(forks, scorer.shared) if len(batch) > 1 else 0
            yield batch, forks, number == count

    def score(self, scorer: Scorer, forks: Sequence[Fork], entropy: bool = False) -> list[Scores]:
        """Score without gradients, and return each fork's scores on the CPU."""

        @torch.no_grad()
        def attempt() -> list[Scores]:
            items, results = [[fork] for fork in forks], dict[int, Scores]()
            for batch, members, _ in self.each(scorer, items, self.cut(scorer, items)):
                results |= dict(zip(batch, by_fork(scorer(members, entropy), members), strict=False))
            return [results[index] for index in range(len(forks))]

        return self.retrying(attempt)

    def sample(
        self, sampler: Sampler, scorer: Scorer, prompts: Sequence[Fork], draws: Sequence[np.ndarray]
    ) -> list[Fork]:
        """Return each prompt with its answers. See `Sampler` for `draws`."""

        def attempt() -> list[Fork]:
            longest = [
                [fork.with_answers([[0] * own.shape[1]] * len(own))] for fork, own in zip(prompts, draws, strict=True)
            ]
            batches, results = (
                micro_batches(longest, self.budget * self.sampling_factor, shared=False),
                dict[int, Fork](),
            )
            # An idle rank must take as many tokens as the others, so it needs to know how many that may be.
            steps = self.cluster.in_step(max((own.shape[1] for own in draws), default=0))
            for batch, forks, _ in self.each(scorer, longest, batches):
                own = [draws[item] for item in batch] or [np.zeros((1, steps))]
                results |= dict(zip(batch, sampler(forks, own), strict=False))
            return [results[index] for index in range(len(prompts))]

        return self.retrying(attempt)

    def retrying(self, attempt: Callable[[], Result]) -> Result:
        """Call `attempt`, and again with half the budget each time that it runs out of memory."""
        while True:
            try:
                return attempt()
            except (RuntimeError, MemoryError) as error:
                on_cpu = isinstance(error, MemoryError) or "can't allocate memory" in str(error)
                if not (on_cpu or isinstance(error, torch.OutOfMemoryError)):
                    raise
            smaller = min(self.budget, self._divisible_tokens) // 2
            if not smaller:
                raise RunFailure(
                    "Out of memory on a single row. Set train.gradient_checkpointing=true, lower data.max_length, "
                    "or use model.lora, model.quantize or train.shard."
                )
            if self.cluster.size > 1:  # the other ranks are in the middle of an exchange, and cannot go back
                raise RunFailure(f"Out of memory. Run again with train.micro_batch_tokens={smaller}, which resumes.")
            log.warning(f"Out of memory; repeating the work with train.micro_batch_tokens={smaller}.")
            self.budget = smaller
            gc.collect()
            torch.cuda.empty_cache()


def by_fork(scores: Scores, forks: Sequence[Fork]) -> list[Scores]:
    counts = [len(fork.answers) for fork in forks]
    per_answer = [field.cpu().split(counts) for field in scores[:-1]]
    return [Scores(*fields) for fields in zip(*per_answer, scores.router_losses.cpu().split(1), strict=True)]


def _idle_fork(scorer: Scorer) -> Fork:
    return Fork([scorer.filler], [[scorer.filler]])
