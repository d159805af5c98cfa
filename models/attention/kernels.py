"""The kernels that attend within a tile. Each gives the log-sum-exp of the scores too, by which tiles are merged.

The query is [Q, heads, D], key and value are [K, key heads, D], and a log-sum-exp is [Q, heads], in float32. A backward
pass is given the output and the log-sum-exp over all of a query's tiles, and gives this tile's part of the gradients.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.backends import cuda

from forktune.models.attention.packing import AttentionScale

aten = torch.ops.aten


class Bounds(NamedTuple):
    """Where each tile of a call with several starts and stops."""

    queries: Tensor  # [tiles + 1], in int32
    keys: Tensor
    most_queries: int
    most_keys: int


class Call(NamedTuple):
    queries: slice | Tensor  # positions in the row
    keys: slice | Tensor  # positions in the row, or among the cached keys
    keys_are_cached: bool
    is_causal: bool
    bias: Tensor | None = None  # [Q, K], which is added to the scores
    bounds: Bounds | None = None


Inputs = tuple[Tensor, Tensor, Tensor]  # query, key and value; or their gradients


class Results(NamedTuple):
    """What a backward pass needs of a query's whole attention."""

    output_gradient: Tensor
    output: Tensor
    lse: Tensor


def float32_product(left: Tensor, right: Tensor) -> Tensor:
    """From [b, l, m] and [b, m, n] to [b, l, n], never rounded to the inputs' dtype, as in the fused kernels.

    Qwen2.5's keys reach 175, so its scores are in the thousands, where bfloat16's steps are 16 wide.
    """
    with torch.autocast(left.device.type, enabled=False):
        if left.is_cpu or left.dtype == torch.float32:  # a CPU has no kernel that widens only the result
            return torch.bmm(left.float(), right.float())
        return torch.bmm(left, right, out_dtype=torch.float32)


class Kernel:
    """The formula, in plain operations. It works for any model, and holds the scores of one block of queries."""

    takes_several_tiles = False

    def most_queries(self, queries: int, is_causal: bool) -> int:
        return 512

    def forward(self, inputs: Inputs, call: Call, scoring: AttentionScale) -> tuple[Tensor, Tensor]:
        query, key, value = inputs
        scores, _ = self._scores(query, key, call, scoring)
        lse = scores.logsumexp(-1, keepdim=True)
        output = (scores - lse).exp_().to(value.dtype) @ value.transpose(0, 1)
        return _by_token(output, len(query)), _by_token(lse, len(query))[..., 0]

    def backward(self, inputs: Inputs, results: Results, call: Call, scoring: AttentionScale) -> Inputs:
        query, key, value = inputs
        gradient, output, lse = (_by_key_head(part, key) for part in (*results[:2], results.lse[..., None]))
        scores, slopes = self._scores(query, key, call, scoring)
        weights = (scores - lse).exp_()
        of_weights = float32_product(gradient, value.permute(1, 2, 0))
        of_scores = weights * (of_weights - (gradient.float() * output).sum(-1, keepdim=True))
        of_products = (of_scores * slopes).to(query.dtype)
        return (
            _by_token(of_products @ key.transpose(0, 1), len(query)),
            (of_products.mT @ _by_key_head(query, key)).transpose(0, 1),
            (weights.to(value.dtype).mT @ gradient).transpose(0, 1),
        )

    def _scores(self, query: Tensor, key: Tensor, call: Call, scoring: AttentionScale) -> tuple[Tensor, Tensor | float]:
        """Return [key heads, group × Q, K], and its derivative by the products of query and key."""
        scores = float32_product(_by_key_head(query, key), key.permute(1, 2, 0)).mul_(scoring.scale)
        slopes: Tensor | float = scoring.scale
        if scoring.soft_cap:
            capped = scores.div_(scoring.soft_cap).tanh_()
            scores, slopes = capped * scoring.soft_cap, scoring.scale * (1 - capped.square())
        bias = scores.new_full((len(query), len(key)), -torch.inf).triu_(1) if call.is_causal else call.bias
        if bias is not None:
            scores.view(-1, len(query), len(key)).add_(bias)
        return scores, slopes


def _by_key_head(states: Tensor, key: Tensor) -> Tensor:
    """From [Q, heads, D] to [key heads, group × Q, D]."""
    return states.transpose(0, 1).reshape(key.shape[1], -1, states.shape[-1])


def _by_token(states: Tensor, queries: int) -> Tensor:
    return states.view(-1, queries, states.shape[-1]).transpose(0, 1)


def _as_batch(*tensors: Tensor) -> list[Tensor]:
    """From [T, heads, ...] to [1, heads, T, ...]."""
    return [tensor.transpose(0, 1)[None] for tensor in tensors]


def _from_batch(tensor: Tensor) -> Tensor:
    return tensor[0].transpose(0, 1)


class CpuFlash(Kernel):
    def most_queries(self, queries: int, is_causal: bool) -> int:
        """The kernel takes 512 keys at once, whether a query sees them or not, so a short causal tile is best cut."""
        return 128 if is_causal and queries <= 1024 else queries

    def forward(self, inputs: Inputs, call: Call, scoring: AttentionScale) -> tuple[Tensor, Tensor]:
        output, lse = aten._scaled_dot_product_flash_attention_for_cpu(
            *_as_batch(*inputs), 0.0, call.is_causal, attn_mask=call.bias, scale=scoring.scale
        )
        return _from_batch(output), _from_batch(lse)

    def backward(self, inputs: Inputs, results: Results, call: Call, scoring: AttentionScale) -> Inputs:
        tensors = _as_batch(results.output_gradient, *inputs, results.output, results.lse)
        query, key, value = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *tensors, 0.0, call.is_causal, attn_mask=call.bias, scale=scoring.scale
        )
        return _from_batch(query), _from_batch(key), _from_batch(value)


class CudaEfficient(Kernel):
    """The memory-efficient kernel, which takes a mask, float32, and GPUs before Ampere. Each head needs a key."""

    _LSE_ALIGNMENT = 32  # queries

    def most_queries(self, queries: int, is_causal: bool) -> int:
        return queries

    def forward(self, inputs: Inputs, call: Call, scoring: AttentionScale) -> tuple[Tensor, Tensor]:
        output, lse, _, _ = aten._scaled_dot_product_efficient_attention(
            *self._arguments(inputs, call), True, 0.0, call.is_causal, scale=scoring.scale
        )
        return _from_batch(output), _from_batch(lse)[: len(inputs[0])]

    def backward(self, inputs: Inputs, results: Results, call: Call, scoring: AttentionScale) -> Inputs:
        gradient, output, lse = _as_batch(*results)
        lse = torch.nn.functional.pad(lse, (0, -lse.shape[-1] % self._LSE_ALIGNMENT), value=torch.inf).contiguous()
        no_seed = torch.zeros((), dtype=torch.long)
        arguments = (gradient, *self._arguments(inputs, call), output, lse, no_seed, no_seed)
        query, key, value, _ = aten._scaled_dot_product_efficient_attention_backward(
            *arguments, 0.0, [True, True, True, False], call.is_causal, scale=scoring.scale
        )
        key, value = (_from_batch(one).unflatten(1, (inputs[1].shape[1], -1)).sum(2) for one in (key, value))
        return _from_batch(query), key, value

    def _arguments(self, inputs: Inputs, call: Call) -> list[Tensor | None]:
        query, key, value = inputs
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
        bias = None if call.bias is None else call.bias.expand(1, query.shape[1], -1, -1)
        return [*_as_batch(query, key, value), bias]


class CudaFlash(CudaEfficient):
    """FlashAttention for sequences of any lengths, so one call takes many tiles. It takes no mask."""

    takes_several_tiles = True

    def forward(self, inputs: Inputs, call: Call, scoring: AttentionScale) -> tuple[Tensor, Tensor]:
        if call.bounds is None:
            return super().forward(inputs, call, scoring)
        output, lse, *_ = aten._flash_attention_forward(
            *inputs, *call.bounds, 0.0, call.is_causal, False, scale=scoring.scale
        )
        return output, lse.T

    def backward(self, inputs: Inputs, results: Results, call: Call, scoring: AttentionScale) -> Inputs:
        if call.bounds is None:
            return super().backward(inputs, results, call, scoring)
        gradient, output, lse = results
        no_seed = lse.new_empty(2, dtype=torch.uint64), lse.new_empty(0)
        arguments = (gradient, *inputs, output, lse.T.contiguous(), *call.bounds)
        return aten._flash_attention_backward(*arguments, 0.0, call.is_causal, *no_seed, scale=scoring.scale)


FORMULA, CPU_FLASH, CUDA_EFFICIENT, CUDA_FLASH = Kernel(), CpuFlash(), CudaEfficient(), CudaFlash()


def fastest(inputs: Inputs, scoring: AttentionScale) -> Kernel:
    query, _, value = inputs
    if scoring.soft_cap or query.shape[-1] != value.shape[-1]:
        return FORMULA
    if query.is_cpu:
        return CPU_FLASH
    (like,) = _as_batch(query)
    params = cuda.SDPAParams(like, like, like, None, 0.0, False, False)
    if not cuda.can_use_efficient_attention(params):
        return FORMULA
    return CUDA_FLASH if cuda.can_use_flash_attention(params) else CUDA_EFFICIENT
