"""Continuous batching over a paged KV cache: a finished sample's row and pages go to a waiting one.

    unread ──read──▶ waiting ──a row is free──▶ running ──▶ finished
      ▲                                            │
      └────────────── pages run out ───────────────┘

A preempted sample keeps its tokens, and its random numbers. Those of its keys that are gone are computed again.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from forktune.data.fork import Fork, common_length, stack_media, tensor_digest
from forktune.data.storage import digest
from forktune.models import families
from forktune.models.sampling.interface import MediaPart, Request, SamplingParams, Stops
from forktune.models.sampling.page_table import Context
from forktune.models.sampling.paged_decoder import PagedDecoder, PrefillRequest
from forktune.models.sampling.samples import Sample, draw
from forktune.models.scoring.layouts import SHORTEST_COMMON_PREFIX

_CACHED_TOKENS_FACTOR = 16  # times a pass's own tokens: one layer's keys of those before them are copied for it


class Capacity(NamedTuple):
    rows: int  # samples that decode together
    prefill_tokens: int  # in one pass over new prompts; a longer one goes alone


class _Unread(NamedTuple):
    samples: list[Sample]  # all of a prompt's, or one that was preempted
    tokens: list[int]  # as a context has them


class _Row(NamedTuple):
    sample: Sample
    context: Context  # it lacks the sample's last token


@dataclasses.dataclass
class ContinuousBatch:
    decoder: PagedDecoder
    capacity: Capacity
    params: SamplingParams
    stops: Stops

    def __post_init__(self) -> None:
        self._table = self.decoder.cache.table
        self._model = self.decoder.model.scorer.model
        self._unread: collections.deque[_Unread] = collections.deque()
        self._rows: list[_Row] = []  # the oldest first. Those past the capacity are waiting.

    def finish(self, groups: Sequence[list[Sample]], on_token: Callable[[], None] = lambda: None) -> None:
        self.add(groups)
        while self.advance():
            on_token()

    def add(self, groups: Sequence[list[Sample]]) -> None:
        """Each has samples of one prompt. They go first, since a later turn's keys are cached only for a while."""
        unread = [_Unread(group, self._marked(group[0].request) + group[0].ids) for group in groups]
        self._unread.extendleft(reversed(unread))

    @torch.no_grad()
    def advance(self) -> bool:
        """Run one pass, over prompts if any can begin. Say whether there was anything left to do."""
        if not (self._unread or self._rows):
            return False
        if not self._prefill_more():
            self._decode()
        return True

    def _decode(self) -> None:
        while not self._table.make_room([row.context for row in self._rows[: self.capacity.rows]], new_tokens=1):
            sample, context = self._rows.pop()
            self._unread.appendleft(_Unread([sample], context.tokens + sample.ids[-1:]))
            self._table.keep(context)
        running = self._rows[: self.capacity.rows]
        if not running:
            raise MemoryError("The KV cache cannot hold one sample.")
        for sample, context in running:
            self._table.extend(context, sample.ids[-1:])
        logits = self.decoder.step([row.context for row in running])
        draw([row.sample for row in running], logits, self.params, self.stops)
        self._let_finished_go()

    def _let_finished_go(self) -> None:
        for sample, context in self._rows:
            if sample.finish_reason:
                self._table.keep(context)
        self._rows = [row for row in self._rows if not row.sample.finish_reason]

    def _prefill_more(self) -> bool:
        """Read as many prompts as can begin at once, and draw their samples' next tokens. Say whether any could."""
        readings: list[PrefillRequest] = []
        groups: list[list[Sample]] = []
        while self._unread and (samples := len(self._rows) + sum(map(len, groups))) < self.capacity.rows:
            reading = self._admit(self._unread[0], readings, samples)
            if reading is None:
                break
            readings.append(reading)
            groups.append(self._unread.popleft().samples)
        if not readings:
            return False

        logits = self.decoder.prefill(readings)
        by_sample = [own for group, own in zip(groups, logits, strict=True) for _ in group]
        draw([sample for group in groups for sample in group], torch.stack(by_sample), self.params, self.stops)
        for group, (_, _, context, _, _) in zip(groups, readings, strict=True):
            self._rows += [_Row(sample, self._table.fork(context, len(context.tokens))) for sample in group]
            self._table.keep(context)
        self._let_finished_go()
        return True

    def _admit(self, unread: _Unread, same_pass: list[PrefillRequest], samples: int) -> PrefillRequest | None:
        """Give it pages, if it can join this pass. So many `samples` have pages already."""
        table, tokens = self._table, unread.tokens
        source, common = table.longest_prefix(tokens[:-1])  # the last is always run, for its logits
        sample = unread.samples[0]
        media = self._media_after(source, common, tokens, sample.request)
        shared = cached = 0 if media is None else common
        if not cached:  # it is computed whole, but may still share whole pages, even those that this pass will write
            candidates = [source, *(one.context for one in same_pass)]
            source = max(candidates, key=lambda context: common_length(context.tokens, tokens))
            shared = common_length(source.tokens, tokens[:-1]) // table.page_tokens * table.page_tokens

        own_tokens = len(tokens) - cached + sum(len(one.context.tokens) - one.cached for one in same_pass)
        cached_tokens = cached + sum(one.cached for one in same_pass)
        is_too_large = max(own_tokens, cached_tokens / _CACHED_TOKENS_FACTOR) > self.capacity.prefill_tokens
        if same_pass and (is_too_large or bool(cached) != bool(same_pass[0].cached)):
            return None

        context = table.fork(source, shared)
        # With a page to spare for each sample, what is prefilled now is not preempted a few tokens later.
        spare = samples + len(unread.samples) if samples else 0
        if not table.make_room([context], len(tokens) - shared, spare):
            table.release(context)
            return None
        table.extend(context, tokens[shared:])
        prompt = sample.request.prompt
        return PrefillRequest(
            prompt if media is None else Fork(prompt.prompt, [], media), [*sample.ids], context, cached, shared
        )

    def _media_after(
        self, source: Context, length: int, tokens: list[int], request: Request
    ) -> dict[str, Tensor] | None:
        """Return the media that are left if so many tokens are taken from the cache, or None if they cannot be."""
        has_state = length == len(source.tokens) or not self._table.has_states  # it is there only at a sequence's end
        if length < SHORTEST_COMMON_PREFIX or not has_state or families.prompt_attends_both_ways(self._model.config):
            return None
        if not any(map(_is_media, tokens[length - 1 :] + source.tokens[length - 1 :])):
            return {}
        # Under M-RoPE a context knows only the position at its end, which its later media have moved.
        has_lost_position = families.has_mrope(self._model.config) and any(map(_is_media, source.tokens[length - 1 :]))
        if has_lost_position or families.media_change_the_mask(self._model):
            return None
        parts = self._media_parts(request)
        starts = list(itertools.accumulate((part.placeholders for part in parts), initial=0))
        cached = sum(map(_is_media, tokens[:length]))
        if cached not in starts:  # a part's tensors cannot be divided
            return None
        return stack_media([part.tensors for part in parts[starts.index(cached) :]])

    def _marked(self, request: Request) -> list[int]:
        """Return its ids, with a negative number that stands for the content wherever equal ids may have other keys."""
        ids, media_ids = request.prompt.prompt, self.decoder.model.scorer.media_ids
        parts = self._media_parts(request)
        if families.prompt_attends_both_ways(self._model.config) or not all(part.placeholders for part in parts):
            return [_mark(request.prompt.media, ids)] * len(ids)
        marks = itertools.chain(*([_mark(part.tensors)] * part.placeholders for part in parts))
        return [next(marks, token) if token in media_ids else token for token in ids]

    def _media_parts(self, request: Request) -> Sequence[MediaPart]:
        prompt, media_ids = request.prompt, self.decoder.model.scorer.media_ids
        if request.media_parts or not prompt.media:
            return request.media_parts
        return [MediaPart(sum(token in media_ids for token in prompt.prompt), prompt.media)]


def _mark(media: dict[str, Tensor], ids: list[int] | None = None) -> int:
    return -int.from_bytes(digest({name: tensor_digest(tensor) for name, tensor in media.items()}, ids).encode())


def _is_media(token: int) -> bool:
    return token < 0
