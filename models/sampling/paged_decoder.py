"""The two passes over the paged KV cache: reading prompts into it, and decoding a token for each row."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from forktune.data.fork import Answer, Fork
from forktune.models.attention import paged_attention, recurrent_layers
from forktune.models.attention.packing import LayerCache, LayerKeys
from forktune.models.device import to_device
from forktune.models.loaded_model import LoadedModel
from forktune.models.sampling.cuda_graphs import Graphs, padded_size
from forktune.models.sampling.page_table import Context
from forktune.models.sampling.paged_cache import PagedCache
from forktune.models.scoring import layouts
from forktune.models.scoring.prefix_kv import CachedPrefix


class PrefillRequest(NamedTuple):
    """A prompt, and any tokens that were sampled after it, on their way into a context that has their pages."""

    prompt: Fork  # without the media of its cached tokens
    sampled: list[int]
    context: Context
    cached: int  # leading tokens that need not be computed
    shared: int  # leading tokens whose pages another context wrote; at least `cached`


class PagedDecoder:
    def __init__(self, model: LoadedModel, cache: PagedCache, network: Any = None) -> None:
        """`network` is the compiled model, where there is one."""
        self.model = model
        self.cache = cache
        self._network = network
        self._graphs: Graphs | None = None

    def grow_to(self, pages: int, states: int) -> None:
        if self.cache.grow_to(pages, states):
            self._graphs = None  # they hold the old tensors' addresses

    def prefill(self, requests: Sequence[PrefillRequest]) -> Tensor:
        """Return the logits of each one's next token, [requests, V]. Either all have cached tokens, or none has."""
        scorer, cache, table = self.model.scorer, self.cache, self.cache.table
        cache.make_due_copies()
        slots = to_device(torch.tensor([one.context.state_slot for one in requests]), cache.device)
        if requests[0].cached:
            forks = [
                Fork(one.prompt.prompt + one.sampled, [Answer([scorer.pad_id])], one.prompt.media) for one in requests
            ]
            inputs = layouts.after_cached_prefix(forks, [one.cached for one in requests])
        else:
            inputs = scorer.lay_out([self._as_fork(one) for one in requests], self.model.plan)

        written = [table.places(one.context, one.shared, len(one.context.tokens)) for one in requests]
        places = cache.on_device([place for own in written for place in own])
        in_row = [own[one.shared - one.cached : -1] for one, own in zip(requests, inputs.answer_tokens, strict=True)]
        positions = to_device(torch.cat(in_row), cache.device)

        def record(layer: nn.Module, carried: LayerCache) -> None:
            if isinstance(carried, LayerKeys):
                cache.pages[layer].write(places, carried.keys[positions], carried.values[positions])
            else:
                cache.write_states(layer, slots, carried)

        cached = self._cached(requests, slots) if requests[0].cached else None
        next_positions, logits = scorer.prefill(inputs, self.model.plan, record, cached)
        for one, by_axis in zip(requests, next_positions.view(-1, len(requests)).T.tolist(), strict=True):
            one.context.position_shift = tuple(position - len(one.context.tokens) for position in by_axis)
        return logits

    def _as_fork(self, request: PrefillRequest) -> Fork:
        """The sampled tokens are its answer, since a prompt may attend both ways."""
        is_last = [False] * len(request.sampled) + [True]
        return request.prompt.with_answers([Answer([*request.sampled, self.model.scorer.pad_id], is_last)])

    def _cached(self, requests: Sequence[PrefillRequest], slots: Tensor) -> CachedPrefix:
        cache = self.cache
        places = cache.on_device(
            [place for one in requests for place in cache.table.places(one.context, 0, one.cached)]
        )

        def of_layer(layer: nn.Module) -> LayerCache:
            return cache.pages[layer].read(places) if layer in cache.pages else cache.read_states(layer, slots)

        positions = torch.tensor(_position_ids([one.context for one in requests], [one.cached for one in requests]))
        return CachedPrefix(of_layer, to_device(positions.T.squeeze(0), cache.device))

    def step(self, contexts: Sequence[Context]) -> Tensor:
        """Run the last token of each context, which the cache has room for. Return the next one's logits, [rows, V]."""
        self.cache.make_due_copies()
        positions = _position_ids(contexts, [len(context.tokens) - 1 for context in contexts])
        axes, rows, width = len(positions[0]), len(contexts), max(len(context.pages) for context in contexts)
        if self.model.plan.cuda_graphs:
            rows, width = padded_size(rows), 1 << (max(4, width) - 1).bit_length()

        # All that the step needs goes to the device as one table. Its padding reads and writes page 0 and slot 0.
        lines = [
            [one.tokens[-1], len(one.tokens), one.state_slot, *position, *one.pages, *[0] * (width - len(one.pages))]
            for one, position in zip(contexts, positions, strict=True)
        ]
        lines += [[self.model.scorer.pad_id, 1, 0, *[0] * (axes + width)]] * (rows - len(contexts))
        run = functools.partial(self._run, axes)
        if not self.model.plan.cuda_graphs:
            return run(to_device(torch.tensor(lines), self.cache.device))
        self._graphs = self._graphs or Graphs(self.cache.device)
        return self._graphs.run(axes, run, torch.tensor(lines))[: len(contexts)]

    def _run(self, axes: int, lines: Tensor) -> Tensor:
        scorer, cache = self.model.scorer, self.cache
        tokens, lengths, slots = lines[:, :3].T.contiguous()
        position_ids = lines[:, 3 : 3 + axes].T.contiguous().squeeze(0)[..., None]  # [B, 1], or [axes, B, 1]
        arguments: dict[str, Any] = {"input_ids": tokens[:, None], "position_ids": position_ids}
        if cache.states:
            arguments[recurrent_layers.KEYWORD] = functools.partial(cache.advance_states, slots)
        network = scorer.model if self._network is None or len(lines) == 1 else self._network  # 1 would be a new graph
        with (
            # It spares each of a step's many small operations some bookkeeping, which FSDP and the compiler need.
            torch.inference_mode(network is scorer.model and not self.model.runtime.shard),
            torch.no_grad(),
            paged_attention.attending_to(scorer.model, cache.pages, lines[:, 3 + axes :], lengths),
        ):
            return scorer.decode_step(network, arguments)


def _position_ids(contexts: Sequence[Context], indices: list[int]) -> list[list[int]]:
    """Return [contexts, axes]. A row without media may have one axis where the others have several."""
    axes = max(len(context.position_shift) for context in contexts)
    return [
        [index + shift for shift in context.position_shift] * (axes // len(context.position_shift))
        for context, index in zip(contexts, indices, strict=True)
    ]
