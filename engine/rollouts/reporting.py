"""What a run says about its responses: metrics, and lines for samples.jsonl."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from forktune import losses
from forktune.data.row import Row
from forktune.engine.config import Config
from forktune.engine.rewards import Rewards
from forktune.engine.rollouts.responses import Response, by_prompt, is_tied, pad_responses
from forktune.engine.training.metrics import Metrics


def rollout_metrics(rollouts: Sequence[list[Response]], rewards: Rewards, config: Config) -> Metrics:
    """Return the means over all the responses of one or more rollouts."""
    measured = [_measure(responses, rewards, config) for responses in rollouts]
    joined = {name: torch.cat([part[name] for part in measured]).float() for name in measured[0]}
    metrics = {name: float(values.mean()) for name, values in joined.items()}
    for label in rewards.labels:
        name = f"reward/{label}"
        is_unscored = joined[name].isnan()
        if is_unscored.any():
            metrics[f"unscored/{label}"] = float(is_unscored.float().mean())
            metrics[name] = float(joined[name].nanmean())
        if is_unscored.all():
            del metrics[name]
    return metrics


def _measure(responses: list[Response], rewards: Rewards, config: Config) -> dict[str, Tensor]:
    """Each tensor is [responses], but the ties are [prompts], and the entropy and the gap [tokens]."""
    scores = torch.stack([response.rewards for response in responses])
    measured = {"reward/mean": torch.tensor([response.total_reward for response in responses])}
    measured |= {f"reward/{label}": scores[:, number] for number, label in enumerate(rewards.labels)}
    groups = by_prompt(responses).values()
    if len(groups) < len(responses):
        measured["reward/tied_groups"] = torch.tensor([is_tied(group) for group in groups])
    if responses[0].ref_logps is not None:
        padded = pad_responses(responses)
        penalties = losses.kl_penalty(padded.old_logps, padded.ref_logps, estimator=config.kl.estimator)
        measured["kl/mean"] = penalties.sum(-1)
    if config.rollout.server is not None:
        measured["rollout/sampler_gap"] = torch.cat([response.sampler_log_ratio for response in responses]).abs()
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
