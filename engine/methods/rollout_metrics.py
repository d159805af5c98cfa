"""What a run says about its trajectories: metrics, and lines for samples.jsonl."""

from collections.abc import Sequence
from typing import Any

import torch

from forktune import losses
from forktune.engine.methods.annotations import pad
from forktune.engine.metrics.definitions import Metrics
from forktune.engine.rollouts.trajectory import Group, trajectories_of


def rollout_metrics(groups: list[Group], labels: Sequence[str], kl_estimator: str) -> Metrics:
    """Return the means over the trajectories. The ties are a mean over prompts, the entropy and the gap over tokens."""
    trajectories = trajectories_of(groups)
    measured = {"reward/mean": torch.tensor([one.total_reward for one in trajectories if one.is_scored])}
    scores = torch.stack([one.rewards for one in trajectories])  # [trajectories, rewards]
    for label, of_reward in zip(labels, scores.T, strict=True):
        measured[f"reward/{label}"] = of_reward[~of_reward.isnan()]
        if of_reward.isnan().any():
            measured[f"unscored/{label}"] = of_reward.isnan()
    if len(groups) < len(trajectories):
        scored_groups = [group for group in groups if any(one.is_scored for one in group)]
        measured["reward/tied_groups"] = torch.tensor([group.is_tied for group in scored_groups])
    if trajectories[0].ref_logps is not None:
        padded = pad(trajectories)
        measured["kl/mean"] = losses.kl_penalty(padded.old_logps, padded.ref_logps, estimator=kl_estimator).sum(-1)
    if log_ratios := [one.sampler_log_ratio for one in trajectories if one.old_logps is not None]:
        measured["rollout/sampler_gap"] = torch.cat(log_ratios).abs()
    measured |= {
        "entropy": torch.cat([one.entropy for one in trajectories if one.entropy is not None]),
        "response/length": torch.tensor([len(one) for one in trajectories]),
        "response/finished": torch.tensor([not one.is_truncated for one in trajectories]),
    }
    return {name: float(values.float().mean()) for name, values in measured.items() if len(values)}


def sample_records(groups: list[Group], labels: Sequence[str], split: str) -> list[dict[str, Any]]:
    return [
        one.prompt.row.sample_record(split, one.text, reward=one.total_reward, rewards=one.rewards_by(labels))
        for one in trajectories_of(groups)
    ]
