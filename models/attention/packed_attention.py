"""Attention over a packed row, at the cost of its forks and not of its square.

It plugs into transformers' attention and mask registries. The mask step turns the packing into a schedule of tiles,
and the attention step computes those.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from forktune.models import families
from forktune.models.attention import head_exchange, recurrent_layers, tiled_attention
from forktune.models.attention.packing import AttentionKind, AttentionScale, CacheHooks, LayerKeys, Packing
from forktune.models.attention.schedule import tiles_for

_NAME_PREFIX = "forktune_"

_current_pass: ContextVar[tuple[Packing, CacheHooks] | None] = ContextVar("packed pass", default=None)


class _Carrier(Tensor):
    """An empty tensor that is passed as the attention mask, and carries the schedule of tiles.

    transformers hands a 4D tensor to the layers untouched, also when checkpointing runs them again.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    schedule: tiled_attention.Schedule
    exchange: CacheHooks
    window: int | None
    row_length: int

    def __getitem__(self, index: Any) -> "_Carrier":  # Gemma 4 takes all its rows by a slice
        return self


def install(model: Any) -> None:
    """Route the language model's attention through here. Outside `packed`, it still does what it did."""
    config = families.decoder(model).config
    original = config._attn_implementation.removeprefix(_NAME_PREFIX)
    AttentionInterface.register(_NAME_PREFIX + original, functools.partial(_attend, original))
    AttentionMaskInterface.register(_NAME_PREFIX + original, functools.partial(_mask, original))
    config._attn_implementation_internal = _NAME_PREFIX + original
    recurrent_layers.install(model)


def uninstall(model: Any) -> None:
    config = families.decoder(model).config
    config._attn_implementation_internal = config._attn_implementation.removeprefix(_NAME_PREFIX)
    recurrent_layers.uninstall(model)


@contextlib.contextmanager
def packed(packing: Packing | None, exchange: CacheHooks) -> Iterator[None]:
    """Tell the mask step about the packed row of the pass that runs within this."""
    token = _current_pass.set(None if packing is None else (packing, exchange))
    try:
        yield
    finally:
        _current_pass.reset(token)


def _mask(original: str, **arguments: Any) -> Any:
    current = _current_pass.get()
    if current is None:
        return AttentionMaskInterface()[original](**arguments)
    carrier = torch.empty(1, 1, 0, 0, dtype=torch.bool).as_subclass(_Carrier)
    device = torch.device(arguments["device"])
    packing, carrier.exchange = current
    carrier.row_length = len(packing.fork_starts)
    carrier.window = arguments.get("local_size")
    tiles = tiles_for(packing, arguments["mask_function"], device)
    carrier.schedule = tiled_attention.Schedule(tiles, packing.cached_length, device)
    return carrier


@torch.compiler.disable  # every pass has its own tiles, and would get its own graph
def _attend(original: str, module: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Any:
    """query is [1, heads, T, D]; key and value may have fewer heads. Returns [1, T, heads, D], and no weights."""
    mask = rest[0] if rest else options.get("attention_mask")
    if not isinstance(mask, _Carrier):
        eager = vars(sys.modules[type(module).__module__]).get("eager_attention_forward")
        return AttentionInterface().get_interface(original, eager)(module, query, key, value, *rest, **options)

    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    scoring = AttentionScale(options.get("scaling") or query.shape[-1] ** -0.5, options.get("softcap"))
    # Models tell their window to the mask step, or to this one for flash attention's sake, or to both.
    window, sinks = mask.window or options.get("sliding_window"), options.get("s_aux")
    own = LayerKeys(key, value, AttentionKind(query.shape[1], scoring, window, has_sinks=sinks is not None))
    exchange = mask.exchange
    if exchange.ranks is not None:
        return head_exchange.attend(query, own, mask.schedule, sinks, exchange.ranks, mask.row_length)[None], None
    cached = None if exchange.cached is None else exchange.cached(module)
    if exchange.record is not None:
        exchange.record(module, own)
    output = tiled_attention.attend(query, own, mask.schedule, cached, sinks)
    return output.unsqueeze(0), None
