"""Causal attention after a prefix, without a [queries, keys] mask, so that memory is linear in the length.

The query is [B, heads, Q, D], and key and value are [B, key heads, K, D]. The queries are the last Q of the K tokens.
"""

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention.bias import CausalBias, CausalVariant
from torch.nn.functional import scaled_dot_product_attention

_CPU_BLOCK = 128  # queries
_CPU_KERNEL_BLOCK = 512  # the keys that torch's CPU kernel takes at once, whether a query sees them or not


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Return [B, heads, Q, D]."""
    if torch.is_autocast_enabled(query.device.type):  # the kernel is chosen by the dtype, before autocast would act
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = (states.to(dtype) for states in (query, key, value))
    return (_in_blocks if query.is_cpu else _in_one_kernel)(query, key, value, scale)


def _in_one_kernel(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    # Only the flash kernel takes fewer key heads. Without it, as in float32, torch would hold all the scores at once.
    if not cuda.can_use_flash_attention(cuda.SDPAParams(query, key, value, None, 0.0, False, True)):
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    # This is `causal_lower_right`, but for the [2, Q, K] tensor that that allocates on the host and never uses.
    causal = Tensor._make_subclass(CausalBias, torch.empty(0))
    CausalBias.__init__(causal, CausalVariant.LOWER_RIGHT, query.shape[2], key.shape[2])
    return scaled_dot_product_attention(query, key, value, causal, scale=scale, enable_gqa=True)


def causal_bias(query: Tensor, key: Tensor) -> Tensor:
    """Return the same rule as a [1, 1, Q, K] term of the scores."""
    query_count, key_count = query.shape[2], key.shape[2]
    return query.new_full((1, 1, query_count, key_count), -torch.inf).triu_(key_count - query_count + 1)


def _in_blocks(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """torch has no CPU kernel for this rule, so a block of queries at a time gets the keys up to its own last."""
    query_count, key_count = query.shape[2], key.shape[2]
    if query_count == key_count and (key_count <= _CPU_BLOCK or key_count > 2 * _CPU_KERNEL_BLOCK):
        return scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
    blocks = query.tensor_split(-(-query_count // _CPU_BLOCK), dim=2)
    bias = causal_bias(blocks[0], key)  # every block's is the lower right corner of this one
    seen = key_count - query_count
    outputs = []
    for block in blocks:
        seen += block.shape[2]
        corner = bias[:, :, -block.shape[2] :, -seen:]
        outputs.append(
            scaled_dot_product_attention(
                block, key[:, :, :seen], value[:, :, :seen], corner, scale=scale, enable_gqa=True
            )
        )
    return torch.cat(outputs, dim=2)
