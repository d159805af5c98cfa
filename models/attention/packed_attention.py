"""Attention over a packed row, at the cost of its forks and not of its square.

It plugs into transformers' attention and mask registries. The mask step turns the packing into a schedule, which is
groups of segments of like size. The attention step gathers each group and makes one call for it.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from forktune.models import families
from forktune.models.attention.causal_attention import causal_attention, causal_bias
from forktune.models.attention.schedule import Packing, Schedule, schedule_for

_NAME_PREFIX = "forktune_"


class LayerKeys(NamedTuple):
    keys: Tensor  # [1, heads, T, D]
    values: Tensor
    window: int | None  # how many tokens the layer sees, if not all

    def map(self, change: Callable[[Tensor], Tensor]) -> "LayerKeys":
        return LayerKeys(change(self.keys), change(self.values), self.window)


@dataclass
class KeyExchange:
    """Keys that go into a pass or come out of it, by attention layer."""

    held: dict[nn.Module, LayerKeys] = field(default_factory=dict)  # those of the tokens before the row
    recorded: dict[nn.Module, LayerKeys] | None = None  # the row's own are put here, unless it is None


_current_pass: ContextVar[tuple[Packing, KeyExchange] | None] = ContextVar("packed pass", default=None)


class _Carrier(Tensor):
    """An empty mask on which a schedule rides.

    transformers hands a 4D tensor to the layers untouched, also when checkpointing runs them again.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    schedule: Schedule
    exchange: KeyExchange
    window: int | None

    def __getitem__(self, index: Any) -> "_Carrier":  # Gemma 4 takes all its rows by a slice
        return self


def install(model: Any) -> None:
    """Route the language model's attention through here. Outside `packed`, it still does what it did."""
    config = families.decoder(model).config
    original = config._attn_implementation.removeprefix(_NAME_PREFIX)
    AttentionInterface.register(_NAME_PREFIX + original, functools.partial(_attend, original))
    AttentionMaskInterface.register(_NAME_PREFIX + original, functools.partial(_mask, original))
    config._attn_implementation_internal = _NAME_PREFIX + original


def uninstall(model: Any) -> None:
    config = families.decoder(model).config
    config._attn_implementation_internal = config._attn_implementation.removeprefix(_NAME_PREFIX)


@contextlib.contextmanager
def packed(packing: Packing | None, exchange: KeyExchange) -> Iterator[None]:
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
    carrier.window = arguments.get("local_size")
    carrier.schedule = schedule_for(packing, arguments["mask_function"], arguments["dtype"], device)
    return carrier


@torch.compiler.disable  # every pass has its own number of groups, and would get its own graph
def _attend(original: str, module: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Any:
    """query is [1, heads, T, D]; key and value may have fewer heads. Returns [1, T, heads, D], and no weights."""
    mask: Any = rest[0] if rest else options.get("attention_mask")
    schedule: Schedule | None = getattr(mask, "schedule", None)
    # Eager attention is the model's own code, with whatever it adds to the scores, such as Gemma 2's soft cap.
    eager = vars(sys.modules[type(module).__module__]).get("eager_attention_forward")
    attend: Callable[..., Any] = AttentionInterface().get_interface(original, eager)
    if schedule is None:
        return attend(module, query, key, value, *rest, **options)
    options.pop("attention_mask", None)
    if original == "sdpa":
        attend = functools.partial(_sdpa, attend)
    exchange: KeyExchange = mask.exchange
    if exchange.recorded is not None:
        # Models tell their window to the mask step, or to this one for flash attention's sake, or to both.
        exchange.recorded[module] = LayerKeys(key, value, mask.window or options.get("sliding_window"))
    if exchange.held:
        key = torch.cat([exchange.held[module].keys, key], dim=2)
        value = torch.cat([exchange.held[module].values, value], dim=2)

    key_shapes = [group.key_shape for group in schedule.groups]
    queries = _gather(query, schedule.query_index, [group.query_shape for group in schedule.groups])
    keys = _gather(key, schedule.key_index, key_shapes)
    values = _gather(value, schedule.key_index, key_shapes)
    outputs = []
    for number, group in enumerate(schedule.groups):
        bias = group.bias
        if bias is None and original == "eager":  # which has no causal switch
            bias = causal_bias(queries[number], keys[number])
        output, _ = attend(module, queries[number], keys[number], values[number], bias, **options)
        outputs.append(output.flatten(0, 1))  # [segments × Q, heads, D]
    return torch.cat(outputs).index_select(0, schedule.output_index).unsqueeze(0), None


def _gather(states: Tensor, index: Tensor, shapes: list[tuple[int, int]]) -> list[Tensor]:
    """From [1, heads, T, D] to one [segments, heads, tokens, D] for each group."""
    by_position = states.squeeze(0).transpose(0, 1).index_select(0, index)  # [slots, heads, D]
    parts = by_position.split([segments * tokens for segments, tokens in shapes])
    return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]


def _sdpa(
    stock: Callable[..., Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    **options: Any,
) -> Any:
    scale = options.get("scaling")
    if bias is None:
        output = causal_attention(query, key, value, scale)
    elif query.is_cpu:  # given a mask, transformers' own copies the keys for each head, which only CUDA's kernels need
        output = torch.nn.functional.scaled_dot_product_attention(query, key, value, bias, scale=scale, enable_gqa=True)
    else:
        return stock(module, query, key, value, bias, **options)
    return output.transpose(1, 2), None
