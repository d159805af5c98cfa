"""A run's loss, rewards, tools and environment. They load before the data and the weights, so a mistake shows early."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from forktune.data.column_names import normalise
from forktune.data.errors import InputError, nearest
from forktune.data.rendering.renderer import Renderer
from forktune.data.rows import Rows
from forktune.engine.config import Config, RewardSettings, SampleConfig
from forktune.engine.config.plugins import FunctionName, Plugins, name_of
from forktune.engine.methods.loss_binding import BoundLoss, bind_loss
from forktune.engine.rewards.signatures import RewardFunction
from forktune.engine.rollouts.environments import Factory, Harness, Tool
from forktune.engine.rollouts.episode import EpisodeRules


class FromPython(NamedTuple):
    """What a caller of `run` adds to the config's code."""

    rewards: Sequence[Callable[..., Any]] = ()
    tools: Sequence[Tool] = ()
    environment: Factory | Mapping[str, Factory] | None = None


NOTHING_MORE = FromPython()


@dataclass(frozen=True)
class UserCode:
    loss: BoundLoss | None = None  # built in or the user's, for the methods that read `loss`
    reward_functions: dict[str, RewardFunction] = field(default_factory=dict)  # by their settings' `call`
    more_rewards: Sequence[RewardFunction] = ()  # those that were passed to `run`
    harness: Harness | None = None  # where the run has tools or an environment
    episode_code_from_python: Sequence[str] = ()  # the names of those that were passed to `run`

    @property
    def has_environment(self) -> bool:
        return self.harness is not None and self.harness.has_environment

    @property
    def environment_gives_rewards(self) -> bool:
        return self.harness is not None and self.harness.gives_rewards

    def check_episodes(self, renderer: Renderer, *sources: Rows | None) -> None:
        """Refuse a template that cannot play them, and a row that names an unknown environment or tool."""
        if self.harness is not None:
            EpisodeRules(self.harness, renderer)
            for row in itertools.chain(*filter(None, sources)):
                self.harness.schemas_for(row)

    def check_columns(self, rewards: Sequence[RewardSettings], rows: Rows) -> None:
        """A reward for TRL names the columns that it needs. Among several sources, one that has them is enough."""
        present = {name for report in rows.reports for name in (*report.columns, *report.unused_columns)}
        named = [self.reward_functions[reward.call] for reward in rewards if reward.type == "python"]
        for function in (*named, *self.more_rewards):
            function.expect_columns(present)
            for column in function.required_columns:
                if normalise(column) not in present:
                    raise InputError(
                        f"The reward {function.name} takes {column}, but {rows.name} has no such column. "
                        f"{nearest(column, sorted(present))}"
                    )


def load_user_code(config: Config | SampleConfig, more: FromPython = NOTHING_MORE) -> UserCode:
    """Call this once the process has its device, since a file may build a model of its own as it is imported."""
    torch.manual_seed(config.seed)  # so that such a model is the same on every rank, and after resuming
    plugins = Plugins()
    loss = bind_loss(config.loss.name, config, plugins) if isinstance(config, Config) and config.loss.name else None
    functions = {
        reward.call: RewardFunction(plugins.function(FunctionName.parse(reward.function)), reward.arguments)
        for reward in config.all_rewards.values()
        if reward.type == "python"
    }
    passed = [*more.tools, *([] if more.environment is None else [more.environment])]
    rewards = [RewardFunction(function) for function in more.rewards]
    return UserCode(loss, functions, rewards, load_harness(config, plugins, more), [*map(name_of, passed)])


def load_harness(config: Config | SampleConfig, plugins: Plugins, more: FromPython = NOTHING_MORE) -> Harness | None:
    named = [plugins.functions(FunctionName.parse(name), list) for name in config.tools]
    tools = [tool for one in (*named, [*more.tools]) for tool in (one if isinstance(one, list) else [one])]
    environment = more.environment
    if config.environment is not None:
        environment = plugins.functions(FunctionName.parse(config.environment), dict)
    return Harness(tools, environment, config) if tools or environment is not None else None
