"""Attention for one decoding step, over a preallocated cache that has one copy of each prompt's keys.

A row of the batch is a sample. Its own keys are in its row of the cache, and its prompt's are in a slot that it shares.
All the samples of a prompt meet its keys in one matrix product, and one softmax then spans both sets of scores.

Shapes: B rows and P slots, each with at most S rows; H key heads of size D, each with G query heads; prompts padded to
L tokens, and W tokens of the longest sample so far.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from forktune.models import families
from forktune.models.attention.packed_attention import LayerKeys

_NAME = "forktune_slots"  # it has no mask function, so transformers builds no mask


class Step(NamedTuple):
    """Where a step's rows are in the cache. Every layer reads the same one."""

    rows: Tensor  # [B]: 0, 1, 2, ...
    columns: Tensor  # [B]: where each row's new key goes
    slots: Tensor  # [B]
    seats: Tensor  # [B]: each row's number among those of its slot
    rows_by_seat: Tensor  # [P, S]; an empty seat names any row, and its result is not read
    biases: dict[int | None, Tensor]  # by the layer's window: [B, 1, 1, L + W], with −inf where a key is not seen


class LayerCache:
    def __init__(self, like: LayerKeys, dtype: torch.dtype, own: tuple[int, int], prompts: tuple[int, int]) -> None:
        """`own` is the most rows and the most tokens of each, and `prompts` the same for the slots."""
        heads = like.keys.shape[1]

        def zeros(*shape: int) -> list[Tensor]:  # not empty, since a weight of 0 on a NaN would still give NaN
            return [one.new_zeros(*shape, one.shape[-1], dtype=dtype) for one in (like.keys, like.values)]

        self.keys, self.values = zeros(own[0], heads, own[1])  # [rows, H, tokens, D]
        self.prompt_keys, self.prompt_values = zeros(heads, *prompts)  # [H, P, L, D]
        self.window = like.window
        self.step: Step

    def store_prompt(self, slot: int, packed: LayerKeys, places: Tensor) -> None:
        self.prompt_keys[:, slot, : len(places)] = packed.keys[0].index_select(1, places)
        self.prompt_values[:, slot, : len(places)] = packed.values[0].index_select(1, places)

    def move_rows(self, sources: Tensor, targets: Tensor, width: int) -> None:
        for cache in (self.keys, self.values):
            cache[targets, :, :width] = cache[sources, :, :width]


@contextlib.contextmanager
def attending_to(model: Any, caches: dict[nn.Module, LayerCache], step: Step) -> Iterator[None]:
    """The model is given no cache of its own, so each layer hands over only its new token's key and value."""
    config = families.decoder(model).config
    before = config._attn_implementation
    try:
        config._attn_implementation_internal = _NAME
        for layer, cache in caches.items():
            cache.step = step
            vars(layer)["slot_cache"] = cache
        yield
    finally:
        config._attn_implementation_internal = before
        for layer in caches:
            vars(layer).pop("slot_cache", None)


def _attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, *mask: Any, **options: Any) -> tuple[Tensor, None]:
    """query is [B, H × G, 1, D], and key and value [B, H, 1, D]. Returns [B, 1, H × G, D], and no weights."""
    return attend(layer.slot_cache, query, key, value, **options), None


def attend(cache: LayerCache, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """Put each row's new key and value in the cache, and attend to all that the row may see there."""
    step = cache.step
    bias = step.biases[cache.window]
    rows, heads = key.shape[:2]
    prompt_width = cache.prompt_keys.shape[2]
    width = bias.shape[-1] - prompt_width
    dtype = cache.keys.dtype

    cache.keys[step.rows, :, step.columns] = key[:, :, 0].to(dtype)
    cache.values[step.rows, :, step.columns] = value[:, :, 0].to(dtype)

    query = query.to(dtype).reshape(rows, heads, -1, query.shape[-1])  # [B, H, G, D]
    of_prompt = _by_slot(_float32_product, query, cache.prompt_keys.mT, step)  # [B, H, G, L]
    of_own = _float32_product(query, cache.keys[:rows, :, :width].mT)  # [B, H, G, W]
    scores = torch.cat([of_prompt, of_own], dim=-1)
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    if cap := options.get("softcap"):  # Gemma 2
        scores = torch.tanh(scores * (scale / cap))
        scale = cap
    scores = torch.add(bias, scores, alpha=scale)
    if (sinks := options.get("s_aux")) is not None:  # gpt-oss gives each head one more score, which has no value
        scores = torch.cat([scores, sinks.float().view(1, heads, -1, 1).expand(rows, -1, -1, -1)], dim=-1)
    weights = scores.softmax(-1).to(dtype)

    output = _by_slot(torch.matmul, weights[..., :prompt_width], cache.prompt_values, step)
    output = output + weights[..., prompt_width : prompt_width + width] @ cache.values[:rows, :, :width]
    return output.reshape(rows, 1, -1, output.shape[-1])


def _float32_product(left: Tensor, right: Tensor) -> Tensor:
    """From [a, b, l, m] and [a, b, m, n] to [a, b, l, n], never rounded to the inputs' dtype, as in SDPA's kernels.

    Qwen2.5's keys reach 175, so its scores are in the thousands, where bfloat16's steps are 16 wide.
    """
    with torch.autocast(left.device.type, enabled=False):
        if left.is_cpu or left.dtype == torch.float32:  # a CPU has no kernel that widens only the result
            return left.float() @ right.float()
        return torch.bmm(left.flatten(0, 1), right.flatten(0, 1), out_dtype=torch.float32).unflatten(0, left.shape[:2])


def _by_slot(multiply: Callable[[Tensor, Tensor], Tensor], left: Tensor, right: Tensor, step: Step) -> Tensor:
    """Multiply each row's [H, G, m] by its slot's matrices in [H, P, m, n]. Returns [B, H, G, n]."""
    seated = left.transpose(0, 1)[:, step.rows_by_seat]  # [H, P, S, G, m]
    product = multiply(seated.flatten(2, 3), right).unflatten(2, seated.shape[2:4])  # [H, P, S, G, n]
    return product[:, step.slots, step.seats].transpose(0, 1)


AttentionInterface.register(_NAME, _attend)
