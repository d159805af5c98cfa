"""What a loss returns."""

from typing import NamedTuple

from torch import Tensor


class PreferenceLoss(NamedTuple):
    """One value per pair, [B] each. Only `losses` carries a gradient."""

    losses: Tensor
    chosen_rewards: Tensor
    rejected_rewards: Tensor


class MediaPreferenceLoss(NamedTuple):
    """mDPO's result, [B] each. `losses` carries the gradient and is the weighted sum of the last three fields."""

    losses: Tensor
    chosen_rewards: Tensor
    rejected_rewards: Tensor
    corrupted_rewards: Tensor
    preference_losses: Tensor
    media_losses: Tensor
    anchor_losses: Tensor


class UnpairedLoss(NamedTuple):
    """One value per answer, [B] each. Only `losses` carries a gradient."""

    losses: Tensor
    rewards: Tensor


class PolicyLoss(NamedTuple):
    """One value per token, [B, T] each. Only `losses` carries a gradient."""

    losses: Tensor
    is_clipped: Tensor | None = None  # true where a clip took effect


class DivergenceLoss(NamedTuple):
    """One value per token, [B, T]."""

    losses: Tensor
