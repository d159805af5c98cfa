"""What an online method adds to its trajectories before it trains on them, and those side by side as tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from forktune.engine.distributed.micro_batches import score_forks
from forktune.engine.distributed.run_models import Models
from forktune.engine.rollouts.trajectory import Group, Trajectory
from forktune.models.scoring.plan import Distribution
from forktune.models.scoring.scorer import Scores


class Padded(NamedTuple):
    """Each tensor is [trajectories, T], as `losses` takes them, and 0 where a trajectory has no such values."""

    mask: Tensor
    old_logps: Tensor
    ref_logps: Tensor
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


def add_logps(groups: list[Group], models: Models, distribution: Distribution) -> None:
    """Add the policy's log-probs and values, and the reference's log-probs. Each rank scores the groups it sampled.

    They are computed again, and not taken from the sampler, so that old, new and reference log-probs round alike.
    """
    lacks_entropy = groups[0][0].entropy is None
    local = [index for index, group in enumerate(groups) if group.prompt.is_local]
    forks = [groups[index].fork for index in local]
    of_policy = score_forks(models.batcher, models.policy, forks, distribution, lacks_entropy, are_samples=True)
    of_reference: Sequence[Scores | None] = [None] * len(forks)
    if models.reference is not None:
        of_reference = models.reference.score(forks, are_samples=True, distribution=distribution)

    for index, old, reference in models.cluster.all_gather(list(zip(local, of_policy, of_reference, strict=True))):
        for row, trajectory in enumerate(groups[index]):
            tokens = row, slice(len(trajectory))
            trajectory.old_logps = old.logps[tokens]
            trajectory.old_values = old.values[tokens]
            trajectory.ref_logps = None if reference is None else reference.logps[tokens]
            if lacks_entropy:
                trajectory.entropy = old.entropy[tokens]
