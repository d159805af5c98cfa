"""The built-in sampler: the policy itself decodes, in batches that fit the token budget."""

import dataclasses
from collections.abc import Sequence

from forktune.data import progress
from forktune.data.answer import Answer
from forktune.data.fork import Fork
from forktune.engine.training.micro_batches import MicroBatcher, retry_on_oom
from forktune.models.loaded_model import LoadedModel
from forktune.models.sampling.interface import Completion, Request, SamplingParams, Stops
from forktune.models.sampling.waves import decode


@dataclasses.dataclass(frozen=True, eq=False)
class _Part:
    """Some or all of one request's completions."""

    number: int  # of that request
    request: Request
    forks: list[Fork]  # by which the batcher knows its size


class LocalSampler:
    def __init__(self, policy: LoadedModel, batcher: MicroBatcher, stops: Stops, budget_factor: int) -> None:
        self.policy = policy
        self.batcher = batcher
        self.stops = stops
        self.budget_factor = budget_factor  # a cached token takes less memory than one kept for a backward pass

    @retry_on_oom
    def sample(self, requests: Sequence[Request], params: SamplingParams) -> list[list[Completion]]:
        items = [item for number, request in enumerate(requests) for item in self._items(number, request, params)]
        batches = self.batcher.split(items, shared=False, budget_factor=self.budget_factor)

        decoded: dict[_Part, list[Completion]] = {}
        most_tokens = params.max_new_tokens * sum(request.count for request in requests)
        with progress.task("sampling tokens", most_tokens) as task:
            for batch in self.batcher.iterate(batches, self.policy, are_samples=True):
                if batch.items:
                    completions = self._decode([item.request for item in batch.items], params, task)
                    decoded.update(zip(batch.items, completions, strict=True))
                else:  # under FSDP, this rank must still take part in the others' passes
                    self._decode([Request(batch.forks[0], count=1, seed=(0,))], params, task)

        by_request: list[list[Completion]] = [[] for _ in requests]
        for item in items:
            by_request[item.number] += decoded[item]
        return by_request

    def _items(self, number: int, request: Request, params: SamplingParams) -> list[_Part]:
        """Divide a request so that each part fits the budget, even if every completion runs to its full length."""
        longest = Answer([0] * params.max_new_tokens)
        size = max(1, self.batcher.budget * self.budget_factor // (len(request.prompt.prompt) + len(longest)))
        parts = []
        for first in range(0, request.count, size):
            count = min(size, request.count - first)
            part = dataclasses.replace(request, first=request.first + first, count=count)
            parts.append(_Part(number, part, [request.prompt.with_answers([longest] * count)]))
        return parts

    def _decode(self, requests: list[Request], params: SamplingParams, task: progress.Task) -> list[list[Completion]]:
        samples = sum(request.count for request in requests)
        done_before = task.done

        def any_rank_continues(this_rank_continues: bool) -> bool:
            return bool(self.batcher.cluster.max_if_sharded(int(this_rank_continues)))

        def count_up(tokens_each: int) -> None:
            task.done = done_before + samples * tokens_each

        completions = decode(self.policy.scorer, requests, params, self.stops, any_rank_continues, count_up)
        count_up(params.max_new_tokens)  # those that stopped early have no more to come
        return completions
