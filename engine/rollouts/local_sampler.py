"""The built-in sampler: the policy itself decodes, in as large a batch as the free memory holds."""

import contextlib
import math
from collections.abc import Callable, Sequence

import torch

from forktune.data import progress
from forktune.data.fork import Fork
from forktune.data.log import log
from forktune.engine.distributed.micro_batches import MEMORY_ADVICE, MicroBatcher
from forktune.engine.errors import RunFailure
from forktune.engine.interruptions import retrying
from forktune.models import families, placement
from forktune.models.device import free_memory_bytes
from forktune.models.loaded_model import LoadedModel
from forktune.models.sampling import sampling_weights
from forktune.models.sampling.continuous_batching import Capacity, decode_continuously
from forktune.models.sampling.interface import Completion, Request, Sampler, SamplingParams, Stops
from forktune.models.sampling.samples import Sample, new_samples
from forktune.models.sampling.static_batching import decode_static_batch

# Past these, a step's matrix products gain nothing more from a larger batch.
_MAX_ROWS = {"cpu": 64, "cuda": 1024}
_SHARE_OF_FREE_MEMORY = 0.5  # for each of the gathered weights, their copies and the cache, of what the one before left
_BYTES_PER_LOGIT = 32  # in drawing a token
_STATIC_PREFILL_FACTOR = 16  # times the token budget: a pass without gradients keeps only one block's activations

Groups = list[list[Sample]]


class LocalSampler(Sampler):
    def __init__(
        self, policy: LoadedModel, batcher: MicroBatcher, stops: Stops, bytes_per_token: float, compiles: bool = False
    ) -> None:
        self.policy = policy
        self.batcher = batcher
        self.stops = stops
        self._bytes_per_token = bytes_per_token
        self._most_rows = _MAX_ROWS[policy.scorer.device.type]
        self._copies_weights = True
        self._network = torch.compile(policy.scorer.model, dynamic=True) if compiles else None

    def sample(self, requests: Sequence[Request], params: SamplingParams) -> list[list[Completion]]:
        scorer = self.policy.scorer
        processes = self.batcher.processes
        stays_sharded = processes.sharded and processes.on_any_rank(not self._fits(placement.whole_bytes(scorer)))
        gathers = processes.sharded and not stays_sharded
        with placement.kept_whole(scorer) if gathers else contextlib.nullcontext():
            groups = retrying(
                lambda: self._decode(requests, params, stays_sharded),
                lambda _: self._use_less_memory(sum(request.count for request in requests), not stays_sharded),
            )
        return [[sample.completion() for sample in group] for group in groups]

    def _decode(self, requests: Sequence[Request], params: SamplingParams, stays_sharded: bool) -> Groups:
        scorer = self.policy.scorer
        groups = [new_samples(request, params) for request in requests]
        samples = [sample for group in groups for sample in group]
        with (
            progress.task("sampling tokens", params.max_new_tokens * len(samples)) as task,
            contextlib.ExitStack() as stack,
        ):

            def count_up() -> None:
                task.done = sum(params.max_new_tokens if one.finish_reason else len(one.ids) for one in samples)

            if stays_sharded:
                self._decode_in_step_with_other_ranks(groups, params, count_up)
            elif groups:
                if self._copies_weights and self._fits(sampling_weights.extra_bytes(scorer.model, scorer.dtype)):
                    stack.enter_context(sampling_weights.prepared(scorer.model, scorer.dtype, self._network is None))
                if self._can_batch_continuously(requests, params):
                    capacity = self._capacity(groups, params)
                    decode_continuously(self.policy, groups, params, self.stops, capacity, count_up, self._network)
                else:
                    for batch in self._static_batches(groups, params):
                        decode_static_batch(scorer, batch, params, self.stops, count_up)
        return groups

    def _decode_in_step_with_other_ranks(
        self, groups: Groups, params: SamplingParams, on_token: Callable[[], None]
    ) -> None:
        """Every pass gathers the weights, so every rank must run as many."""
        scorer = self.policy.scorer
        processes = self.batcher.processes
        batches = self._static_batches(groups, params) if groups else []
        with self.batcher.in_passes():
            for number in range(processes.max_if_sharded(len(batches))):
                idle = new_samples(Request(Fork([scorer.pad_id], []), count=1, seed=(0,), room=1), params)
                batch = batches[number] if number < len(batches) else [idle]
                decode_static_batch(scorer, batch, params, self.stops, on_token, processes.on_any_rank)

    def _can_batch_continuously(self, requests: Sequence[Request], params: SamplingParams) -> bool:
        threshold = families.long_rope_threshold(self.policy.scorer.model.config) or math.inf
        stays_short = max(len(request.prompt.prompt) for request in requests) + params.max_new_tokens <= threshold
        return self.policy.plan.continuous_batching and stays_short

    def _capacity(self, groups: Groups, params: SamplingParams) -> Capacity:
        group_size = max(len(group) for group in groups)
        # Thrice the slots that the rows would fill, since a prompt keeps its slot until its last sample ends.
        slots_per_row = min(1, 3 / group_size)
        rows = self._rows(groups, params, prompts_per_row=slots_per_row)
        return Capacity(rows, min(len(groups), math.ceil(rows * slots_per_row)), self.batcher.budget)

    def _static_batches(self, groups: Groups, params: SamplingParams) -> list[Groups]:
        """Prompts of like length go together, since a static batch is padded to its longest."""
        rows = self._rows(groups, params, prompts_per_row=1)
        parts = [group[start : start + rows] for group in groups for start in range(0, len(group), rows)]
        batches: list[Groups] = []
        for part in sorted(parts, key=_prompt_length, reverse=True):
            joined = [*batches[-1], part] if batches else []
            prefill_tokens = len(joined) * max(map(_prompt_length, joined), default=0)
            if 0 < sum(map(len, joined)) <= rows and prefill_tokens <= _STATIC_PREFILL_FACTOR * self.batcher.budget:
                batches[-1] = joined
            else:
                batches.append([part])
        return batches

    def _rows(self, groups: Groups, params: SamplingParams, prompts_per_row: float) -> int:
        """Return how many samples fit, even if each runs to its full length."""
        scorer = self.policy.scorer
        tokens = params.max_new_tokens + prompts_per_row * max(map(_prompt_length, groups))
        vocabulary = len(scorer.model.get_output_embeddings().weight)
        row_bytes = tokens * self._bytes_per_token + vocabulary * _BYTES_PER_LOGIT
        fitting = max(1, _SHARE_OF_FREE_MEMORY * free_memory_bytes(scorer.device) / row_bytes)
        # A batch's size decides how its sums round, so a small change in the free memory should not change it.
        power_of_two = 2 ** int(math.log2(fitting))
        return min(power_of_two, self._most_rows, sum(len(group) for group in groups))

    def _fits(self, size: int) -> bool:
        return size <= _SHARE_OF_FREE_MEMORY * free_memory_bytes(self.policy.scorer.device)

    def _use_less_memory(self, samples: int, can_repeat: bool) -> None:
        rows = min(self._most_rows, samples)
        if not can_repeat:  # the other ranks are in the middle of a collective
            raise RunFailure(
                "Out of memory in sampling. Run again with a lower train.micro_batch_tokens, which resumes."
            )
        if rows == 1 and not self._copies_weights:
            raise RunFailure(f"Out of memory on a single sample. {MEMORY_ADVICE}")
        self._copies_weights = rows > 1
        self._most_rows = max(1, rows // 2)
        log.warning(f"Out of memory in sampling; repeating the work with {self._most_rows} sample(s) at a time.")


def _prompt_length(group: list[Sample]) -> int:
    return len(group[0].request.prompt.prompt)
