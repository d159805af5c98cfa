"""Rewards: one file for each type, and `Rewards`, which combines a run's."""

from forktune.engine.rewards.base import RewardInput
from forktune.engine.rewards.combined import Rewards, build_rewards, frozen_requests

__all__ = ["RewardInput", "Rewards", "build_rewards", "frozen_requests"]
