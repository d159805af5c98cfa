"""DAPO's soft penalty on a response that comes near its length limit."""

from collections.abc import Sequence

from forktune.engine.config import reward_schema
from forktune.engine.rewards.base import Reward, RewardContext, RewardInput


class Overlong(Reward):
    def __init__(self, settings: reward_schema.OverlongReward, context: RewardContext) -> None:
        self.tokens = settings.tokens
        self.context = context

    def __call__(self, groups: Sequence[RewardInput]) -> list[float]:
        scores = []
        for group in groups:
            limit = min(self.context.max_new_tokens, self.context.renderer.room_after(group.row))
            ramp = min(self.tokens or limit / 5, limit)  # the paper's is 4,096 of 20,480 tokens
            longest = [max(len(ids) for _, ids in turns) for turns in group.turns]  # the limit is each turn's
            scores += [min(0.0, (limit - ramp - length) / ramp) for length in longest]
        return scores
