"""The user's own function: `function(prompts=[str], responses=[str], rows=[dict])` returns a number for each."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from forktune.data.cache import Dependencies, file_digest
from forktune.data.errors import InputError
from forktune.data.rendering.renderer import Renderer
from forktune.engine.config import plugins, reward_schema
from forktune.engine.config.plugins import FunctionName
from forktune.engine.rewards.base import ResponseGroup, Reward, RewardContext

_ARGUMENTS = ("prompts", "responses", "rows")
_SHOWN_PLACES = 8


def build(settings: reward_schema.PythonReward, context: RewardContext) -> Reward:
    reward = Function(context.functions[settings.function], context.renderer)
    if settings.cache:  # only on request: the function may depend on far more than its file
        function = FunctionName.parse(settings.function)
        # Its file is not among the content, because a run goes on after the user has mended the function.
        reward.dependencies = Dependencies().computed_with(
            function=(file_digest(function.path), function.name), sampling_rate=context.renderer.sampling_rate
        )
    return reward


class Function(Reward):
    def __init__(self, function: Callable[..., Any], renderer: Renderer) -> None:
        self.function = function
        self.renderer = renderer
        self.name = plugins.name_of(function)
        signature = inspect.signature(function)
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        self.wanted = [name for name in _ARGUMENTS if takes_any or name in signature.parameters]
        try:
            signature.bind(**dict.fromkeys(self.wanted))
        except TypeError as error:
            raise InputError(
                f"The reward {self.name} is called with prompts, responses and rows, but is {error}."
            ) from None

    def __call__(self, groups: Sequence[ResponseGroup]) -> Sequence[Any]:
        if not groups:
            return []
        arguments: dict[str, list[Any]] = {name: [] for name in _ARGUMENTS}
        for group in groups:
            row, texts = group.row, group.texts
            decoded = self.renderer.media_of(row) if "rows" in self.wanted else {}
            columns = row.example.columns | {f"{kind}s": decoded.get(kind, []) for kind in ("image", "audio")}
            arguments["prompts"] += [row.example.prompt_text] * len(texts)
            arguments["responses"] += texts
            arguments["rows"] += [dict(columns) for _ in texts]
        try:
            values = self.function(**{name: arguments[name] for name in self.wanted})
            return _as_list(values)  # here, since a generator's code runs only now
        except (Exception, SystemExit) as error:  # the user's code may raise anything
            # It is not called again to find the row at fault, because each call may cost money.
            raise plugins.failure(f"{_batch_name(groups)}: the reward {self.name} raised", error) from error


def _batch_name(groups: Sequence[ResponseGroup]) -> str:
    places = [group.row.place for group in groups]
    if len(places) == 1:
        return places[0]
    more = f"; and {len(places) - _SHOWN_PLACES} more" if len(places) > _SHOWN_PLACES else ""
    return f"In the batch of {'; '.join(places[:_SHOWN_PLACES])}{more}"


def _as_list(values: Any) -> list[Any]:
    """Take a list, an array or a tensor. Anything else counts as one value, which the caller's checks then name."""
    if hasattr(values, "tolist"):
        values = values.tolist()
    is_collection = hasattr(values, "__iter__") and not isinstance(values, str | Mapping)
    return list(values) if is_collection else [values]
