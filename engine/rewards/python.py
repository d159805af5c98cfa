"""The user's own function, which may be async. `signatures.py` has what it is called with."""

import asyncio
import contextlib
import inspect
from collections.abc import Awaitable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from forktune.data.cache import Dependencies, file_digest
from forktune.engine import event_loop
from forktune.engine.config import plugins, reward_schema
from forktune.engine.config.plugins import FunctionName
from forktune.engine.rewards.base import Reward, RewardContext, RewardInput
from forktune.engine.rewards.signatures import RewardFunction

_SHOWN_PLACES = 8
_NEEDS_A_CHAT = (
    "A completion is a string where the row's prompt is one. To get messages, give the prompt as a list of messages, "
    "as with data.map."
)


def build(settings: reward_schema.PythonReward, loaded: RewardFunction, context: RewardContext) -> Reward:
    reward = Function(loaded, context)
    if settings.cache:  # only on request: the function may depend on far more than its file
        function = FunctionName.parse(settings.function)
        # Its file is not among the content, because a run goes on after the user has fixed the function.
        reward.dependencies = Dependencies().computed_with(
            function=(file_digest(function.path), function.name, settings.arguments),
            sampling_rate=context.renderer.sampling_rate,
        )
    return reward


class Function(Reward):
    def __init__(self, function: RewardFunction, context: RewardContext) -> None:
        self.function = function
        self.context = context

    def __call__(self, groups: Sequence[RewardInput]) -> Sequence[Any] | Future[Any]:
        if not groups:
            return []
        arguments = self.function.arguments(groups, self.context)
        with self._naming_failures(groups, asyncio.CancelledError):  # from an event loop of its own
            values = self.function.function(**arguments)
            if inspect.isawaitable(values):
                return event_loop.start(self._awaited(values, groups))
            return _as_list(values)  # here, since a generator's code runs only now

    async def _awaited(self, values: Awaitable[Any], groups: Sequence[RewardInput]) -> list[Any]:
        with self._naming_failures(groups):
            return _as_list(await values)

    @contextlib.contextmanager
    def _naming_failures(self, groups: Sequence[RewardInput], *more: type[BaseException]) -> Iterator[None]:
        failures: tuple[type[BaseException], ...] = (Exception, SystemExit, *more)  # the user's code may raise anything
        try:
            yield
        except failures as error:
            # It is not called again to find the row at fault, because each call may cost money.
            failure = plugins.failure(f"{_batch_name(groups)}: the reward {self.function.name} raised", error)
            if "string indices" in str(error) and not groups[0].row.example.was_chat:
                failure.add_note(_NEEDS_A_CHAT)
            raise failure from error


def _batch_name(groups: Sequence[RewardInput]) -> str:
    places = [group.row.place for group in groups]
    if len(places) == 1:
        return places[0]
    more = f"; and {len(places) - _SHOWN_PLACES} more" if len(places) > _SHOWN_PLACES else ""
    return f"In the batch of {'; '.join(places[:_SHOWN_PLACES])}{more}"


def _as_list(values: Any) -> list[Any]:
    """Take a list, an array or a tensor. Anything else counts as one value, which the caller's checks then name."""
    if isinstance(values, Mapping):  # named parts, each with a value for every response
        by_part = [_as_list(part) for part in values.values()]
        if len({len(part) for part in by_part}) == 1:
            return [dict(zip(values, parts, strict=True)) for parts in zip(*by_part, strict=True)]
    if hasattr(values, "tolist"):
        values = values.tolist()
    is_collection = hasattr(values, "__iter__") and not isinstance(values, str | Mapping)
    return list(values) if is_collection else [values]
