"""Scores that the data already has for its two answers."""

from collections.abc import Sequence

from data.columns import lookup
from engine.config import schema
from engine.rewards.base import Responses, Reward
from engine.training.session import Session


class Column(Reward):
    def __init__(self, settings: schema.ColumnReward, session: Session) -> None:
        self.columns = settings.chosen, settings.rejected

    def __call__(self, groups: Sequence[Responses]) -> list[float]:
        return [float(lookup(group.row.example.columns, name)) for group in groups for name in self.columns]
