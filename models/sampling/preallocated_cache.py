"""transformers' cache, without its copy of all the keys for each new token and for each finished row.

Only layers of full attention are changed. A sliding window or a recurrent state does not grow.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, EncoderDecoderCache

from forktune.models.device import to_device


class _PreallocatedLayer(DynamicLayer):
    """`keys` and `values` are views of the start of two buffers, [rows, heads, tokens, D]."""

    keys: Tensor
    values: Tensor
    buffers: list[Tensor]

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start = self.keys.shape[2]
        end = start + keys.shape[2]
        for buffer, new in zip(self.buffers, (keys, values), strict=True):
            buffer[:, :, start:end] = new
        self.show(end)
        return self.keys, self.values

    def show(self, tokens: int) -> None:
        self.keys, self.values = (buffer[:, :, :tokens] for buffer in self.buffers)


def reserve(cache: Any, new_tokens: int) -> None:
    if isinstance(cache, EncoderDecoderCache):
        reserve(cache.self_attention_cache, new_tokens)
        reserve(cache.cross_attention_cache, 0)
        return
    for layer in cache.layers:
        if type(layer) is DynamicLayer and layer.get_seq_length():
            tokens = layer.get_seq_length()
            layer.__class__ = _PreallocatedLayer
            layer.buffers = [torch.nn.functional.pad(old, (0, 0, 0, new_tokens)) for old in (layer.keys, layer.values)]
            layer.show(tokens)


def keep_rows(cache: Any, rows: list[int], index: Tensor) -> None:
    """`index` is `rows` on the device. Where the batch does not grow, only the rows that move are copied."""
    if isinstance(cache, EncoderDecoderCache):
        keep_rows(cache.self_attention_cache, rows, index)
        keep_rows(cache.cross_attention_cache, rows, index)
        return
    moved = to_device(torch.tensor([row for row, source in enumerate(rows) if row != source]).long(), index.device)
    sources = index[moved]
    for layer in cache.layers:
        if not isinstance(layer, _PreallocatedLayer):
            layer.reorder_cache(index)
            continue
        for number, buffer in enumerate(layer.buffers):
            if len(rows) > len(buffer):
                layer.buffers[number] = buffer[index]
            else:
                buffer[moved] = buffer[sources]
                layer.buffers[number] = buffer[: len(rows)]
        layer.show(layer.get_seq_length())
