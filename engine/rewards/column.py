"""Scores that the data already has for its two answers."""

from collections.abc import Sequence

from forktune.data.column_names import lookup
from forktune.engine.config import reward_schema
from forktune.engine.rewards.base import Reward, RewardInput


class Column(Reward):
    def __init__(self, settings: reward_schema.ColumnReward) -> None:
        self.columns = settings.chosen, settings.rejected

    def __call__(self, groups: Sequence[RewardInput]) -> list[float]:
        return [float(lookup(group.row.example.columns, name)) for group in groups for name in self.columns]
