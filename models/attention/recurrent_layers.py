"""A packed row in the layers that carry a state along it: convolutions, the gated delta rule, and Mamba.

The row is cut where sequences part. A prompt runs once, and each answer starts from its final state, through which the
gradient flows back. The layer's own code does the arithmetic, and is given a cache that only hands states in and out.

    row    p p p a a b b b        runs    p p p    and then, from its state,    a a .
                                                                                b b b
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from forktune.models import families
from forktune.models.attention.packing import CacheHooks, LayerState, Packing
from forktune.models.device import to_device

# The model's forward hands this keyword on to its layers, also when checkpointing runs them again.
KEYWORD = "forktune_route"
# The tokens of padding that are worth one call less. A kernel launch costs a GPU far more than a CPU.
_PADDING_SLACK = {"cpu": 32, "cuda": 1024}


def install(model: Any) -> None:
    for layer in families.recurrent_layers(model):
        if not isinstance(layer.forward, _Routed):
            layer.forward = _Routed(layer)


def uninstall(model: Any) -> None:
    for layer in families.recurrent_layers(model):
        if isinstance(layer.forward, _Routed):
            layer.forward.remove()


class _Routed:
    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer
        self._forward = layer.forward
        self._was_replaced = "forward" in vars(layer)

    def __call__(self, *arguments: Any, **named: Any) -> Tensor:
        if KEYWORD not in named:
            return self._forward(*arguments, **named)
        return named[KEYWORD](self._layer, self._forward, arguments[0] if arguments else named["hidden_states"])

    def remove(self) -> None:
        del self._layer.forward
        if self._was_replaced:
            self._layer.forward = self._forward


class StateCache:
    """What such a layer asks of transformers' cache. That one writes in place, which would stop the gradient."""

    def __init__(self, start: LayerState | None) -> None:
        self._convolution: Tensor | None = None if start is None else start.convolution
        self._recurrent = None if start is None else start.recurrent

    @property
    def state(self) -> LayerState:
        assert self._convolution is not None
        return LayerState(self._convolution, self._recurrent)

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> None:
        """Given one, the layer would update it in place."""

    def update_conv_state(self, inputs: Tensor, layer_idx: int, state_idx: int, conv_kernel_size: int) -> Tensor:
        """Return the new inputs, [B, channels, T], after those that the convolution still reaches."""
        reach = conv_kernel_size - 1
        earlier = inputs.new_zeros(*inputs.shape[:2], reach) if self._convolution is None else self._convolution
        joined = torch.cat([earlier.to(inputs.dtype), inputs], dim=-1)
        self._convolution = joined[..., -reach:].clone()  # a view would keep all the inputs alive
        return joined

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._recurrent

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    def update_recurrent_state(self, state: Tensor, layer_idx: int) -> None:
        self._recurrent = state


class _Run(NamedTuple):
    """Tokens that go through a layer in one go."""

    positions: list[int]
    after: int | None  # the position whose state it starts from, which is below 0 if that is cached
    level: int  # how many runs must come before it
    keeps_state: bool


class _Batch(NamedTuple):
    runs: list[_Run]
    positions: Tensor  # [runs, tokens]
    mask: Tensor | None  # the same shape, and false on padding at the left


class PackedRoute:
    def __init__(self, packing: Packing, exchange: CacheHooks, device: torch.device, may_pad_left: bool) -> None:
        self._exchange = exchange
        self._cached_ends = [tokens[-1] for tokens in packing.cached]
        self._batches = []
        places: dict[int, int] = {}  # each position's place among the batches' outputs
        start = 0
        for runs in _batched(_runs(packing, set(exchange.ends)), _PADDING_SLACK[device.type], may_pad_left):
            # Padding comes before a state that is to be kept, and is masked. Elsewhere it comes last, and is not seen.
            width = len(runs[0].positions) if runs[0].keeps_state else max(2, len(runs[0].positions))
            on_left = [width - len(run.positions) if run.keeps_state else 0 for run in runs]
            table = []
            for run, left in zip(runs, on_left, strict=True):
                table.append((run.positions[:1] * left + run.positions + run.positions[-1:] * width)[:width])
                places.update(zip(run.positions, itertools.count(start + left)))
                start += width
            mask = to_device(torch.arange(width) >= torch.tensor(on_left)[:, None], device) if any(on_left) else None
            self._batches.append(_Batch(runs, to_device(torch.tensor(table), device), mask))
        self._output_index = to_device(torch.tensor([places[position] for position in range(len(places))]), device)

    @torch.compiler.disable  # every pass has its own runs, and would get its own graph
    def __call__(self, layer: nn.Module, forward: Callable[..., Tensor], hidden: Tensor) -> Tensor:
        """`hidden` and the result are [1, T, H]."""
        exchange = self._exchange
        states: dict[int, LayerState] = {}  # by the position that each comes after
        if exchange.cached is not None:
            states.update(zip(self._cached_ends, _apart(exchange.cached(layer)), strict=True))
        outputs = []
        for runs, positions, mask in self._batches:
            starts = [states[run.after] for run in runs if run.after is not None]
            cache = StateCache(_joined(starts) if starts else None)
            with _chunks_for(layer, tokens=positions.shape[1]):
                output = forward(nn.functional.embedding(positions, hidden[0]), cache=cache, attention_mask=mask)
            outputs.append(output.flatten(0, 1))
            if runs[0].keeps_state:
                states.update(zip((run.positions[-1] for run in runs), _apart(cache.state), strict=True))
        if exchange.record is not None:
            exchange.record(layer, _joined([states[end] for end in exchange.ends]))
        return torch.cat(outputs).index_select(0, self._output_index)[None]


@contextlib.contextmanager
def _chunks_for(layer: Any, tokens: int) -> Iterator[None]:
    """Mamba pads each run to whole chunks of 256 tokens, which would take many times the memory of a short answer."""
    if not hasattr(layer, "chunk_size"):
        yield
        return
    usual = layer.chunk_size
    layer.chunk_size = min(usual, max(16, 1 << (tokens // 4).bit_length()))
    try:
        yield
    finally:
        layer.chunk_size = usual


def _runs(packing: Packing, recorded: set[int]) -> list[_Run]:
    """Cut the segments after each token from which another goes on, or whose state is to be recorded."""
    cuts = recorded | {segment.prefix[-1][-1] for segment in packing.segments if segment.prefix}
    runs = []
    # What a sequence that goes on from a position begins with: tokens to run again, a state, and a level.
    openings: dict[int | None, _Run] = {}
    for segment in packing.segments:
        before = segment.prefix[-1][-1] if segment.prefix else None
        stops = [position + 1 for position in segment.tokens[:-1] if position in cuts]
        for start, stop in itertools.pairwise([segment.tokens.start, *stops, segment.tokens.stop]):
            opening = openings.get(before, _Run([], before, 0, False))
            before = stop - 1
            run = opening._replace(positions=[*opening.positions, *range(start, stop)], keeps_state=before in cuts)
            # Given one token and a state, a layer takes its path for decoding, which has no backward pass.
            if run.keeps_state and len(run.positions) == 1 and before not in recorded:
                openings[before] = run
                if stop == segment.tokens.stop:  # nothing of its own segment would run it
                    runs.append(run._replace(keeps_state=False))
            else:
                openings[before] = _Run([], before, run.level + 1, False)
                runs.append(run)
    return runs


def _batched(runs: list[_Run], slack: int, may_pad_left: bool) -> Iterator[list[_Run]]:
    """Yield runs that can go together, the longest first."""

    def kind(run: _Run) -> tuple[float, bool, int]:
        is_first = run.after is None
        if not run.keeps_state:
            return torch.inf, is_first, 0
        # Masked padding leaves an empty state empty, but any other would decay.
        return run.level, is_first, 0 if is_first and may_pad_left else len(run.positions)

    for _, alike in itertools.groupby(sorted(runs, key=lambda run: (kind(run), -len(run.positions))), kind):
        batch: list[_Run] = []
        tokens = 0
        for run in alike:
            tokens += len(run.positions)
            if batch and (len(batch) + 1) * len(batch[0].positions) > 1.125 * tokens + slack:
                yield batch
                batch, tokens = [], len(run.positions)
            batch.append(run)
        yield batch


def _apart(states: LayerState) -> list[LayerState]:
    convolutions = states.convolution.split(1)
    recurrents = [None] * len(convolutions) if states.recurrent is None else states.recurrent.split(1)
    return list(map(LayerState, convolutions, recurrents))


def _joined(states: list[LayerState]) -> LayerState:
    convolutions, recurrents = zip(*states, strict=True)
    return LayerState(torch.cat(convolutions), None if recurrents[0] is None else torch.cat(recurrents))
