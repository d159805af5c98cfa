"""A block of Llama's form, written out for sampling in fewer and larger operations.

It rounds wherever the model does. Where keys are large, rounding elsewhere would sample from another model than the one
that trains, though from an equally good one.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from forktune.models import families
from forktune.models.sampling.prepared_linear import PreparedLinear, can_prepare


def matrices(block: Any) -> list[list[nn.Module]]:
    """Return the block's linear layers, with those together that have one input."""
    attention, mlp = block.self_attn, block.mlp
    into_attention = [attention.q_proj, attention.k_proj, attention.v_proj]
    return [into_attention, [attention.o_proj], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]]


def can_prepare_block(block: nn.Module) -> bool:
    return families.is_llama_block(block) and all(can_prepare(layer) for own in matrices(block) for layer in own)


class PreparedBlock:
    """It works only with our own attention functions, since it passes no cache of transformers on."""

    def __init__(self, block: Any, dtype: torch.dtype, may_pack: bool) -> None:
        self.qkv, self.out, self.gate_and_up, self.down = (
            PreparedLinear(own, dtype, may_pack) for own in matrices(block)
        )
        self.attention = attention = block.self_attn
        self.head_size = attention.head_dim
        self.heads = [layer.out_features // self.head_size for layer in (attention.q_proj, attention.k_proj)]
        self.attention_norm, self.mlp_norm = block.input_layernorm, block.post_attention_layernorm
        self.has_head_norms = hasattr(attention, "q_norm")  # as in Qwen3

    def __call__(
        self, hidden: Tensor, attention_mask: Any, position_embeddings: tuple[Tensor, Tensor], **others: Any
    ) -> Tensor:
        """`hidden` and the result are [B, T, H]."""
        projected = self.qkv(_normed(hidden, self.attention_norm)).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
        query_and_key, value = projected.split_with_sizes([sum(self.heads), self.heads[1]], dim=1)
        if self.has_head_norms:
            query, key = query_and_key.split_with_sizes(self.heads, dim=1)
            query_and_key = torch.cat([_normed(query, self.attention.q_norm), _normed(key, self.attention.k_norm)], 1)
        query, key = _rotated(query_and_key, *position_embeddings).split_with_sizes(self.heads, dim=1)

        attend = ALL_ATTENTION_FUNCTIONS[self.attention.config._attn_implementation]
        attended, _ = attend(self.attention, query, key, value, attention_mask, scaling=self.attention.scaling)
        hidden = hidden + self.out(attended.flatten(2))

        gate, up = self.gate_and_up(_normed(hidden, self.mlp_norm)).chunk(2, dim=-1)
        return hidden + self.down(up, gate)


def _normed(x: Tensor, norm: Any) -> Tensor:
    """A CPU has no kernel for RMSNorm, and this makes the fewest passes."""
    if not x.is_cpu:
        return norm(x)
    squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square_()
    return norm.weight * (x * squares.div_(x.shape[-1]).add_(norm.variance_epsilon).rsqrt_()).to(x.dtype)


def _rotated(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary embeddings, for [B, heads, T, D]. The two tables are [B, T, D]."""
    first, second = states.chunk(2, dim=-1)
    return states * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]
