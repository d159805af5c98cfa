"""mDPO (Wang et al., 2024)."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from forktune.losses.checks import checked
from forktune.losses.outputs import MediaPreferenceLoss
from forktune.losses.registry import register


@register("mdpo")
@checked
def mdpo(
    policy_chosen: Tensor,
    policy_rejected: Tensor,
    ref_chosen: Tensor,
    ref_rejected: Tensor,
    policy_corrupted: Tensor,
    ref_corrupted: Tensor,
    *,
    beta: float = 0.1,
    reference_free: bool = False,
    media_weight: float = 1.0,
    anchor_weight: float = 1.0,
) -> MediaPreferenceLoss:
    """DPO, plus a preference for the real media over corrupted ones, plus an anchor that holds the chosen answer up.

    Inputs are summed log-probs, [B]; `*_corrupted` is the chosen answer scored with the corrupted media.
    `reference_free` drops the reference from the two preferences. The anchor keeps it, as in the authors' code.
    The three terms are returned without their weights.
    """
    chosen = beta * (policy_chosen - ref_chosen)
    rejected = beta * (policy_rejected - ref_rejected)
    corrupted = beta * (policy_corrupted - ref_corrupted)
    answer_margin = chosen - rejected
    media_margin = chosen - corrupted
    if reference_free:
        answer_margin = beta * (policy_chosen - policy_rejected)
        media_margin = beta * (policy_chosen - policy_corrupted)
    preference = -logsigmoid(answer_margin)
    media = -logsigmoid(media_margin)
    anchor = -logsigmoid(chosen)
    return MediaPreferenceLoss(
        losses=preference + media_weight * media + anchor_weight * anchor,
        chosen_rewards=chosen.detach(),
        rejected_rewards=rejected.detach(),
        corrupted_rewards=corrupted.detach(),
        preference_losses=preference.detach(),
        media_losses=media.detach(),
        anchor_losses=anchor.detach(),
    )
