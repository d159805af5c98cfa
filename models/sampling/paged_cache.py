"""The tensors of the paged KV cache, and the recurrent states beside them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from forktune.data.fork import Answer, Fork
from forktune.models.attention.packing import LayerCache, LayerKeys, LayerState, map_tensors
from forktune.models.attention.paged_attention import FlashPages, LayerPages, Places, PlainPages
from forktune.models.attention.recurrent_layers import StateCache
from forktune.models.device import to_device
from forktune.models.loaded_model import LoadedModel
from forktune.models.sampling.page_table import PageTable, Pool


@torch.no_grad()
def carried_by_layer(model: LoadedModel) -> dict[nn.Module, LayerCache]:
    """Run one token, to see what each layer really keeps."""
    scorer = model.scorer
    carried: dict[nn.Module, LayerCache] = {}
    inputs = scorer.lay_out([Fork([scorer.pad_id], [Answer([scorer.pad_id])])], model.plan)
    scorer.prefill(inputs, model.plan, carried.__setitem__, with_logits=False)
    return carried


class PagedCache:
    def __init__(self, model: LoadedModel) -> None:
        like, dtype = model.carried, model.scorer.dtype
        self.by_flash = model.plan.flash_decoding
        kind = FlashPages if self.by_flash else PlainPages
        self.pages: dict[nn.Module, LayerPages] = {
            layer: kind(own, dtype) for layer, own in like.items() if isinstance(own, LayerKeys)
        }
        self.states: dict[nn.Module, LayerState] = {
            layer: map_tensors(torch.zeros_like, own) for layer, own in like.items() if isinstance(own, LayerState)
        }
        self.table = PageTable(kind.page_tokens, has_states=bool(self.states))
        self.device = model.scorer.device
        self.page_bytes = sum(pages.page_bytes for pages in self.pages.values())
        self.state_bytes = sum(tensor[0].nbytes for tensor in self._state_tensors())

    def grow_to(self, pages: int, states: int) -> bool:
        """Say whether any tensor was replaced. That is done a layer at a time, so the cache is never there twice."""
        table = self.table
        grows_pages, grows_states = pages > table.pages.size, table.has_states and states > table.states.size
        if grows_pages:
            for own in self.pages.values():
                own.grow_to(1 + pages)
            table.pages.grow_to(pages)
        if grows_states:
            more = states - table.states.size
            for layer, state in self.states.items():
                self.states[layer] = map_tensors(
                    lambda old: torch.cat([old, old.new_zeros(more, *old.shape[1:])]), state
                )
            table.states.grow_to(states)
        return grows_pages or grows_states

    def make_due_copies(self) -> None:
        self._copy(self.table.pages, lambda: [part for own in self.pages.values() for part in (own.keys, own.values)])
        self._copy(self.table.states, self._state_tensors)

    def on_device(self, places: list[int]) -> Places:
        flat = to_device(torch.tensor(places, dtype=torch.long), self.device)
        return Places(flat // self.table.page_tokens, flat % self.table.page_tokens)

    def read_states(self, layer: nn.Module, slots: Tensor) -> LayerState:
        return map_tensors(lambda tensor: tensor.index_select(0, slots), self.states[layer])

    def write_states(self, layer: nn.Module, slots: Tensor, states: LayerState) -> None:
        for stored, new in zip(self.states[layer], states, strict=True):
            if stored is not None and new is not None:
                stored[slots] = new.to(stored.dtype)

    def advance_states(self, slots: Tensor, layer: nn.Module, forward: Callable[..., Any], hidden: Tensor) -> Tensor:
        """The way through a recurrent layer for a decoding step, in which each row's state is in its slot."""
        cache = StateCache(self.read_states(layer, slots))
        output = forward(hidden, cache=cache)
        self.write_states(layer, slots, cache.state)
        return output

    def _state_tensors(self) -> list[Tensor]:
        return [tensor for state in self.states.values() for tensor in state if tensor is not None]

    def _copy(self, pool: Pool, tensors: Callable[[], list[Tensor]]) -> None:
        if pool.copies:
            copies, originals = to_device(torch.tensor(list(pool.copies.items())).T, self.device)
            for tensor in tensors():
                tensor[copies] = tensor[originals]
            pool.copies.clear()
