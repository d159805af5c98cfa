"""What an online method adds to its trajectories, those side by side as tensors, and their metrics."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from forktune import losses
from forktune.engine.distributed.micro_batches import score_forks
from forktune.engine.distributed.run_models import Models
from forktune.engine.metrics.definitions import Metrics
from forktune.engine.rollouts.trajectory import Group, Trajectory, grouped, trajectories_of, without_failures
from forktune.models.scoring.plan import Distribution
from forktune.models.scoring.scores import Scores


class Padded(NamedTuple):
    """Each tensor is [trajectories, T], as `losses` takes them, and 0 where a trajectory has no such values."""

    mask: Tensor
    old_logprobs: Tensor
    ref_logprobs: Tensor
    teacher_logprobs: Tensor
    old_values: Tensor
    advantages: Tensor
    returns: Tensor


def pad(trajectories: Sequence[Trajectory]) -> Padded:
    lengths = torch.tensor([len(trajectory) for trajectory in trajectories])
    mask = torch.arange(int(lengths.max())) < lengths[:, None]

    def padded(name: str) -> Tensor:
        rows = [getattr(trajectory, name) for trajectory in trajectories]
        filled = [torch.zeros(len(one)) if row is None else row for one, row in zip(trajectories, rows, strict=True)]
        return pad_sequence(filled, batch_first=True)

    return Padded(mask, *(padded(name) for name in Padded._fields[1:]))


def add_logprobs(groups: list[Group], models: Models, distribution: Distribution) -> None:
    """Add the policy's log-probs and values, and the reference's log-probs. Each rank scores the groups it sampled.

    They are computed again, and not taken from the sampler, so that old, new and reference log-probs round alike.
    """
    groups = grouped(trajectories_of(groups))  # by their prompts, which an environment may have made differ
    lacks_entropy = groups[0][0].entropy is None
    local = [index for index, group in enumerate(groups) if group.prompt.is_local]
    forks = [groups[index].fork for index in local]
    of_policy = score_forks(models.batcher, models.policy, forks, distribution, lacks_entropy, are_samples=True)
    of_reference: Sequence[Scores | None] = [None] * len(forks)
    if models.reference is not None:
        of_reference = models.reference.score(forks, are_samples=True, distribution=distribution)

    for index, old, reference in models.processes.all_gather(list(zip(local, of_policy, of_reference, strict=True))):
        answer_counts = groups[index].answer_counts
        old = old.merged(answer_counts)
        reference = reference and reference.merged(answer_counts)
        for row, trajectory in enumerate(groups[index]):
            tokens = row, slice(len(trajectory))
            trajectory.old_logprobs = old.logprobs[tokens]
            trajectory.old_values = old.values[tokens]
            trajectory.ref_logprobs = None if reference is None else reference.logprobs[tokens]
            if lacks_entropy:
                trajectory.entropy = old.entropy[tokens]


def rollout_metrics(groups: list[Group], labels: Sequence[str], kl_estimator: str) -> Metrics:
    """Return the means over the trajectories. The ties are a mean over prompts, the entropy and the gap over tokens."""
    measured = _of_episodes(trajectories_of(groups))
    groups = without_failures(groups)
    trajectories = trajectories_of(groups)
    if not trajectories:
        return _means(measured)
    measured = {"reward/mean": torch.tensor([one.total_reward for one in trajectories if one.has_reward])} | measured
    scores = torch.stack([one.rewards for one in trajectories])  # [trajectories, rewards]
    for label, of_reward in zip(labels, scores.T, strict=True):
        measured[f"reward/{label}"] = of_reward[~of_reward.isnan()]
        if of_reward.isnan().any():
            measured[f"unscored/{label}"] = of_reward.isnan()
    for name in dict.fromkeys(name for one in trajectories for name in one.reward_parts):
        parts = [one.reward_parts[name] for one in trajectories if name in one.reward_parts]
        measured[f"reward/{name}"] = torch.tensor(parts)
    if len(groups) < len(trajectories):
        scored_groups = [group for group in groups if any(one.has_reward for one in group)]
        measured["reward/tied_groups"] = torch.tensor([group.is_tied for group in scored_groups])
    if trajectories[0].ref_logprobs is not None:
        padded = pad(trajectories)
        penalties = losses.kl_penalty(padded.old_logprobs, padded.ref_logprobs, estimator=kl_estimator)
        measured["kl/mean"] = penalties.sum(-1)
    if trajectories[0].teacher_logprobs is not None and trajectories[0].old_logprobs is not None:
        padded = pad(trajectories)
        measured["distill/kl"] = (padded.old_logprobs - padded.teacher_logprobs)[padded.mask]
    for name, is_stale in (("rollout/sampler_gap", False), ("rollout/stale_gap", True)):
        scored = [one for one in trajectories if one.old_logprobs is not None and one.is_stale == is_stale]
        if scored:
            measured[name] = torch.cat([one.sampler_log_ratio for one in scored]).abs()
    if entropies := [one.entropy for one in trajectories if one.entropy is not None]:  # a server gives none
        measured["entropy"] = torch.cat(entropies)
    measured |= {
        "response/length": torch.tensor([len(one) for one in trajectories]),
        "response/finished": torch.tensor([not one.is_truncated for one in trajectories]),
    }
    return _means(measured)


def _of_episodes(trajectories: list[Trajectory]) -> dict[str, Tensor]:
    played = [(one, one.episode) for one in trajectories if one.episode is not None]
    succeeded = [(one, log) for one, log in played if log.failure is None]
    with_tools = [log for one, log in succeeded if one.prompt.row.example.tools]
    return {
        "episode/turns": torch.tensor([len(one.turns) for one, _ in succeeded]),
        "episode/failed": torch.tensor([log.failure is not None for _, log in played]),
        "tools/calls": torch.tensor([log.tool_calls for log in with_tools]),
        "tools/errors": torch.tensor([len(log.tool_errors) for log in with_tools]),
    }


def _means(measured: dict[str, Tensor]) -> Metrics:
    return {name: float(values.float().mean()) for name, values in measured.items() if len(values)}


def sample_records(groups: list[Group], labels: Sequence[str], split: str) -> list[dict[str, Any]]:
    return [
        one.prompt.row.sample_record(split, one.text)
        | ({"reward": one.total_reward, "rewards": one.rewards_by(labels)} if labels else {})
        | ({"reward_parts": one.reward_parts} if one.reward_parts else {})
        | ({} if one.advantages is None else {"advantage": float(one.advantages.mean())})
        | ({"cut": True} if one.is_truncated else {})
        | ({"version": one.turns[0].version} if one.turns and one.turns[0].version is not None else {})
        | one.description()
        for one in trajectories_of(groups)
    ]
