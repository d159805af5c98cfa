"""Attention for one decoding step, which reads a paged KV cache in place.

A row of the batch is a sample, and its page table says where its keys are. Neither way of reading them copies any, or
has a shape that depends on more than the table's, so a step can be captured as a CUDA graph.

Shapes: B rows of W pages, each of P tokens; H key heads of size D, each with G query heads.
"""

import contextlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from forktune.models import families
from forktune.models.attention import kernels
from forktune.models.attention.packing import AttentionKind, LayerKeys

_NAME = "forktune_paged"  # it has no mask function, so transformers builds no mask


class Places(NamedTuple):
    """Where some tokens are in the cache. Both are [tokens]."""

    pages: Tensor
    offsets: Tensor


class LayerPages(ABC):
    """One layer's part of the cache. `keys` and `values` are [pages, P, H, D], however they lie in memory."""

    page_tokens: ClassVar[int]

    def __init__(self, like: LayerKeys, dtype: torch.dtype) -> None:
        self.kind = like.kind
        self.keys, self.values = self._zeros(1, like.keys.to(dtype), like.values.to(dtype))
        self.step: tuple[Places, Any]  # where its new keys go, and what `reading` gave

    @property
    def shape(self) -> tuple[AttentionKind, torch.Size]:
        """Layers that agree in this can share a step's `reading`."""
        return self.kind, self.keys.shape

    @property
    def page_bytes(self) -> int:
        return self.keys[0].nbytes + self.values[0].nbytes

    def grow_to(self, pages: int) -> None:
        keys, values = self._zeros(pages, self.keys, self.values)
        keys[: len(self.keys)], values[: len(self.keys)] = self.keys, self.values
        self.keys, self.values = keys, values

    def write(self, places: Places, keys: Tensor, values: Tensor) -> None:
        self.keys[places.pages, places.offsets] = keys.to(self.keys.dtype)
        self.values[places.pages, places.offsets] = values.to(self.values.dtype)

    def read(self, places: Places) -> LayerKeys:
        return LayerKeys(self.keys[places.pages, places.offsets], self.values[places.pages, places.offsets], self.kind)

    @abstractmethod
    def _zeros(self, pages: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """They are not left empty, since a weight of 0 on a NaN would still give NaN."""

    @abstractmethod
    def reading(self, table: Tensor, lengths: Tensor) -> Any:
        """From each row's pages, [B, W], and its tokens with the new one, [B], to what `attend` needs of them."""

    @abstractmethod
    def attend(self, query: Tensor, reading: Any, sinks: Tensor | None) -> Tensor:
        """The query and the result are [B, H × G, D]."""


class FlashPages(LayerPages):
    """FlashAttention's kernel for decoding, which torch has from 2.13 on."""

    page_tokens = 256  # it takes no smaller

    @staticmethod
    def can_serve(like: LayerKeys, dtype: torch.dtype) -> bool:
        keys, values = like.keys.to(dtype), like.values.to(dtype)
        if kernels.fastest((keys, keys, values), like.kind.scoring) is not kernels.CUDA_FLASH:
            return False
        with contextlib.suppress(ImportError):
            from torch.nn.attention.varlen import varlen_attn

            return "block_table" in inspect.signature(varlen_attn).parameters
        return False

    def _zeros(self, pages: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        shape = (pages, self.page_tokens, *keys.shape[-2:])
        return values.new_zeros(shape), values.new_zeros(shape)

    def reading(self, table: Tensor, lengths: Tensor) -> tuple[Tensor, ...]:
        query_bounds = torch.arange(len(table) + 1, dtype=torch.int32, device=table.device)
        key_bounds = nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
        return query_bounds, key_bounds, table.int().contiguous(), lengths.int()

    def attend(self, query: Tensor, reading: tuple[Tensor, ...], sinks: Tensor | None) -> Tensor:
        from torch.nn.attention.varlen import AuxRequest, varlen_attn

        query_bounds, key_bounds, table, lengths = reading
        output, lse = varlen_attn(
            query.to(self.keys.dtype),
            self.keys,
            self.values,
            query_bounds,
            key_bounds,
            max_q=1,
            max_k=table.shape[1] * self.page_tokens,
            return_aux=AuxRequest(lse=True),
            scale=self.kind.scoring.scale,
            window_size=(self.kind.window - 1, 0) if self.kind.window else (-1, -1),
            enable_gqa=True,
            seqused_k=lengths,
            block_table=table,
        )
        return output if sinks is None else output * torch.sigmoid(lse.T - sinks)[..., None].to(output.dtype)


class _Bags(NamedTuple):
    """A read is one query head of one row, with one of that row's pages."""

    reads: Tensor  # those that are made, among all [B × H × G × W]
    queries: Tensor  # for each of them, its query among [B × H × G]
    key_rows: Tensor  # [reads × D]
    key_bounds: Tensor  # [B × H × G × W + 1]
    value_rows: Tensor  # [reads × P]
    value_bounds: Tensor  # [B × H × G + 1]
    bias: Tensor  # [B, 1, W × P]


class PlainPages(LayerPages):
    """For any device and model. Both of attention's products are weighted sums of rows, which is `embedding_bag`.

    A page's keys lie transposed, so that its P scores are the sum of D rows, weighted by the query. They are in
    float32, since the sum has their dtype, and scores must not be rounded: see `kernels.float32_product`.
    """

    page_tokens = 32

    def _zeros(self, pages: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        heads = keys.shape[-2]
        return (
            keys.new_zeros(pages, heads, keys.shape[-1], self.page_tokens, dtype=torch.float32).permute(0, 3, 1, 2),
            values.new_zeros(pages, heads, self.page_tokens, values.shape[-1]).transpose(1, 2),
        )

    def reading(self, table: Tensor, lengths: Tensor) -> _Bags:
        _, size, key_heads, head_size = self.keys.shape
        heads, window = self.kind.heads, self.kind.window

        def count(stop: int) -> Tensor:
            return torch.arange(stop, dtype=torch.int32, device=table.device)

        ends = lengths[:, None]
        starts = (ends - window).clamp(min=0) if window else torch.zeros_like(ends)
        width = min(table.shape[1], window // size + 2) if window else table.shape[1]
        columns = starts // size + count(width)  # [B, W], of which some may lie past a row's end
        tokens = (columns[..., None] * size + count(size)).flatten(1)  # [B, W × P]
        bias = ((starts <= tokens) & (tokens < ends)).float().log()[:, None]

        pages = table.gather(1, columns.clamp(max=table.shape[1] - 1)).int()
        blocks = (pages[:, None] * key_heads + count(heads)[:, None] // (heads // key_heads)).flatten()
        if table.is_cpu:  # a GPU needs fixed shapes, and so reads the padding too
            is_read = (columns * size < ends)[:, None].expand(-1, heads, -1).flatten()
            reads = is_read.nonzero()[:, 0]
            bounds = nn.functional.pad(is_read.cumsum(0, dtype=torch.int32), (1, 0))
        else:
            reads, bounds = count(len(blocks)), count(len(blocks) + 1)
        blocks = blocks[reads, None]
        key_rows, value_rows = ((blocks * rows + count(rows)).flatten() for rows in (head_size, size))
        return _Bags(reads, reads // width, key_rows, bounds * head_size, value_rows, bounds[::width] * size, bias)

    def attend(self, query: Tensor, reading: _Bags, sinks: Tensor | None) -> Tensor:
        rows, heads, _ = query.shape
        scale, soft_cap = self.kind.scoring
        queries = query.float().flatten(0, 1).index_select(0, reading.queries)
        scores = _weighted_sums(self.keys.permute(0, 2, 3, 1), reading.key_rows, reading.key_bounds, queries)
        scores = scores.view(rows, heads, -1)  # [B, H × G, W × P]
        if soft_cap:
            scores, scale = torch.tanh(scores * (scale / soft_cap)), soft_cap
        scores = torch.add(reading.bias, scores, alpha=scale)
        weights = scores.softmax(-1)
        if sinks is not None:  # one more score, which has no value
            weights = weights * torch.sigmoid(scores.logsumexp(-1) - sinks)[..., None]
        weights = weights.view(-1, self.page_tokens).index_select(0, reading.reads).to(self.values.dtype)
        output = _weighted_sums(self.values.transpose(1, 2), reading.value_rows, reading.value_bounds, weights)
        return output.view(rows, heads, -1)


def _weighted_sums(table: Tensor, rows: Tensor, bounds: Tensor, weights: Tensor) -> Tensor:
    """Sum the `rows` of `table` between each two `bounds`."""
    table, weights = table.flatten(0, -2), weights.flatten()
    return torch.embedding_bag(table, rows, bounds, per_sample_weights=weights, include_last_offset=True)[0]


@contextlib.contextmanager
def attending_to(model: Any, layers: Mapping[nn.Module, LayerPages], table: Tensor, lengths: Tensor) -> Iterator[None]:
    """The model is given no cache of its own, so each layer hands over only its new token's key and value."""
    config = families.decoder(model).config
    before = config._attn_implementation
    alike = {pages.shape: pages for pages in layers.values()}
    readings = {shape: pages.reading(table, lengths) for shape, pages in alike.items()}
    (size,) = {pages.page_tokens for pages in alike.values()}
    newest = lengths - 1
    places = Places(table.gather(1, newest[:, None] // size)[:, 0], newest % size)
    try:
        config._attn_implementation_internal = _NAME
        for layer, pages in layers.items():
            pages.step = places, readings[pages.shape]
            vars(layer)["pages"] = pages
        yield
    finally:
        config._attn_implementation_internal = before
        for layer in layers:
            vars(layer).pop("pages", None)


def _attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, *mask: Any, **options: Any) -> tuple[Tensor, None]:
    """query is [B, H × G, 1, D], and key and value [B, H, 1, D]. Returns [B, 1, H × G, D], and no weights."""
    pages: LayerPages = layer.pages
    places, reading = pages.step
    pages.write(places, key[:, :, 0], value[:, :, 0])
    return pages.attend(query[:, :, 0], reading, options.get("s_aux"))[:, None], None


AttentionInterface.register(_NAME, _attend)
