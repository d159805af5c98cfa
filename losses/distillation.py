"""How far a student's next-token distribution p is from its teacher's q, over the whole vocabulary.

Both take logits of [B, T, V], which may be −inf, and give [B, T]. The teacher gets no gradient.
"""

import math

import torch
from torch import Tensor

from forktune.losses.checks import same_shape
from forktune.losses.outputs import DivergenceLoss
from forktune.losses.registry import register

_LOWEST_LOGPROB = -1e4  # its probability is 0 in any dtype, but 0 × (−inf) would be NaN


@register("reverse_kl", kind="divergence")
def reverse_kl(student_logits: Tensor, teacher_logits: Tensor) -> DivergenceLoss:
    """KL(p ‖ q), as in MiniLLM (Gu et al., 2024). The student keeps to what the teacher finds likely."""
    log_p, log_q = _logprobs(student_logits, teacher_logits)
    return DivergenceLoss(_kl(log_p, log_q))


@register("forward_kl", kind="divergence")
def forward_kl(student_logits: Tensor, teacher_logits: Tensor) -> DivergenceLoss:
    """KL(q ‖ p), as in Hinton et al. (2015). The student covers all that the teacher might write."""
    log_p, log_q = _logprobs(student_logits, teacher_logits)
    return DivergenceLoss(_kl(log_q, log_p))


@register("jsd", kind="divergence")
def jsd(student_logits: Tensor, teacher_logits: Tensor, beta: float = 0.5) -> DivergenceLoss:
    """β KL(q ‖ m) + (1 − β) KL(p ‖ m), with m = βq + (1 − β)p, as in GKD (Agarwal et al., 2024)."""
    if not 0 < beta < 1:
        raise ValueError(f"beta must be between 0 and 1, not {beta!r}. For those ends, use forward_kl and reverse_kl.")
    log_p, log_q = _logprobs(student_logits, teacher_logits)
    log_m = torch.logaddexp(log_q + math.log(beta), log_p + math.log(1 - beta))
    return DivergenceLoss(beta * _kl(log_q, log_m) + (1 - beta) * _kl(log_p, log_m))


def _logprobs(student_logits: Tensor, teacher_logits: Tensor) -> tuple[Tensor, Tensor]:
    same_shape(student_logits=student_logits, teacher_logits=teacher_logits)
    dtype = torch.promote_types(student_logits.dtype, torch.float32)  # a sum over the vocabulary needs no less
    log_p = student_logits.log_softmax(-1, dtype=dtype)
    log_q = teacher_logits.detach().log_softmax(-1, dtype=dtype)
    return log_p.clamp(min=_LOWEST_LOGPROB), log_q.clamp(min=_LOWEST_LOGPROB)


def _kl(log_first: Tensor, log_second: Tensor) -> Tensor:
    return (log_first.exp() * (log_first - log_second)).sum(-1)
