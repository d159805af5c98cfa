"""The user's tools and environments behind one contract: `reset`, then calls and `step`s, then the reward and `close`.

An environment with `step` answers each turn that has no call. One without is TRL's kind, whose methods are its tools.
"""

import collections
import contextlib
import inspect
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from transformers.utils.chat_template_utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from forktune.data.column_names import as_number, lookup
from forktune.data.errors import InputError, first_line, nearest
from forktune.data.example import Message
from forktune.data.row import Row
from forktune.engine import event_loop
from forktune.engine.config import plugins, schema
from forktune.engine.rollouts.user_thread import CallFailed, UserThread, message_of, result_of

Tool = Callable[..., Any]
Factory = Callable[[], Any]

_NOT_TOOLS = ("reset", "get_reward")
_CHOOSING_COLUMN = "environment"


class EnvironmentFailure(Exception):
    """An environment failed, through no fault of the model's, so its episode says nothing of the model."""


class Step(NamedTuple):
    observation: Any
    reward: float | None
    is_done: bool


class ToolResult(NamedTuple):
    value: Any
    is_error: bool = False


@dataclass(eq=False)
class Environment:
    """One live episode's tools, and the user's object if there is one. Its methods raise `EnvironmentFailure`."""

    kind: "EnvironmentKind"
    thread: UserThread = field(default_factory=UserThread)
    instance: Any = None

    async def create(self) -> None:
        if self.kind.factory is not None and self.instance is None:
            self.instance = await self._call("its constructor", self.kind.factory, None)

    async def reset(self, columns: dict[str, Any], seed: int) -> Any:
        """Return what extends the prompt. It gets the columns that it takes, and a seed if it names one."""
        if self.instance is None:
            return None
        parameters = inspect.signature(self.instance.reset).parameters
        takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
        arguments = {str(name): value for name, value in columns.items() if takes_any or name in parameters}
        if "seed" in parameters and arguments.get("seed") is None:
            arguments["seed"] = seed
        result = await self._call("reset", self.instance.reset, self.kind.seconds, **arguments)
        # Gymnasium and SkyRL give a tuple, and OpenEnv a result.
        return result[0] if isinstance(result, tuple) and result else getattr(result, "observation", result)

    async def use_tool(self, name: str, arguments: dict[str, Any], offered: Sequence[str]) -> ToolResult:
        """A failure is a result too, since the model is to learn from it."""
        if name not in offered:
            return ToolResult(f"Error: there is no tool named {name}. The tools are {', '.join(offered)}.", True)
        tool = self.kind.tools.get(name) or getattr(self.instance, name)
        try:
            return ToolResult(await self.thread.call(tool, self.kind.seconds, **arguments))
        except CallFailed as failure:
            if failure.error is None:
                return ToolResult(f"Error: {name} did not answer within {self.kind.seconds:g} seconds.", True)
            return ToolResult(f"Error: {type(failure.error).__name__}: {message_of(failure.error)}", True)

    async def step(self, text: str) -> Step:
        result = await self._call("step", self.instance.step, self.kind.seconds, text)
        match result:
            case (observation, reward, is_done) | (observation, reward, is_done, _):  # the second is ms-swift's
                pass
            case (observation, reward, has_ended, was_cut, _):  # Gymnasium's
                is_done = has_ended or was_cut
            case {"observations": observation, "reward": reward, "done": is_done}:  # SkyRL's
                pass
            case object(observation=observation, reward=reward, done=is_done):  # OpenEnv's
                pass
            case _:
                raise EnvironmentFailure(
                    f"step returned {result!r:.60}, and not (observation, reward, done). If it is a tool, rename it"
                )
        if is_done not in (True, False):
            raise EnvironmentFailure(f"step returned {is_done!r:.40} where it is to say whether the episode is done")
        return Step(observation, _as_reward(reward, "step"), bool(is_done))

    async def final_reward(self) -> float | None:
        if not hasattr(self.instance, "get_reward"):
            return None
        return _as_reward(await self._call("get_reward", self.instance.get_reward, self.kind.seconds), "get_reward")

    async def release(self, can_be_reused: bool) -> None:
        """Close it, or keep it for another episode, as TRL does, if nothing says that it serves only one."""
        if _can_be_closed(self.instance):
            await self._call("close", self.instance.close, self.kind.seconds)
        elif can_be_reused and not (self.kind.has_step or self.thread.has_hung):
            self.kind.idle.append(self)

    async def _call(self, name: str, function: Tool, seconds: float | None, /, *arguments: Any, **named: Any) -> Any:
        try:
            return await self.thread.call(function, seconds, *arguments, **named)
        except CallFailed as failure:
            if failure.error is None:
                raise EnvironmentFailure(f"{name} took longer than rollout.tool_timeout, {seconds:g} seconds") from None
            raise EnvironmentFailure(f"{name} raised {plugins.describe(failure.error)}") from None


def _as_reward(value: Any, source: str) -> float | None:
    number = None if isinstance(value, str) else as_number(value)
    if value is not None and (number is None or not math.isfinite(number)):
        raise EnvironmentFailure(f"{source} gave the reward {value!r:.40}, which is no finite number")
    return number


class EnvironmentKind:
    """What one factory makes, with the tools that the model is offered there. Without a factory it has only tools."""

    def __init__(self, factory: Factory | None, tools: Sequence[Tool], seconds: float) -> None:
        self.factory = factory
        self.seconds = seconds
        self.idle: collections.deque[Environment] = collections.deque()

        first = Environment(self)
        try:
            result_of(event_loop.start(first.create()))
        except EnvironmentFailure as problem:
            raise InputError(f"environment: {problem}. It is called without arguments.") from None
        instance = first.instance
        if factory is not None and not callable(getattr(instance, "reset", None)):
            raise InputError(f"environment: {type(instance).__name__} has no method reset(self, **row). Add one.")
        self.has_step = hasattr(instance, "step")
        self.gives_rewards = self.has_step or hasattr(instance, "get_reward")
        self.resets_side_by_side = inspect.iscoroutinefunction(getattr(instance, "reset", None))

        methods = [] if self.has_step or factory is None else _public_methods(instance)
        self.schemas = [tool_schema(tool) for tool in (*tools, *methods)]
        names = [one["function"]["name"] for one in self.schemas]
        self.tools = dict(zip(names, tools, strict=False))  # the methods are each instance's own
        for name in {name for name in names if names.count(name) > 1}:
            raise InputError(f"tools: two are named {name}. Rename one.")
        with contextlib.suppress(EnvironmentFailure):  # it may not expect to be closed before its first reset
            result_of(event_loop.start(first.release(can_be_reused=True)))

    def take(self) -> Environment:
        return self.idle.pop() if self.idle else Environment(self)


def _public_methods(instance: Any) -> list[Tool]:
    names = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction)]  # properties do not run
    not_tools = (*_NOT_TOOLS, *(["close"] if _can_be_closed(instance) else []))
    return [getattr(instance, name) for name in names if not name.startswith("_") and name not in not_tools]


def _can_be_closed(instance: Any) -> bool:
    """A `close` that needs arguments, such as a door, is a tool."""
    try:
        inspect.signature(instance.close).bind()
    except (AttributeError, TypeError):
        return False
    return True


def tool_schema(tool: Tool) -> dict[str, Any]:
    """A tool that is made while the program runs, as from an MCP server's list, may bring its own `json_schema`."""
    if own := getattr(tool, "json_schema", None):
        return {"type": "function", "function": json.loads(json.dumps(own))}
    try:
        return get_json_schema(tool)
    except (DocstringParsingException, TypeHintParsingException, TypeError, ValueError, NameError) as error:
        raise InputError(
            f"The tool {plugins.name_of(tool)} cannot be described to the model: {first_line(error).rstrip('.')}. Give "
            'each argument a type, and a line under "Args:" in the docstring. A method that is no tool starts with _.'
        ) from None


class Harness:
    """A run's tools and environments, with the limits on their episodes. It knows nothing of the model."""

    def __init__(
        self,
        tools: Sequence[Tool],
        environment: Factory | Mapping[str, Factory] | None,
        config: schema.Config | schema.SampleConfig,
    ) -> None:
        self.limits = config.rollout
        self.data = config.data  # it says how media are decoded
        self.response_template = config.model.response_template
        self.has_environment = environment is not None
        self.on_observation: Callable[[list[Message]], None] = lambda messages: None  # for whoever watches
        factories: Mapping[Any, Any] = environment if isinstance(environment, Mapping) else {None: environment}
        seconds = config.rollout.tool_timeout
        self.kinds = {name: EnvironmentKind(factory, tools, seconds) for name, factory in factories.items()}
        self.gives_rewards = any(kind.gives_rewards for kind in self.kinds.values())

    def kind_for(self, row: Row) -> EnvironmentKind:
        if None in self.kinds:
            return self.kinds[None]
        name = lookup(row.example.columns, _CHOOSING_COLUMN)
        if not isinstance(name, str) or name not in self.kinds:
            fix = nearest(str(name), self.kinds)
            raise InputError(
                f'{row.place}: the column "{_CHOOSING_COLUMN}" has {name!r:.40}, an unknown environment. {fix}'
            )
        return self.kinds[name]

    def columns_for(self, row: Row) -> dict[str, Any]:
        columns = row.example.columns
        return {name: value for name, value in columns.items() if None in self.kinds or name != _CHOOSING_COLUMN}

    def schemas_for(self, row: Row) -> list[Any] | None:
        """A row that lists tools is offered only those."""
        schemas = {one["function"]["name"]: one for one in self.kind_for(row).schemas}
        listed = [str(tool.get("function", tool).get("name")) for tool in row.example.tools or ()]
        if not schemas:  # its calls are then for the environment's `step` to read
            return row.example.tools
        for name in set(listed) - schemas.keys():
            raise InputError(
                f"{row.place}: the row lists the tool {name}, which the run does not have. Add it to tools, or set "
                "data.columns.tools=null."
            )
        return [schemas[name] for name in listed or schemas]
