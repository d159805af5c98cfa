"""Which trajectories make each update, how their losses are averaged, and which rank computes each.

A trajectory may be left out in five ways, which differ in what the loss is then divided by:

                                           counts as a response   its tokens count
    its environment failed                          no                  no
    in a tied group, with drop_tied_groups          no                  no
    cut, with mask_truncated                        yes                 no
    without a reward                                yes                 yes
    with an advantage of 0, which only saves work   yes                 yes
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from forktune.data.fork import Fork
from forktune.data.randomness import random_stream
from forktune.engine.config import schema
from forktune.engine.distributed.process_group import ProcessGroup
from forktune.engine.rollouts.trajectory import Group, Trajectory, grouped, trajectories_of


class GroupItem(NamedTuple):
    """Trajectories of one prompt that are scored in one fork."""

    trajectories: list[Trajectory]
    forks: list[Fork]


class Minibatch:
    """One update's trajectories, over all ranks."""

    def __init__(self, trajectories: list[Trajectory], rollout: schema.Rollout, skips_zero_advantages: bool) -> None:
        self._max_new_tokens = rollout.max_new_tokens
        self.size = len(trajectories)
        self.unmasked = [one for one in trajectories if not (rollout.mask_truncated and one.is_truncated)]
        self.tokens = sum(map(len, self.unmasked))
        self.rewarded = [one for one in self.unmasked if one.has_reward]
        # Only these go through the model.
        self.computed = [one for one in self.rewarded if not skips_zero_advantages or one.has_advantage]

    def aggregate(self, token_losses: Tensor, mask: Tensor, average: str) -> Tensor:
        """Return some trajectories' part of the minibatch's loss, by `ppo.average`. Both tensors are [those, T]."""
        sums = torch.where(mask, token_losses, 0).sum(-1)
        if average == "tokens":
            return sums.sum() / self.tokens
        if average == "responses":
            return (sums / mask.sum(-1)).sum() / self.size
        return sums.sum() / (self.size * self._max_new_tokens)

    def local_items(self, processes: ProcessGroup, divide: Callable[[Group], list[Fork]]) -> list[GroupItem]:
        """Return this rank's trajectories, in the forks into which `divide` puts each prompt's."""
        groups = grouped(share_of_rank(self.computed, processes))
        return [item for group in groups for item in divided(group, divide(group))]


def divided(group: Group, forks: list[Fork]) -> list[GroupItem]:
    """Give each part of a group's fork the trajectories whose answers it has."""
    items = []
    remaining = iter(group)
    for fork in forks:
        own: list[Trajectory] = []
        while sum(trajectory.answer_count for trajectory in own) < len(fork.answers):
            own.append(next(remaining))
        items.append(GroupItem(own, [fork]))
    return items


def shuffled_batches(groups: list[Group], settings: schema.Ppo, seed: int, step: int) -> Iterator[list[Trajectory]]:
    """Shuffle groups and not single trajectories, so that a prompt's samples can go on sharing it."""
    size = settings.minibatch_size or sum(map(len, groups))
    for epoch in range(settings.epochs):
        order = random_stream(seed, "minibatch", step, epoch).permutation(len(groups))
        kept = [groups[index] for index in order if not (settings.drop_tied_groups and groups[index].is_tied)]
        shuffled = trajectories_of(kept)
        for start in range(0, len(shuffled), size):
            yield shuffled[start : start + size]


def share_of_rank(trajectories: list[Trajectory], processes: ProcessGroup) -> list[Trajectory]:
    """Cut the trajectories, in order, into a run of about equal cost for each rank.

    Only a prompt at a cut is computed by two ranks, and a minibatch of a single prompt still keeps them all at work.
    """
    costs = [
        len(trajectory)
        + sum(len(turn.context_ids) for turn in trajectory.turns)
        + len(group.prompt.row.prompt_ids) / len(group)
        for group in grouped(trajectories)
        for trajectory in group
    ]
    cost_of_a_rank = sum(costs) / processes.size
    share = []
    cost_before = 0.0
    for trajectory, cost in zip(trajectories, costs, strict=True):
        if int((cost_before + cost / 2) / cost_of_a_rank) == processes.rank:  # where its middle falls
            share.append(trajectory)
        cost_before += cost
    return share
