"""What a run says about its responses: metrics, and lines for samples.jsonl."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from forktune import losses
from forktune.data.row import Row
from forktune.engine.config import Config
from forktune.engine.distributed.accumulator import Metrics
from forktune.engine.rewards import Rewards
from forktune.engine.rollouts.trajectory import Response, by_prompt, is_tied, pad_responses


def rollout_metrics(rollouts: Sequence[list[Response]], rewards: Rewards, config: Config) -> Metrics:
    """Return the means over all the responses of one or more rollouts."""
    measured = [_measure(responses, rewards, config) for responses in rollouts]
    joined = {name: torch.cat([part[name] for part in measured]).float() for name in measured[0]}
    metrics = {name: float(values.mean()) for name, values in joined.items() if len(values)}
    for label in rewards.labels:
        if joined[f"unscored/{label}"].sum() == 0:
            del metrics[f"unscored/{label}"]
    return metrics


def _measure(responses: list[Response], rewards: Rewards, config: Config) -> dict[str, Tensor]:
    """Each tensor is [responses], but the ties are [prompts], and the entropy and the gap [tokens].

    Those under reward/ leave out what has no score, and so may be empty.
    """
    measured = {"reward/mean": torch.tensor([response.total_reward for response in responses if response.is_scored])}
    scores = torch.stack([response.rewards for response in responses])  # [responses, rewards]
    for label, of_reward in zip(rewards.labels, scores.T, strict=True):
        measured[f"reward/{label}"] = of_reward[~of_reward.isnan()]
        measured[f"unscored/{label}"] = of_reward.isnan()
    groups = by_prompt(responses).values()
    if len(groups) < len(responses):
        scored_groups = [group for group in groups if any(response.is_scored for response in group)]
        measured["reward/tied_groups"] = torch.tensor([is_tied(group) for group in scored_groups])
    if responses[0].ref_logps is not None:
        padded = pad_responses(responses)
        penalties = losses.kl_penalty(padded.old_logps, padded.ref_logps, estimator=config.kl.estimator)
        measured["kl/mean"] = penalties.sum(-1)
    if log_ratios := [response.sampler_log_ratio for response in responses if response.old_logps is not None]:
        measured["rollout/sampler_gap"] = torch.cat(log_ratios).abs()
    return measured | {
        "entropy": torch.cat([response.entropy for response in responses if response.entropy is not None]),
        "response/length": torch.tensor([len(response) for response in responses]),
        "response/finished": torch.tensor([not response.is_truncated for response in responses]),
    }


def sample_records(rows: list[Row], responses: list[Response], rewards: Rewards, split: str) -> list[dict[str, Any]]:
    records = []
    for response in responses:
        scores = [None if math.isnan(score) else score for score in response.rewards.tolist()]
        by_label = dict(zip(rewards.labels, scores, strict=True))
        row = rows[response.prompt_index]
        records.append(row.sample_record(split, response.text, reward=response.total_reward, rewards=by_label))
    return records
