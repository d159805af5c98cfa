"""The arithmetic of PPO and GRPO. Per-token tensors are [B, T], and `mask` is true on a response's tokens.

The two losses are per token, so that the caller can divide by a whole minibatch's token count however it is split.
"""

import torch
from torch import Tensor

from forktune.losses.checks import same_shape


def kl_penalty(logprobs: Tensor, ref_logprobs: Tensor, *, estimator: str = "kl") -> Tensor:
    """With d = logprobs − ref_logprobs: d for `kl`, |d| for `abs`, d² / 2 for `mse`."""
    same_shape(logprobs=logprobs, ref_logprobs=ref_logprobs)
    difference = logprobs - ref_logprobs
    match estimator:
        case "kl":
            return difference
        case "abs":
            return difference.abs()
        case "mse":
            return difference.square() / 2
    raise ValueError(f"estimator must be 'kl', 'abs' or 'mse', not {estimator!r}.")


def shaped_rewards(scores: Tensor, penalties: Tensor, mask: Tensor, *, kl_coef: float) -> Tensor:
    """−kl_coef × penalty on every token, plus the response's score ([B]) on its last."""
    same_shape(penalties=penalties, mask=mask)
    if scores.shape != mask.shape[:1]:
        raise ValueError(f"scores must have shape {list(mask.shape[:1])}, one per response, not {list(scores.shape)}.")
    mask = mask.bool()
    is_last = mask.cumsum(-1) == mask.sum(-1, keepdim=True)
    return torch.where(mask, scores[:, None] * is_last - kl_coef * penalties, 0)


def gae(
    rewards: Tensor, values: Tensor, mask: Tensor, *, gamma: float = 1.0, lam: float = 0.95
) -> tuple[Tensor, Tensor]:
    """Return generalised advantages, not yet whitened, and returns. The value after the last token is 0.

    As in TRL, a masked token within a response is a step of value 0. To pass over a tool's result, leave it out.
    """
    same_shape(rewards=rewards, values=values, mask=mask)
    mask = mask.bool()
    rewards = torch.where(mask, rewards, 0)
    values = torch.where(mask, values, 0)
    next_values = torch.nn.functional.pad(values[:, 1:], (0, 1))
    advantages = rewards + gamma * next_values - values  # each token's TD error, to which the later ones are added
    for step in reversed(range(advantages.shape[1] - 1)):
        advantages[:, step] += gamma * lam * advantages[:, step + 1]
    return advantages * mask, (advantages + values) * mask


def whiten(values: Tensor, mask: Tensor, *, shift_mean: bool = True) -> Tensor:
    """Scale the masked values to variance 1, and to mean 0 unless `shift_mean` is false. The rest become 0."""
    same_shape(values=values, mask=mask)
    mask = mask.bool()
    mean = values[mask].mean()
    # A single value has no spread: dividing by 1 keeps it finite.
    variance = (values[mask] - mean).square().sum() / (mask.sum() - 1).clamp(min=1)
    whitened = (values - mean) * torch.rsqrt(variance + 1e-8)
    return torch.where(mask, whitened if shift_mean else whitened + mean, 0)


def group_advantages(scores: Tensor, *, estimator: str = "standardized") -> Tensor:
    """Compare each score with the others of its prompt. `scores` is [prompts, samples].

    `centered` is its distance from their mean, `standardized` the same in standard deviations, as in GRPO, and
    `leave_one_out` its distance from the mean of the others alone.
    """
    if scores.ndim != 2 or scores.shape[1] < 2:
        raise ValueError(f"scores must have shape [prompts, samples] with 2 or more samples, not {list(scores.shape)}.")
    # Subtracting a member first makes equal scores exactly 0; a rounded mean would leave noise to be scaled up.
    scores = scores - scores[:, :1]
    centered = scores - scores.mean(1, keepdim=True)
    samples = scores.shape[1]
    match estimator:
        case "standardized":
            return centered / (scores.std(1, keepdim=True) + 1e-6)
        case "centered":
            return centered
        case "leave_one_out":
            return centered * samples / (samples - 1)
    raise ValueError(f"estimator must be 'standardized', 'centered' or 'leave_one_out', not {estimator!r}.")


def clipped_surrogate(ratio: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - low, 1 + high)
    return torch.maximum(unclipped, clipped), clipped > unclipped


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, *, clip: float = 0.2) -> Tensor:
    """Return each token's loss: half the larger squared error, of the value or of the value kept near the old one."""
    same_shape(values=values, old_values=old_values, returns=returns)
    near_old = values.clamp(old_values - clip, old_values + clip)
    return torch.maximum((values - returns).square(), (near_old - returns).square()) / 2
