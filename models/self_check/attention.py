"""Checks of the attention kernels against the formula, on this device and in this dtype, with known inputs.

A few tokens' log-probs could not show a wrong mask or rounded scores: in bfloat16 a sound model's noise is as large.
"""

import functools

import torch
from torch import Tensor
from transformers.masking_utils import sliding_window_causal_mask_function

from forktune.data.fork import Answer, Fork
from forktune.models.attention import tiled_attention
from forktune.models.attention.packing import AttentionKind, AttentionScale, LayerKeys
from forktune.models.attention.paged_attention import LayerPages, Places
from forktune.models.attention.schedule import tiles_for
from forktune.models.device import to_device
from forktune.models.scoring import layouts

_LARGE_KEY, _LARGE_QUERY = 170.0, 20.0  # in a few channels, as in Qwen2.5
_TOLERANCE = 0.02  # relative. bfloat16 gives about 0.003, and scores that are rounded to it over 0.3.


def by_the_formula(inputs: list[Tensor], sees: Tensor, scoring: AttentionScale) -> Tensor:
    """`inputs` are the query, key and value, each [tokens, heads, D], and the sinks. `sees` is [queries, keys]."""
    query, key, value, sinks = inputs
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    scores = scoring.scale * torch.einsum("qhd,khd->qhk", query, key)
    if scoring.soft_cap:
        scores = scoring.soft_cap * torch.tanh(scores / scoring.soft_cap)
    scores = torch.cat(
        [scores.masked_fill(~sees[:, None], -torch.inf), sinks.expand(len(query), -1)[..., None]], dim=-1
    )
    return torch.einsum("qhk,khd->qhd", scores.softmax(-1)[..., :-1], value)


def random_inputs(queries: int, keys: int, head_size: int, are_large: bool) -> list[Tensor]:
    """Four query heads and two key heads, in float64, of values that every dtype holds."""
    generator = torch.Generator().manual_seed(0)
    query = torch.randn(queries, 4, head_size, generator=generator)
    key, value = torch.randn(2, keys, 2, head_size, generator=generator)
    if are_large:
        query[..., :2] += _LARGE_QUERY
        key[..., :2] += _LARGE_KEY
    sinks = torch.randn(4, generator=generator) + 2
    return [tensor.bfloat16().double() for tensor in (query, key, value, sinks)]


def relative_error(found: Tensor, expected: Tensor) -> float:
    return float(((found.detach().cpu().double() - expected.detach()).norm() / expected.detach().norm()).nan_to_num(9))


@torch.enable_grad()
def tiles_error(
    device: torch.device,
    dtype: torch.dtype,
    window: int = 20,
    head_size: int = 64,
    soft_cap: float | None = None,
    are_large: bool = False,
    unit: int = 1,
) -> list[float]:
    """Return the error of the output and of each gradient, for two forks whose lengths are multiples of `unit`.

    The first prompt and its answers are shorter than the default window, and the second's longer.
    """
    lengths = [(5, [3, 1, 4]), (9, [2, 3]), (21, [7, 25, 9])]
    forks = [Fork([0] * unit * prompt, [Answer([0] * unit * one) for one in answers]) for prompt, answers in lengths]
    row = layouts.shared(forks)
    assert row.packing is not None
    tokens = row.ids.numel()
    sees = torch.zeros(tokens, tokens, dtype=torch.bool)
    for sequence in row.answer_tokens:
        sees[sequence[:, None], sequence] = torch.ones(len(sequence), len(sequence)).tril().triu(1 - window).bool()

    scoring = AttentionScale(head_size**-0.5, soft_cap)
    exact = [tensor.requires_grad_() for tensor in random_inputs(tokens, tokens, head_size, are_large)]
    expected = by_the_formula(exact, sees, scoring)

    query, key, value, sinks = given = [to_device(one.detach().to(dtype), device).requires_grad_() for one in exact]
    tiles = tiles_for(row.packing, sliding_window_causal_mask_function(window), device)
    own = LayerKeys(key, value, AttentionKind(query.shape[1], scoring, window))
    found = tiled_attention.attend(query, own, tiled_attention.Schedule(tiles, 0, device), sinks=sinks)

    gradient = exact[0].detach().flip(0).clamp(-3, 3)
    results = [found, *torch.autograd.grad(found, given, to_device(gradient.to(dtype), device))]
    return list(map(relative_error, results, [expected, *torch.autograd.grad(expected, exact, gradient)]))


def tiles_differ(device: torch.device, dtype: torch.dtype) -> str | None:
    with torch.autocast(device.type, enabled=False):  # a caller's own would round float32 inputs
        error = max(*tiles_error(device, dtype), tiles_error(device, dtype, are_large=True)[0])
    return None if error <= _TOLERANCE else f"this device's attention kernels are then off by {error:.0%}"


@torch.no_grad()
def pages_error(
    kind: type[LayerPages],
    device: torch.device,
    dtype: torch.dtype,
    window: int | None = None,
    head_size: int = 64,
    soft_cap: float | None = None,
    are_large: bool = False,
    with_sinks: bool = True,
) -> float:
    """Three rows of different lengths, two of which have their first page in common."""
    size = kind.page_tokens
    table = torch.tensor([[3, 1, 5], [3, 4, 0], [2, 0, 0]])
    lengths = torch.tensor([2 * size + size // 4, 2 * size - 1, 1])
    scoring = AttentionScale(head_size**-0.5, soft_cap)
    exact = random_inputs(len(table), 6 * size, head_size, are_large)
    exact[3] = exact[3] if with_sinks else exact[3] - torch.inf
    sees = torch.zeros(len(table), 6 * size, dtype=torch.bool)
    for row, length in enumerate(lengths.tolist()):
        places = (table[row, :, None] * size + torch.arange(size)).flatten()[:length]
        sees[row, places[-(window or length) :]] = True

    on_device = functools.partial(to_device, device=device)
    query, key, value, sinks = (on_device(tensor.to(dtype)) for tensor in exact)
    pages = kind(LayerKeys(key, value, AttentionKind(query.shape[1], scoring, window)), dtype)
    pages.grow_to(6)
    everywhere = on_device(torch.arange(6 * size))
    pages.write(Places(everywhere // size, everywhere % size), key, value)
    found = pages.attend(query, pages.reading(on_device(table), on_device(lengths)), sinks if with_sinks else None)
    return relative_error(found, by_the_formula(exact, sees, scoring))


def pages_differ(kind: type[LayerPages], device: torch.device, dtype: torch.dtype, with_sinks: bool) -> str | None:
    error_with = functools.partial(pages_error, kind, device, dtype, with_sinks=with_sinks)
    error = max(error_with(window, are_large=are_large) for window in (None, 10) for are_large in (False, True))
    return None if error <= _TOLERANCE else f"attention to its pages, with large keys or without, is off by {error:.0%}"
