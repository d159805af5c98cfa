"""KTO (Ethayarajh et al., 2024), which learns from answers that are each only good or bad."""

import torch
from torch import Tensor

from forktune.losses.checks import checked
from forktune.losses.outputs import UnpairedLoss
from forktune.losses.registry import register


@register("kto", kind="unpaired")
@checked
def kto(
    policy: Tensor,
    ref: Tensor,
    desirable: Tensor,
    baseline: Tensor | float,
    beta: float = 0.1,
    desirable_weight: float = 1.0,
    undesirable_weight: float = 1.0,
) -> UnpairedLoss:
    """σ(−beta × (log-ratio − baseline)) for a good answer, and σ(beta × (log-ratio − baseline)) for a bad one.

    Log-probs are summed, [B], and `desirable` is true, or 1, for the good answers. `baseline` is one number, which gets
    no gradient: the mean log-ratio of mismatched answers over the whole batch, clamped at 0 from below.
    """
    baseline = torch.as_tensor(baseline, dtype=policy.dtype, device=policy.device).detach()
    if baseline.numel() != 1:
        raise ValueError(f"baseline must be one number for the whole batch, not of shape {list(baseline.shape)}.")
    log_ratio = policy - ref
    gain = beta * (log_ratio - baseline.reshape(()))
    losses = torch.where(
        desirable > 0, desirable_weight * torch.sigmoid(-gain), undesirable_weight * torch.sigmoid(gain)
    )
    return UnpairedLoss(losses, beta * log_ratio.detach())
