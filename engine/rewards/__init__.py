"""Rewards: one file for each type, and `Rewards`, which combines a run's."""

from engine.rewards.base import Responses
from engine.rewards.combined import Rewards

__all__ = ["Responses", "Rewards"]
