"""The built-in sampler: the policy itself decodes, in batches that fit the token budget."""

from collections.abc import Collection, Sequence

from forktune.data.answer import Answer
from forktune.engine.training.micro_batches import MicroBatcher, NumberedItem, retry_on_oom
from forktune.models.loaded_model import LoadedModel
from forktune.models.sampling.decoding import decode
from forktune.models.sampling.interface import Completion, Request, SamplingParams


class LocalSampler:
    def __init__(self, policy: LoadedModel, batcher: MicroBatcher, stops: Collection[int], budget_factor: int) -> None:
        self.policy = policy
        self.batcher = batcher
        self.stops = stops
        self.budget_factor = budget_factor  # a cached token takes less memory than one kept for a backward pass

    @retry_on_oom
    def sample(self, requests: Sequence[Request], params: SamplingParams) -> list[list[Completion]]:
        # A batch is sized for the case that every completion runs to its full length.
        longest = Answer([0] * params.max_new_tokens)
        items = [
            NumberedItem(number, [request.prompt.with_answers([longest] * request.count)])
            for number, request in enumerate(requests)
        ]
        batches = self.batcher.split(items, shared=False, budget_factor=self.budget_factor)

        completions: dict[int, list[Completion]] = {}
        for batch in self.batcher.iterate(batches, self.policy):
            if not batch.items:  # under FSDP, this rank must still take part in the others' passes
                self._decode([Request(batch.forks[0], count=1, seed=(0,))], params)
                continue
            numbers = [item.number for item in batch.items]
            decoded = self._decode([requests[number] for number in numbers], params)
            completions.update(zip(numbers, decoded, strict=True))
        return [completions[number] for number in range(len(requests))]

    def _decode(self, requests: list[Request], params: SamplingParams) -> list[list[Completion]]:
        def any_rank_continues(this_rank_continues: bool) -> bool:
            return bool(self.batcher.cluster.max_if_sharded(int(this_rank_continues)))

        return decode(self.policy.scorer, requests, params, self.stops, any_rank_continues)
