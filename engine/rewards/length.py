"""Minus the response's token count."""

from collections.abc import Sequence

from forktune.engine.rewards.base import Reward, RewardInput


class Length(Reward):
    def __call__(self, groups: Sequence[RewardInput]) -> list[int]:
        return [-len(ids) for group in groups for ids in group.ids]
