"""The loss and the reward functions of a run. They load before the data and the weights, so a mistake shows early."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from forktune.data.column_names import normalise
from forktune.data.errors import InputError, nearest
from forktune.data.rows import Rows
from forktune.engine.config import Config, RewardSettings, SampleConfig
from forktune.engine.config.plugins import FunctionName, Plugins
from forktune.engine.methods.loss_binding import BoundLoss, bind_loss
from forktune.engine.rewards.signatures import RewardFunction


@dataclass(frozen=True)
class UserCode:
    loss: BoundLoss | None = None  # built in or the user's, for the methods that read `loss`
    reward_functions: dict[str, RewardFunction] = field(default_factory=dict)  # by their `file.py:name`
    more_rewards: Sequence[RewardFunction] = ()  # those that were passed to `run`

    def check_columns(self, rewards: Sequence[RewardSettings], rows: Rows) -> None:
        """A reward for TRL names the columns that it needs. Among several sources, one that has them is enough."""
        present = {name for report in rows.reports for name in (*report.columns, *report.unused_columns)}
        named = [self.reward_functions[reward.function] for reward in rewards if reward.type == "python"]
        for function in (*named, *self.more_rewards):
            function.expect_columns(present)
            for column in function.required_columns:
                if normalise(column) not in present:
                    raise InputError(
                        f"The reward {function.name} takes {column}, but {rows.name} has no such column. "
                        f"{nearest(column, sorted(present))}"
                    )


def load_user_code(config: Config | SampleConfig, more_rewards: Sequence[Callable[..., Any]] = ()) -> UserCode:
    """Call this once the process has its device, since a file may build a model of its own as it is imported."""
    torch.manual_seed(config.seed)  # so that such a model is the same on every rank, and after resuming
    plugins = Plugins()
    loss = bind_loss(config.loss.name, config, plugins) if isinstance(config, Config) and config.loss.name else None
    names = [reward.function for reward in config.all_rewards.values() if reward.type == "python"]
    functions = {name: RewardFunction(plugins.function(FunctionName.parse(name))) for name in names}
    return UserCode(loss, functions, [RewardFunction(function) for function in more_rewards])
