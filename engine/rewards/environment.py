"""The sum of what an episode's environment paid."""

from collections.abc import Sequence

from forktune.engine.rewards.base import Reward, RewardInput


class FromEnvironment(Reward):
    def __call__(self, groups: Sequence[RewardInput]) -> list[float | None]:
        return [episode.reward for group in groups for episode in group.episodes or ()]
