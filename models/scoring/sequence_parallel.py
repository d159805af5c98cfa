"""One packed row, computed by several ranks.

A pass belongs to one rank of a group. The others are in an idle pass, and there they help: each gets the forks, and
runs the decoder on a slice of their row and the head on a share of the scored tokens. Media and position ids come
before the slicing, so an image may lie across two slices.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from forktune.data.fork import Fork
from forktune.models.device import to_device
from forktune.models.mesh import SequenceGroup
from forktune.models.scoring.plan import UNMODIFIED, Balance, Distribution

# The decoder's arguments that have a value for each token, and their axis of tokens.
_TOKEN_AXES = {
    "input_ids": 1,
    "inputs_embeds": 1,
    "position_ids": -1,
    "attention_mask": -1,
    "per_layer_inputs": 1,  # Gemma 3n and 4
    "visual_pos_masks": 1,  # Qwen3-VL
}


class IdleFork(Fork):
    """What a rank scores when it has no work of its own, but must stay in step with the others."""


class ScoringCall(NamedTuple):
    """What the ranks that share a row must know of its pass."""

    forks: Sequence[Fork]
    distribution: Distribution = UNMODIFIED
    entropy: bool = False
    balance: Balance = "fork"
    keeps_head: bool = False  # only the rank that has the forks can run the head


def call_to_serve(ranks: SequenceGroup, own: ScoringCall) -> tuple[ScoringCall, int | None]:
    """Return this rank's call or, if it is idle, another's; and the rank that made it, unless all are idle."""
    is_idle = isinstance(own.forks[0], IdleFork)
    calls = ranks.all_gather(None if is_idle else own)
    owner = next((rank for rank, call in enumerate(calls) if call is not None), None)
    return calls[owner] if is_idle and owner is not None else own, owner


class WholeRow:
    """A row that one rank computes alone. `SlicedRow` has the reason for each method."""

    ranks: SequenceGroup | None = None

    @contextlib.contextmanager
    def entering(self, decoder: Any) -> Iterator[None]:
        yield

    def own_tokens(self, values: Tensor, axis: int) -> Tensor:
        return values

    def own_positions(self, positions: Tensor) -> Tensor:
        return positions

    def head_share(self, values: Tensor) -> Tensor:
        return values

    def states_at(self, hidden: Tensor, positions: Tensor) -> Tensor:
        return hidden.index_select(0, to_device(positions, hidden.device))

    def joined(self, shares: Sequence[Tensor], sums: Tensor) -> tuple[Sequence[Tensor], Tensor]:
        return shares, sums


class SlicedRow(WholeRow):
    ranks: SequenceGroup

    def __init__(self, ranks: SequenceGroup, length: int, scored: int, head_rank: int | None) -> None:
        """The head runs on `scored` positions: all of them on `head_rank`, or without one a share on each rank."""
        self.ranks = ranks
        self._scored = scored
        size = math.ceil(length / ranks.size)
        self._slice = range(ranks.rank * size, (ranks.rank + 1) * size)
        self._tokens = torch.tensor(self._slice).clamp(max=length - 1)  # the last token fills the last slices up
        if head_rank is None:
            self._share = range(scored * ranks.rank // ranks.size, scored * (ranks.rank + 1) // ranks.size)
        else:
            self._share = range(scored if ranks.rank == head_rank else 0)

    @contextlib.contextmanager
    def entering(self, decoder: Any) -> Iterator[None]:
        """Within this, the decoder gets only this rank's slice."""

        def sliced(module: Any, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            own: dict[str, Any] = {
                name: self.own_tokens(options[name], axis)
                for name, axis in _TOKEN_AXES.items()
                if isinstance(options.get(name), Tensor) and options[name].numel()  # an empty mask has a schedule
            }
            if options.get("attention_mask") is None:  # transformers would work one out from the position ids
                own["attention_mask"] = own["position_ids"].new_ones(1, len(self._slice))
            if options.get("deepstack_visual_embeds"):  # for each of Qwen3-VL's first layers, [visual tokens, H]
                numbers = self.own_tokens(options["visual_pos_masks"].cumsum(1) - 1, 1)[own["visual_pos_masks"]]
                own["deepstack_visual_embeds"] = [embeds[numbers] for embeds in options["deepstack_visual_embeds"]]
            ids = [self.own_tokens(first, 1) for first in args[:1] if first is not None]  # GPT-2 has them by position
            return (*ids, *args[len(ids) :]), options | own

        with decoder.register_forward_pre_hook(sliced, with_kwargs=True):
            yield

    def own_tokens(self, values: Tensor, axis: int) -> Tensor:
        """From T along `axis` to S, the length of a slice."""
        return values.index_select(axis, to_device(self._tokens, values.device))

    def own_positions(self, positions: Tensor) -> Tensor:
        """Return those of the row's positions that are in the slice, counted from its start."""
        return positions[self._holds(positions)] - self._slice.start

    def head_share(self, values: Tensor) -> Tensor:
        """From [N, ...] to this rank's [n, ...]. A rank without a share takes one, so that its head has a gradient."""
        return values[self._share.start : self._share.stop] if self._share else values[:1]

    def states_at(self, hidden: Tensor, positions: Tensor) -> Tensor:
        """From the slice's [S, H] to the states at this rank's share of the row's `positions`, [n, H]."""
        places = to_device(self._holds(positions).nonzero()[:, 0], hidden.device)
        held = super().states_at(hidden, self.own_positions(positions))
        everything = self.ranks.all_reduce(hidden.new_zeros(len(positions), hidden.shape[1]).index_add(0, places, held))
        return self.head_share(everything).clone()  # a view would keep all of it until the backward pass

    def joined(self, shares: Sequence[Tensor], sums: Tensor) -> tuple[Sequence[Tensor], Tensor]:
        """From each rank's [n] to [N], and from each rank's `sums` to their total.

        It is one collective, so that the ranks' backward passes pair up whichever of the results a loss uses.
        """
        share = self._share
        own = torch.stack(list(shares))[:, : len(share)]
        placed = torch.nn.functional.pad(own, (share.start, self._scored - share.stop))
        whole, totals = self.ranks.all_reduce(torch.cat([placed.flatten(), sums.flatten()])).split(
            [placed.numel(), sums.numel()]
        )
        return whole.view_as(placed).unbind(), totals.view_as(sums)

    def _holds(self, positions: Tensor) -> Tensor:
        return (positions >= self._slice.start) & (positions < self._slice.stop)


WHOLE_ROW = WholeRow()
