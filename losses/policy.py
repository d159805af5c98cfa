"""Losses on the tokens of sampled responses. Every tensor is [B, T], and `mask` is true on a response's tokens.

Each gives a loss for every token, and 0 off the mask, so the caller chooses how to average them.
"""

import math

import torch
from torch import Tensor

from forktune.losses.checks import same_shape
from forktune.losses.outputs import PolicyLoss
from forktune.losses.ppo import clipped_surrogate
from forktune.losses.registry import register

_LARGEST_LOG_RATIO = 20.0  # far beyond any clip


@register("clipped", kind="policy")
def clipped(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    clip: float = 0.2,
    clip_high: float | None = None,
) -> PolicyLoss:
    """PPO's loss (Schulman et al., 2017), with a token's ratio kept within 1 − clip and 1 + clip_high.

    `clip_high` is `clip` unless it is given. DAPO (Yu et al., 2025) raises it, so that rare tokens can grow.
    """
    log_ratio, advantages = _masked(logprobs, old_logprobs, advantages, mask)
    return _pessimistic(bounded_ratio(log_ratio), advantages, clip, clip_high)


@register("gspo", kind="policy")
def gspo(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    clip: float = 3e-4,
    clip_high: float | None = 4e-4,
) -> PolicyLoss:
    """GSPO (Zheng et al., 2025): `clipped`, with the geometric mean of a response's ratios on each of its tokens.

    The two clips have the paper's values, so `clip_high` follows `clip` only if it is None.
    """
    log_ratio, advantages = _masked(logprobs, old_logprobs, advantages, mask)
    lengths = mask.bool().sum(-1, keepdim=True).clamp(min=1)
    ratio = bounded_ratio(log_ratio.sum(-1, keepdim=True) / lengths)  # [B, 1]
    return _pessimistic(ratio, advantages, clip, clip_high)


@register("cispo", kind="policy")
def cispo(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor, clip_high: float = 4.0
) -> PolicyLoss:
    """CISPO (MiniMax, 2025): −A × log-prob × the ratio, which is capped at 1 + clip_high and has no gradient.

    A token past the cap keeps its gradient, where `clipped` would drop it.
    """
    _check_clips(clip_high=clip_high)
    log_ratio, advantages = _masked(logprobs, old_logprobs, advantages, mask)
    ratio = bounded_ratio(log_ratio.detach())
    losses = -advantages * ratio.clamp(max=1 + clip_high) * torch.where(mask.bool(), logprobs, 0)
    return PolicyLoss(losses, ratio > 1 + clip_high)


def bounded_ratio(log_ratio: Tensor) -> Tensor:
    """Return exp(log_ratio), kept finite. A clipped token's gradient is 0 × its ratio, and 0 × infinity is NaN."""
    largest = min(_LARGEST_LOG_RATIO, math.log(torch.finfo(log_ratio.dtype).max) / 2)  # float16 has less room
    return log_ratio.clamp(max=largest).exp()


def _pessimistic(ratio: Tensor, advantages: Tensor, clip: float, clip_high: float | None) -> PolicyLoss:
    clip_high = clip if clip_high is None else clip_high
    _check_clips(clip=clip, clip_high=clip_high)
    return PolicyLoss(*clipped_surrogate(ratio, advantages, clip, clip_high))


def _masked(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log-ratios and the advantages, with 0 off the mask, where padding may be anything, even NaN."""
    if logprobs.ndim != 2:
        raise ValueError(f"logprobs must have shape [B, T], one for each token, not {list(logprobs.shape)}.")
    if advantages.shape == logprobs.shape[:1]:  # one for each response
        advantages = advantages[:, None].expand_as(logprobs)
    same_shape(logprobs=logprobs, old_logprobs=old_logprobs, advantages=advantages, mask=mask)
    mask = mask.bool()
    return torch.where(mask, logprobs - old_logprobs, 0), torch.where(mask, advantages, 0)


def _check_clips(**clips: float) -> None:
    for name, value in clips.items():
        if not value >= 0:  # NaN too
            raise ValueError(f"{name} must be at least 0, not {value!r}.")
