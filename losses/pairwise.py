"""DPO and its variants. Inputs are log-probs summed over each answer's tokens, [B].

An answer's reward is beta × (policy − reference), and a pair's margin is the chosen reward minus the rejected one.
"""

import math
import warnings

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from forktune.losses.checks import checked
from forktune.losses.outputs import PreferenceLoss
from forktune.losses.registry import register


def _compare(
    policy_chosen: Tensor, policy_rejected: Tensor, ref_chosen: Tensor, ref_rejected: Tensor, beta: float, free: bool
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Return the margin and the detached rewards. `free` drops the reference from the margin only."""
    chosen = beta * (policy_chosen - ref_chosen)
    rejected = beta * (policy_rejected - ref_rejected)
    margin = beta * (policy_chosen - policy_rejected) if free else chosen - rejected
    return margin, (chosen.detach(), rejected.detach())


@register("dpo")
@checked
def dpo(
    policy_chosen: Tensor,
    policy_rejected: Tensor,
    ref_chosen: Tensor,
    ref_rejected: Tensor,
    *,
    beta: float = 0.1,
    label_smoothing: float = 0.0,
    reference_free: bool = False,
) -> PreferenceLoss:
    """−log σ(margin) (Rafailov et al., 2023). `label_smoothing` is the fraction of labels taken to be flipped."""
    margin, rewards = _compare(policy_chosen, policy_rejected, ref_chosen, ref_rejected, beta, reference_free)
    losses = -(1 - label_smoothing) * logsigmoid(margin) - label_smoothing * logsigmoid(-margin)
    return PreferenceLoss(losses, *rewards)


@register("hinge")
@checked
def hinge(
    policy_chosen: Tensor,
    policy_rejected: Tensor,
    ref_chosen: Tensor,
    ref_rejected: Tensor,
    *,
    beta: float = 0.1,
    reference_free: bool = False,
) -> PreferenceLoss:
    """max(0, 1 − margin): a pair that is a full margin apart stops contributing."""
    margin, rewards = _compare(policy_chosen, policy_rejected, ref_chosen, ref_rejected, beta, reference_free)
    return PreferenceLoss(torch.relu(1 - margin), *rewards)


@register("ipo")
@checked
def ipo(
    policy_chosen: Tensor,
    policy_rejected: Tensor,
    ref_chosen: Tensor,
    ref_rejected: Tensor,
    chosen_lengths: Tensor,
    rejected_lengths: Tensor,
    *,
    beta: float = 0.1,
    reference_free: bool = False,
) -> PreferenceLoss:
    """Regress the gap in per-token log-ratios to 1 / (2 beta) (Azar et al., 2023)."""
    margin, rewards = _compare(
        policy_chosen / chosen_lengths,
        policy_rejected / rejected_lengths,
        ref_chosen / chosen_lengths,
        ref_rejected / rejected_lengths,
        beta,
        reference_free,
    )
    return PreferenceLoss(((margin - 0.5) / beta) ** 2, *rewards)


@register("robust")
@checked
def robust(
    policy_chosen: Tensor,
    policy_rejected: Tensor,
    ref_chosen: Tensor,
    ref_rejected: Tensor,
    *,
    beta: float = 0.1,
    label_smoothing: float = 0.0,
    reference_free: bool = False,
) -> PreferenceLoss:
    """An unbiased DPO loss when a fraction `label_smoothing` of the labels is flipped (Chowdhury et al., 2024)."""
    margin, rewards = _compare(policy_chosen, policy_rejected, ref_chosen, ref_rejected, beta, reference_free)
    losses = -(1 - label_smoothing) * logsigmoid(margin) + label_smoothing * logsigmoid(-margin)
    return PreferenceLoss(losses / (1 - 2 * label_smoothing), *rewards)


@register("exo_pair")
@checked
def exo_pair(
    policy_chosen: Tensor,
    policy_rejected: Tensor,
    ref_chosen: Tensor,
    ref_rejected: Tensor,
    *,
    beta: float = 0.1,
    label_smoothing: float = 1e-3,
    reference_free: bool = False,
) -> PreferenceLoss:
    """The KL divergence from the policy's preference to the smoothed label (Ji et al., 2024)."""
    margin, rewards = _compare(policy_chosen, policy_rejected, ref_chosen, ref_rejected, beta, reference_free)
    if label_smoothing == 0:
        warnings.warn("exo_pair is infinite at label_smoothing 0, so it uses 0.001.", stacklevel=3)
        label_smoothing = 1e-3
    agree = margin.sigmoid() * (logsigmoid(margin) - math.log(1 - label_smoothing))
    disagree = (-margin).sigmoid() * (logsigmoid(-margin) - math.log(label_smoothing))
    return PreferenceLoss(agree + disagree, *rewards)


@register("discopop")
@checked
def discopop(
    policy_chosen: Tensor,
    policy_rejected: Tensor,
    ref_chosen: Tensor,
    ref_rejected: Tensor,
    *,
    beta: float = 0.1,
    discopop_tau: float = 0.05,
    reference_free: bool = False,
) -> PreferenceLoss:
    """The logistic loss at negative margins, blended into exp(−margin) at positive ones (Lu et al., 2024)."""
    margin, rewards = _compare(policy_chosen, policy_rejected, ref_chosen, ref_rejected, beta, reference_free)
    gate = margin / discopop_tau
    # σ(gate) × exp(−margin) is taken in log space, because its second factor alone overflows float32.
    losses = -(-gate).sigmoid() * logsigmoid(margin) + torch.exp(logsigmoid(gate) - margin)
    return PreferenceLoss(losses, *rewards)


@register("apo_zero")
@checked
def apo_zero(
    policy_chosen: Tensor, policy_rejected: Tensor, ref_chosen: Tensor, ref_rejected: Tensor, *, beta: float = 0.1
) -> PreferenceLoss:
    """Raise the chosen answer and lower the rejected one, each against the reference (D'Oosterlinck et al., 2024)."""
    chosen = beta * (policy_chosen - ref_chosen)
    rejected = beta * (policy_rejected - ref_rejected)
    losses = (-chosen).sigmoid() + rejected.sigmoid()
    return PreferenceLoss(losses, chosen.detach(), rejected.detach())


@register("apo_down")
@checked
def apo_down(
    policy_chosen: Tensor, policy_rejected: Tensor, ref_chosen: Tensor, ref_rejected: Tensor, *, beta: float = 0.1
) -> PreferenceLoss:
    """Lower both answers, the rejected one more: for a model that is already better than its data."""
    chosen = beta * (policy_chosen - ref_chosen)
    rejected = beta * (policy_rejected - ref_rejected)
    losses = chosen.sigmoid() + (rejected - chosen).sigmoid()
    return PreferenceLoss(losses, chosen.detach(), rejected.detach())


@register("nca_pair")
@checked
def nca_pair(
    policy_chosen: Tensor, policy_rejected: Tensor, ref_chosen: Tensor, ref_rejected: Tensor, *, beta: float = 0.1
) -> PreferenceLoss:
    """Noise-contrastive alignment, which fits each reward and not only their gap (Chen et al., 2024)."""
    chosen = beta * (policy_chosen - ref_chosen)
    rejected = beta * (policy_rejected - ref_rejected)
    losses = -logsigmoid(chosen) - 0.5 * (logsigmoid(-chosen) + logsigmoid(-rejected))
    return PreferenceLoss(losses, chosen.detach(), rejected.detach())


@register("sppo_hard")
@checked
def sppo_hard(
    policy_chosen: Tensor, policy_rejected: Tensor, ref_chosen: Tensor, ref_rejected: Tensor, *, beta: float = 0.1
) -> PreferenceLoss:
    """Regress the two log-ratios to ±1 / (2 beta) (Wu et al., 2024)."""
    chosen = beta * (policy_chosen - ref_chosen)
    rejected = beta * (policy_rejected - ref_rejected)
    losses = ((chosen - 0.5) / beta) ** 2 + ((rejected + 0.5) / beta) ** 2
    return PreferenceLoss(losses, chosen.detach(), rejected.detach())
