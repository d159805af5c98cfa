"""Rewards: one file for each type, and `Rewards`, which combines a run's."""

from forktune.engine.rewards.base import Responses
from forktune.engine.rewards.combined import Rewards

__all__ = ["Responses", "Rewards"]
