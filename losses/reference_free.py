"""Losses that need no reference model. Inputs are summed log-probs and token counts, [B]."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from forktune.losses.checks import checked
from forktune.losses.outputs import PreferenceLoss
from forktune.losses.registry import register


@register("simpo")
@checked
def simpo(
    policy_chosen: Tensor,
    policy_rejected: Tensor,
    chosen_lengths: Tensor,
    rejected_lengths: Tensor,
    *,
    beta: float = 2.0,
    simpo_gamma: float = 0.5,
    label_smoothing: float = 0.0,
) -> PreferenceLoss:
    """−log σ(beta × the gap in per-token log-probs − gamma) (Meng et al., 2024)."""
    chosen = beta * policy_chosen / chosen_lengths
    rejected = beta * policy_rejected / rejected_lengths
    margin = chosen - rejected - simpo_gamma
    losses = -(1 - label_smoothing) * logsigmoid(margin) - label_smoothing * logsigmoid(-margin)
    return PreferenceLoss(losses, chosen.detach(), rejected.detach())


@register("orpo")
@checked
def orpo(
    policy_chosen: Tensor,
    policy_rejected: Tensor,
    chosen_lengths: Tensor,
    rejected_lengths: Tensor,
    *,
    beta: float = 0.1,
) -> PreferenceLoss:
    """−beta × log σ(log odds ratio) (Hong et al., 2024). The paper adds the chosen answer's NLL to this."""
    chosen = policy_chosen / chosen_lengths
    rejected = policy_rejected / rejected_lengths
    losses = -beta * logsigmoid(_log_odds(chosen) - _log_odds(rejected))
    return PreferenceLoss(losses, beta * chosen.detach(), beta * rejected.detach())


def _log_odds(logp: Tensor) -> Tensor:
    # A log-prob that has rounded to 0 would have infinite odds.
    logp = logp.clamp(max=-torch.finfo(logp.dtype).eps)
    return logp - torch.log(-torch.expm1(logp))
