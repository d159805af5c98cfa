"""The built-in sampler: the policy itself decodes, in as large a batch as the free memory holds."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from forktune.data import progress
from forktune.data.fork import Fork
from forktune.data.log import log
from forktune.engine.distributed.micro_batches import MEMORY_ADVICE, MicroBatcher
from forktune.engine.distributed.run_models import TokenBytes
from forktune.engine.errors import RunFailure
from forktune.engine.interruptions import retrying
from forktune.models import families, placement
from forktune.models.device import free_memory_bytes
from forktune.models.loaded_model import LoadedModel
from forktune.models.sampling import sizing
from forktune.models.sampling.continuous_batching import Capacity, ContinuousBatch
from forktune.models.sampling.interface import (
    Completion,
    Request,
    Sampler,
    SamplingParams,
    Stops,
    TurnQueue,
    play_in_static_batches,
)
from forktune.models.sampling.paged_cache import PagedCache
from forktune.models.sampling.paged_decoder import PagedDecoder
from forktune.models.sampling.samples import Sample, new_samples
from forktune.models.sampling.sampling_weights import SamplingWeights
from forktune.models.sampling.static_batching import decode_static_batch

# Past these, a step's matrix products gain nothing more from a larger batch.
_MAX_ROWS = {"cpu": 64, "cuda": 1024}
_SHARE_FOR_WEIGHTS = 0.5  # of the free memory, for the gathered weights, and again for their copies
_SHARE_FOR_CACHE = {"cpu": 0.5, "cuda": 0.9}  # of what is then left, less a pass over prompts. A CPU has other users.
_STATIC_PREFILL_FACTOR = 16  # times the token budget: a pass without gradients keeps only one block's activations
_PASSES_BETWEEN_TURNS = 4  # later turns that become ready meanwhile are then read in one pass

Groups = list[list[Sample]]


@dataclass
class _Session:
    """What lasts from one call to the next, until the weights change or the memory is released."""

    copies: SamplingWeights
    decoder: PagedDecoder | None  # without one, batches are static
    memory: float  # for the cache and the rows


class LocalSampler(Sampler):
    def __init__(
        self, policy: LoadedModel, batcher: MicroBatcher, stops: Stops, token_bytes: TokenBytes, compiles: bool = False
    ) -> None:
        self.policy = policy
        self.batcher = batcher
        self.stops = stops
        self._token_bytes = token_bytes
        self._most_rows = _MAX_ROWS[policy.scorer.device.type]
        self._share_for_cache = _SHARE_FOR_CACHE[policy.scorer.device.type]
        self._copies_weights = True
        self._network = torch.compile(policy.scorer.model, dynamic=True) if compiles else None
        self._session: _Session | None = None

    def release_memory(self) -> None:
        self._session = None

    def note_new_weights(self) -> None:
        self.release_memory()  # the cached keys and the copies are of the old ones

    def close(self) -> None:
        self.release_memory()

    def sample(self, requests: Sequence[Request], params: SamplingParams) -> list[list[Completion]]:
        with self._with_whole_weights() as stays_sharded:
            return self._sample(requests, params, stays_sharded)

    def play(self, queue: TurnQueue, params: SamplingParams) -> None:
        has_long_rope = families.long_rope_threshold(self.policy.scorer.model.config) is not None
        with self._with_whole_weights() as stays_sharded:
            if stays_sharded or has_long_rope or not self.policy.plan.continuous_batching:
                in_step = self.batcher.processes.on_any_rank if stays_sharded else bool
                play_in_static_batches(queue, lambda requests: self._sample(requests, params, stays_sharded), in_step)
            elif openings := queue.take(wait=True):
                turns = _turns_of(openings, params)
                retrying(
                    lambda: self._play_continuously(queue, openings, turns, params),
                    lambda _: self._use_less_memory(sum(request.count for request in openings), can_repeat=True),
                )

    @contextlib.contextmanager
    def _with_whole_weights(self) -> Iterator[bool]:
        """Gather sharded weights if they fit on every rank. Yield whether they stay sharded."""
        scorer = self.policy.scorer
        processes = self.batcher.processes
        # A cache that is still there was sized beside the gathered weights.
        fits_whole = not processes.sharded or self._session is not None or self._fits(placement.whole_bytes(scorer))
        stays_sharded = processes.sharded and processes.on_any_rank(not fits_whole)
        gathers = processes.sharded and not stays_sharded
        with placement.unsharded(scorer) if gathers else contextlib.nullcontext():
            yield stays_sharded

    def _sample(
        self, requests: Sequence[Request], params: SamplingParams, stays_sharded: bool
    ) -> list[list[Completion]]:
        groups = retrying(
            lambda: self._decode(requests, params, stays_sharded),
            lambda _: self._use_less_memory(sum(request.count for request in requests), not stays_sharded),
        )
        return [[sample.completion() for sample in group] for group in groups]

    def _play_continuously(
        self, queue: TurnQueue, openings: list[Request], turns: dict[Sample, int], params: SamplingParams
    ) -> None:
        """A later turn joins the batch while others decode. `turns` has those begun, and outlasts a lack of memory."""
        session = self._session_for(openings, params)
        self._session = None
        decoder = session.decoder
        assert decoder is not None
        batch = ContinuousBatch(decoder, Capacity(0, self.batcher.budget), params, self.stops)
        shortest_opening = min(len(request.prompt.prompt) for request in openings)
        new = [sample for sample in turns if not sample.finish_reason]
        sized_for = 0  # the tokens that an episode may add to its prompt
        with session.copies.in_use():
            while turns or not queue.is_empty:
                later = (len(one.request.prompt.prompt) for one in new if one.request not in openings)
                needed = params.max_new_tokens + max(later, default=shortest_opening) - shortest_opening
                if needed > sized_for:  # the cache grows seldom, since that copies it
                    sized_for = max(needed, 2 * sized_for)
                    longer = dataclasses.replace(params, max_new_tokens=sized_for)
                    rows, pages, states = self._sizes(decoder.cache, openings, longer, session.memory)
                    decoder.grow_to(pages, states)
                    batch.capacity = Capacity(rows, self.batcher.budget)
                batch.add([list(own) for _, own in itertools.groupby(new, lambda one: (one.request, one.ids))])

                for _ in range(_PASSES_BETWEEN_TURNS):
                    batch.advance()
                for sample in [sample for sample in turns if sample.finish_reason]:
                    queue.finish(sample.request, turns.pop(sample), sample.completion())
                begun = _turns_of(queue.take(wait=not turns), params)
                turns |= begun
                new = list(begun)
        self._session = session

    def _decode(self, requests: Sequence[Request], params: SamplingParams, stays_sharded: bool) -> Groups:
        scorer = self.policy.scorer
        groups = [new_samples(request, params) for request in requests]
        samples = [sample for group in groups for sample in group]
        with progress.task("sampling tokens", params.max_new_tokens * len(samples)) as task:

            def count_up() -> None:
                task.done = sum(params.max_new_tokens if one.finish_reason else len(one.ids) for one in samples)

            if stays_sharded:
                self._decode_in_step_with_other_ranks(groups, params, count_up)
            elif groups:
                session = self._session_for(requests, params)
                self._session = None  # a call that fails may leave its pages half written
                with session.copies.in_use():
                    if session.decoder is None:
                        for batch in self._static_batches(groups, params):
                            decode_static_batch(scorer, batch, params, self.stops, count_up)
                    else:
                        rows, pages, states = self._sizes(session.decoder.cache, requests, params, session.memory)
                        session.decoder.grow_to(pages, states)
                        capacity = Capacity(rows, self.batcher.budget)
                        ContinuousBatch(session.decoder, capacity, params, self.stops).finish(groups, count_up)
                self._session = session
        return groups

    def _session_for(self, requests: Sequence[Request], params: SamplingParams) -> _Session:
        policy, scorer = self.policy, self.policy.scorer
        is_paged = self._can_batch_continuously(requests, params)
        if self._session is not None and (self._session.decoder is not None) == is_paged:
            return self._session
        self._session = None
        free = free_memory_bytes(scorer.device)
        cache = PagedCache(policy) if is_paged else None

        def memory_beside(weight_bytes: int) -> float:
            return self._share_for_cache * (free - weight_bytes - self.batcher.budget * self._token_bytes.passing)

        # The towers run once for a prompt, so only the language model is worth copying.
        language_model = nn.ModuleList([families.decoder(scorer.model), scorer.model.get_output_embeddings()])
        copies = SamplingWeights(language_model, scorer.dtype, whole_blocks=is_paged and policy.plan.prepares_blocks)
        extra = copies.bytes
        makes_copies = self._copies_weights and extra <= _SHARE_FOR_WEIGHTS * free
        if makes_copies and cache is not None and not policy.trainable.language_model:
            # Adding LoRA's update in gains less than more samples at once do.
            with_copies, without = (self._sizes(cache, requests, params, memory_beside(size)) for size in (extra, 0))
            makes_copies = with_copies == without
        if makes_copies:
            copies.make(may_pack=self._network is None)
        decoder = None if cache is None else PagedDecoder(policy, cache, self._network)
        return _Session(copies, decoder, memory_beside(extra if makes_copies else 0))

    def _sizes(
        self, cache: PagedCache, requests: Sequence[Request], params: SamplingParams, memory: float
    ) -> sizing.Sizes:
        return sizing.sizes(cache, requests, params.max_new_tokens, self._vocabulary, memory, self._most_rows)

    @property
    def _vocabulary(self) -> int:
        return len(self.policy.scorer.model.get_output_embeddings().weight)

    def _decode_in_step_with_other_ranks(
        self, groups: Groups, params: SamplingParams, on_token: Callable[[], None]
    ) -> None:
        """Every pass gathers the weights, so every rank must run as many."""
        scorer = self.policy.scorer
        processes = self.batcher.processes
        batches = self._static_batches(groups, params) if groups else []
        with self.batcher.in_passes():
            for number in range(processes.max_if_in_step(len(batches))):
                idle = new_samples(Request(Fork([scorer.pad_id], []), count=1, seed=(0,), room=1), params)
                batch = batches[number] if number < len(batches) else [idle]
                decode_static_batch(scorer, batch, params, self.stops, on_token, processes.on_any_rank)

    def _can_batch_continuously(self, requests: Sequence[Request], params: SamplingParams) -> bool:
        threshold = families.long_rope_threshold(self.policy.scorer.model.config) or math.inf
        stays_short = max(len(request.prompt.prompt) for request in requests) + params.max_new_tokens <= threshold
        return self.policy.plan.continuous_batching and stays_short

    def _static_batches(self, groups: Groups, params: SamplingParams) -> list[Groups]:
        """Prompts of like length go together, since a static batch is padded to its longest."""
        rows = self._static_rows(groups, params)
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

    def _static_rows(self, groups: Groups, params: SamplingParams) -> int:
        """Return how many samples fit, each with a copy of its prompt's keys, even if all run to their full length."""
        tokens = params.max_new_tokens + max(map(_prompt_length, groups))
        tokens += families.cross_attended_positions(self.policy.scorer.model.config)
        row_bytes = tokens * self._token_bytes.cached + self._vocabulary * sizing.BYTES_PER_LOGIT
        # The other half is for the pass over the prompts, and for the copies that the model's own attention makes.
        fitting = sizing.rounded_down(free_memory_bytes(self.policy.scorer.device) / 2 / row_bytes, bits=2)
        return min(fitting, self._most_rows, sum(len(group) for group in groups))

    def _fits(self, size: int) -> bool:
        return size <= _SHARE_FOR_WEIGHTS * free_memory_bytes(self.policy.scorer.device)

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
        self._share_for_cache *= 0.75
        log.warning(f"Out of memory in sampling; repeating the work with {self._most_rows} sample(s) at a time.")


def _prompt_length(group: list[Sample]) -> int:
    return len(group[0].request.prompt.prompt)


def _turns_of(requests: Sequence[Request], params: SamplingParams) -> dict[Sample, int]:
    """Return each request's samples, with their numbers within it."""
    return {sample: number for request in requests for number, sample in enumerate(new_samples(request, params))}
