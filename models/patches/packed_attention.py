"""Attention over a pack, at the cost of its forks and not of its square.

It plugs into transformers' attention and mask registries. The mask step turns a pack into a plan: groups of segments
of like size, each with the model's own mask. The attention step gathers each group and makes one fused call for it.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from forktune.models.scoring.layouts import Pack, Segment, to_device

_PREFIX = "forktune_"
_current: ContextVar[Pack | None] = ContextVar("pack", default=None)


class _Group(NamedTuple):
    queries: tuple[int, int]  # segments, and the longest one's tokens
    keys: tuple[int, int]
    bias: Tensor | None  # [segments, 1, queries, keys]; None where the mask is plainly causal


class _Plan(NamedTuple):
    groups: list[_Group]
    query_index: Tensor  # every group's tokens, with padding, as positions in the pack
    key_index: Tensor
    output_index: Tensor  # [T]: each position's place in query_index


def install(model: Any) -> None:
    """Route the language model's attention through here. Outside `packed`, it still does what it did."""
    config = model.get_decoder().config
    original = config._attn_implementation.removeprefix(_PREFIX)
    AttentionInterface.register(_PREFIX + original, functools.partial(_attend, original))
    AttentionMaskInterface.register(_PREFIX + original, functools.partial(_mask, original))
    config._attn_implementation_internal = _PREFIX + original


def uninstall(model: Any) -> None:
    config = model.get_decoder().config
    config._attn_implementation_internal = config._attn_implementation.removeprefix(_PREFIX)


@contextlib.contextmanager
def packed(pack: Pack | None) -> Iterator[None]:
    token = _current.set(pack)
    try:
        yield
    finally:
        _current.reset(token)


def _mask(original: str, **arguments: Any) -> Any:
    pack = _current.get()
    if pack is None:
        return AttentionMaskInterface()[original](**arguments)
    # transformers hands a 4D tensor to the layers untouched, also when checkpointing runs them again.
    carrier: Any = torch.empty(1, 1, 0, 0, dtype=torch.bool)
    carrier.plan = _plan(pack, arguments["mask_function"], arguments["dtype"], torch.device(arguments["device"]))
    return carrier


def _grouped(segments: list[Segment], slack: int) -> list[list[Segment]]:
    """Put segments together while padding them to one size wastes at most a quarter, or `slack` query-key pairs."""

    def keys(segment: Segment) -> int:
        return len(segment.prefix) + len(segment.tokens)

    groups: list[list[Segment]] = []
    for segment in sorted(segments, key=lambda segment: (bool(segment.prefix), -keys(segment))):
        if groups and bool(groups[-1][0].prefix) == bool(segment.prefix):
            members = [*groups[-1], segment]
            with_padding = len(members) * max(len(member.tokens) for member in members) * keys(members[0])
            if with_padding <= 1.25 * sum(len(member.tokens) * keys(member) for member in members) + slack:
                groups[-1] = members
                continue
        groups.append([segment])
    return groups


def _plan(pack: Pack, allowed: Callable[..., Tensor], dtype: torch.dtype, device: torch.device) -> _Plan:
    def pad(rows: list[list[int]]) -> tuple[Tensor, Tensor]:
        width = max(map(len, rows))
        real = torch.arange(width) < torch.tensor(list(map(len, rows)))[:, None]
        return torch.tensor([row + row[-1:] * (width - len(row)) for row in rows]), real

    groups, query_index, key_index, is_real = [], [], [], []
    zero = torch.zeros(1, 1, 1, 1, dtype=torch.long, device=device)  # the batch and head index
    # A kernel launch is worth far more padding on a GPU than on a CPU.
    for members in _grouped(pack.segments, slack=64**2 if device.type == "cpu" else 1024**2):
        queries, real_query = pad([list(member.tokens) for member in members])
        keys, real_key = pad([[*member.prefix, *member.tokens] for member in members])
        query_columns = to_device(pack.columns[queries], device)[:, None, :, None]
        first_columns = pack.columns[queries[:, :1]] - torch.tensor([[len(member.prefix)] for member in members])
        key_columns = (first_columns + torch.arange(keys.shape[1])).clamp(max=len(pack.columns) - 1)
        key_columns = to_device(key_columns, device)[:, None, None, :]
        in_segment = to_device(real_key, device)[:, None, None, :]
        mask = allowed(zero, zero, query_columns, key_columns) & in_segment
        bias = None
        if members[0].prefix or not torch.equal(mask, (key_columns <= query_columns) & in_segment):
            # Made once for all layers: given a boolean mask, each would convert it and keep its own copy.
            bias = torch.zeros(mask.shape, dtype=dtype, device=device).masked_fill_(~mask, -torch.inf)
        groups.append(_Group((len(members), queries.shape[1]), (len(members), keys.shape[1]), bias))
        query_index.append(queries.flatten())
        key_index.append(keys.flatten())
        is_real.append(real_query.flatten())
    real = torch.cat(is_real).nonzero()[:, 0]
    indices = torch.cat(query_index), torch.cat(key_index), real[torch.cat(query_index)[real].argsort()]
    return _Plan(groups, *(to_device(index, device) for index in indices))


def _cpu_sdpa(module: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, **options: Any) -> Any:
    """Given a mask, transformers' own copies the keys for each head, which only CUDA's kernels need."""
    output = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, bias, is_causal=bias is None, scale=options.get("scaling"), enable_gqa=True
    )
    return output.transpose(1, 2), None


def _attend(original: str, module: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Any:
    """query is [1, heads, T, D]; key and value may have fewer heads. Returns [1, T, heads, D]."""
    plan: _Plan | None = getattr(rest[0] if rest else options.get("attention_mask"), "plan", None)
    # Eager attention is the model's own code, with whatever it adds to the scores, such as Gemma 2's soft cap.
    own = vars(sys.modules[type(module).__module__]).get("eager_attention_forward")
    attend: Callable[..., Any] = AttentionInterface().get_interface(original, own)
    if plan is None:
        return attend(module, query, key, value, *rest, **options)
    options.pop("attention_mask", None)

    def gather(states: Tensor, index: Tensor, shapes: list[tuple[int, int]]) -> list[Tensor]:
        parts = states.squeeze(0).transpose(0, 1).index_select(0, index).split([rows * width for rows, width in shapes])
        return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]

    queries = gather(query, plan.query_index, [group.queries for group in plan.groups])
    keys, values = (gather(states, plan.key_index, [group.keys for group in plan.groups]) for states in (key, value))
    if original == "sdpa" and query.is_cpu:
        attend = _cpu_sdpa
    outputs = []
    for group, states in zip(plan.groups, zip(queries, keys, values, strict=True), strict=True):
        bias = group.bias
        if bias is None and original == "eager":
            bias = query.new_full((1, 1, group.queries[1], group.keys[1]), -torch.inf).triu(1)
        outputs.append(attend(module, *states, bias, **options)[0].flatten(0, 1))
    return torch.cat(outputs).index_select(0, plan.output_index).unsqueeze(0), None
