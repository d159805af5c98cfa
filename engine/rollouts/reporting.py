"""What a run says about its responses: metrics, lines for samples.jsonl, and warnings."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from forktune import losses
from forktune.data.log import WarnOnce
from forktune.data.row import Row
from forktune.engine.rewards import Rewards
from forktune.engine.rollouts.responses import Response, pad_responses
from forktune.engine.training.metrics import Metrics

_USUAL_KL = 10  # what counts as the target where there is none


def rollout_metrics(rollouts: Sequence[list[Response]], rewards: Rewards, kl_estimator: str) -> Metrics:
    """Return the means over all the responses of one or more rollouts."""
    measured = [_measure(responses, rewards, kl_estimator) for responses in rollouts]
    return {name: float(torch.cat([part[name] for part in measured]).mean()) for name in measured[0]}


def _measure(responses: list[Response], rewards: Rewards, kl_estimator: str) -> dict[str, Tensor]:
    """Each tensor is [responses], but for the entropy, which has a value for each token."""
    padded = pad_responses(responses)
    finished = [response.completion.finish_reason == "stop" for response in responses]
    return {
        "reward/mean": rewards.total(padded.rewards),
        **{f"reward/{label}": padded.rewards[:, number] for number, label in enumerate(rewards.labels)},
        "kl/mean": losses.kl_penalty(padded.old_logps, padded.ref_logps, estimator=kl_estimator).sum(-1),
        "entropy": torch.cat([response.entropy for response in responses]),
        "response/length": padded.mask.sum(-1).float(),
        "response/finished": torch.tensor(finished).float(),
    }


def sample_records(rows: list[Row], responses: list[Response], rewards: Rewards, split: str) -> list[dict[str, Any]]:
    return [
        rows[response.prompt_index].sample_record(
            split,
            response.text,
            reward=float(rewards.total(response.rewards)),
            rewards=dict(zip(rewards.labels, response.rewards.tolist(), strict=True)),
        )
        for response in responses
    ]


def warn_of_trouble(metrics: Metrics, step: int, kl_target: float | None, warn_once: WarnOnce) -> None:
    kl_limit = 3 * (kl_target or _USUAL_KL)
    if abs(metrics["kl/mean"]) > kl_limit:
        warn_once(
            "kl",
            f"KL is {metrics['kl/mean']:.1f} at step {step}, past {kl_limit:g}: the policy is running away from the "
            "reference. Read samples.jsonl; raise kl.coef or lower train.learning_rate.",
        )
    if metrics["response/finished"] < 0.5:
        warn_once(
            "length",
            f"Most responses at step {step} were cut at rollout.max_new_tokens. Raise it if they should finish.",
        )
