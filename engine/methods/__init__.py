"""The training methods. Each is a short file on top of the one scoring function."""

from collections.abc import Callable, Sequence
from typing import Any

from forktune.engine.methods.base import Method
from forktune.engine.methods.grpo import Grpo
from forktune.engine.methods.ppo import Ppo
from forktune.engine.methods.preference import Preference
from forktune.engine.methods.reward_model import RewardModelling
from forktune.engine.methods.sft import Sft
from forktune.engine.rewards import Rewards
from forktune.engine.training.model_set import Session

_METHODS: dict[str, Callable[[Session, Rewards], Method]] = {
    "sft": Sft,
    "reward": RewardModelling,
    "dpo": Preference,
    "mdpo": Preference,
    "modpo": Preference,
    "ppo": Ppo,
    "grpo": Grpo,
}


def build(session: Session, reward_functions: Sequence[Callable[..., Any]] = ()) -> Method:
    """Build the config's method with its rewards and reference, and put the policy on its device."""
    method = _METHODS[session.config.method](session, Rewards(session, reward_functions))
    session.ready()
    return method
