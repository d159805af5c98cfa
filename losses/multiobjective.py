"""MODPO (Zhou et al., 2024)."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from forktune.losses.checks import checked
from forktune.losses.outputs import PreferenceLoss
from forktune.losses.registry import register


@register("modpo")
@checked
def modpo(
    policy_chosen: Tensor,
    policy_rejected: Tensor,
    ref_chosen: Tensor,
    ref_rejected: Tensor,
    margin_chosen: Tensor,
    margin_rejected: Tensor,
    weights: Tensor | Sequence[float],
    *,
    beta: float = 0.1,
    loss_type: str = "sigmoid",
) -> PreferenceLoss:
    """DPO on R = (beta × log-ratio − margins · weights[1:]) / weights[0].

    Log-probs are summed, [B]. The margins are the other objectives' frozen rewards, [B, n − 1], and `weights` is [n].
    """
    weights = torch.as_tensor(weights, dtype=policy_chosen.dtype, device=policy_chosen.device)
    if weights.ndim != 1:
        raise ValueError(f"weights must have shape [n], not {list(weights.shape)}.")
    expected = [*policy_chosen.shape, len(weights) - 1]
    if not list(margin_chosen.shape) == list(margin_rejected.shape) == expected:
        raise ValueError(
            f"With {len(weights)} weights the margins must have shape {expected}, but margin_chosen is "
            f"{list(margin_chosen.shape)} and margin_rejected is {list(margin_rejected.shape)}."
        )
    chosen = (beta * (policy_chosen - ref_chosen) - (margin_chosen * weights[1:]).sum(-1)) / weights[0]
    rejected = (beta * (policy_rejected - ref_rejected) - (margin_rejected * weights[1:]).sum(-1)) / weights[0]
    losses = -logsigmoid(chosen - rejected) if loss_type == "sigmoid" else torch.relu(1 - (chosen - rejected))
    return PreferenceLoss(losses, chosen.detach(), rejected.detach())
