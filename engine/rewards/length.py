"""Minus the response's token count."""

from collections.abc import Sequence

from forktune.engine.config import schema
from forktune.engine.rewards.base import Responses, Reward
from forktune.engine.training.model_set import Session


class Length(Reward):
    def __init__(self, settings: schema.LengthReward, session: Session) -> None:
        pass

    def __call__(self, groups: Sequence[Responses]) -> list[int]:
        return [-length for group in groups for length in group.lengths]
