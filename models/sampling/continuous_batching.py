"""Continuous batching over a paged KV cache: a finished sample's row and pages go to a waiting one.

    unread ──read──▶ waiting ──a row is free──▶ running ──▶ finished
      ▲                                            │
      └────────────── pages run out ───────────────┘

A sample that is set aside keeps its tokens, and its random numbers. Those of its keys that are gone are computed again.
"""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from forktune.data.fork import Fork, common_length, tensor_digest
from forktune.data.storage import digest
from forktune.models import families
from forktune.models.sampling.interface import SamplingParams, Stops
from forktune.models.sampling.page_table import Context
from forktune.models.sampling.paged_decoder import PagedDecoder, Reading
from forktune.models.sampling.samples import Sample, draw
from forktune.models.scoring.layouts import SHORTEST_COMMON_PREFIX

_HELD_TOKENS_FACTOR = 16  # times a pass's own tokens: one layer's keys of those before them are copied for it


class Capacity(NamedTuple):
    rows: int  # samples that decode together
    prefill_tokens: int  # in one pass over new prompts; a longer one goes alone


class _Unread(NamedTuple):
    samples: list[Sample]  # all of a prompt's, or one that was set aside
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
        self._unread: collections.deque[_Unread] = collections.deque()
        self._rows: list[_Row] = []  # the oldest first. Those past the capacity are waiting.

    @torch.no_grad()
    def finish(self, groups: Sequence[list[Sample]], on_token: Callable[[], None] = lambda: None) -> None:
        """Each of `groups` has the samples of one prompt."""
        self._unread += [_Unread(group, self._marked(group[0].request.prompt)) for group in groups]
        while self._unread or self._rows:
            if not self._read_more():
                self._decode()
                on_token()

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

    def _read_more(self) -> bool:
        """Read as many prompts as can begin at once, and draw their samples' next tokens. Say whether any could."""
        readings: list[Reading] = []
        groups: list[list[Sample]] = []
        while self._unread and (samples := len(self._rows) + sum(map(len, groups))) < self.capacity.rows:
            reading = self._admit(self._unread[0], readings, samples)
            if reading is None:
                break
            readings.append(reading)
            groups.append(self._unread.popleft().samples)
        if not readings:
            return False

        logits = self.decoder.read(readings)
        by_sample = [own for group, own in zip(groups, logits, strict=True) for _ in group]
        draw([sample for group in groups for sample in group], torch.stack(by_sample), self.params, self.stops)
        for group, (_, _, context, _, _) in zip(groups, readings, strict=True):
            self._rows += [_Row(sample, self._table.fork(context, len(context.tokens))) for sample in group]
            self._table.keep(context)
        self._let_finished_go()
        return True

    def _admit(self, unread: _Unread, same_pass: list[Reading], samples: int) -> Reading | None:
        """Give it pages, if it can join this pass. So many `samples` have pages already."""
        table, tokens = self._table, unread.tokens
        source, common = table.longest_prefix(tokens[:-1])  # the last is always run, for its logits
        shared = held = common if self._can_go_on_from(source, common, tokens) else 0
        if not held:  # it is computed whole, but may still share whole pages, even those that this pass will write
            candidates = [source, *(one.context for one in same_pass)]
            source = max(candidates, key=lambda context: common_length(context.tokens, tokens))
            shared = common_length(source.tokens, tokens[:-1]) // table.page_tokens * table.page_tokens

        own_tokens = len(tokens) - held + sum(len(one.context.tokens) - one.held for one in same_pass)
        held_tokens = held + sum(one.held for one in same_pass)
        is_too_large = max(own_tokens, held_tokens / _HELD_TOKENS_FACTOR) > self.capacity.prefill_tokens
        if same_pass and (is_too_large or bool(held) != bool(same_pass[0].held)):
            return None

        context = table.fork(source, shared)
        # With a page to spare for each sample, what is read now is not set aside a few tokens later.
        spare = samples + len(unread.samples) if samples else 0
        if not table.make_room([context], len(tokens) - shared, spare):
            table.release(context)
            return None
        table.extend(context, tokens[shared:])
        sample = unread.samples[0]
        return Reading(sample.request.prompt, list(sample.ids), context, held, shared)

    def _can_go_on_from(self, source: Context, length: int, tokens: list[int]) -> bool:
        """Media must be computed whole, and a recurrent state is there only at a sequence's end."""
        config = self.decoder.model.scorer.model.config
        return (
            length >= SHORTEST_COMMON_PREFIX
            and min(tokens[length - 1 :] + source.tokens[length - 1 :]) >= 0
            and (length == len(source.tokens) or not self._table.has_states)
            and not families.prompt_attends_both_ways(config)
        )

    def _marked(self, prompt: Fork) -> list[int]:
        """Return its ids, with a negative number that stands for the content wherever equal ids may have other keys."""
        scorer = self.decoder.model.scorer
        media = {name: tensor_digest(tensor) for name, tensor in prompt.media.items()}
        has_placeholders = any(token in scorer.media_ids for token in prompt.prompt)
        is_all_one = families.prompt_attends_both_ways(scorer.model.config) or (media and not has_placeholders)
        mark = -int.from_bytes(digest(media, prompt.prompt if is_all_one else None).encode())
        return [mark if is_all_one or token in scorer.media_ids else token for token in prompt.prompt]
