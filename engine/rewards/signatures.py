"""The two ways in which a user's reward is called, ours and TRL's, and the arguments of each."""

import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from forktune.data.column_names import lookup, normalise
from forktune.data.errors import InputError
from forktune.data.example import text_of, with_media
from forktune.data.media import modalities
from forktune.data.media.decoding import Decoded
from forktune.data.media.modalities import MODALITIES
from forktune.engine.config import plugins
from forktune.engine.rewards import verl
from forktune.engine.rewards.base import RewardContext, RewardInput

_OURS = ("prompts", "responses", "rows")
_TRL_MARKS = {"completions", "completion_ids"}
_OF_EPISODES = {"messages", "environments", "completion_mask"}
_ON_REQUEST = {*_OF_EPISODES, "image_sizes"}  # either kind of function may name these
_TRL_MEDIA = {name for kind in MODALITIES for name in (kind, f"{kind}s")}
_TRL_LOGGERS = ("log_extra", "log_metric")
_TRL_BESIDE_COLUMNS = {"prompts", "trainer_state", *_TRL_MARKS, *_TRL_LOGGERS, "environments", "completion_mask"}


class RewardFunction:
    """A user's function, whose signature has been checked."""

    def __init__(self, function: Callable[..., Any], arguments: Mapping[str, Any] | None = None) -> None:
        self.name = plugins.name_of(function)
        function = _with_arguments(function, arguments or {})
        self._needs_ground_truth = verl.needs_ground_truth(function)
        self.function = verl.as_ours(function) if verl.is_for_verl(function) else function
        self._given = set(arguments or ())
        signature = inspect.signature(self.function)
        parameters = signature.parameters.values()
        named = [one for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
        self._declared = {parameter.name for parameter in named}
        self._required = {parameter.name for parameter in named if parameter.default is parameter.empty}
        self._takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self._expected_columns: set[str] = set()
        marks = _TRL_MARKS if "rows" in self._declared else _TRL_MARKS | _OF_EPISODES
        self._is_for_trl = bool(self._declared & marks) and "responses" not in self._declared
        ours = [*filter(self._takes, _OURS), *self._declared & {*_ON_REQUEST, "completion_ids"}]
        try:
            signature.bind(**dict.fromkeys(self._required if self._is_for_trl else ours))
        except TypeError as error:
            raise InputError(
                f"The reward {self.name} is called with prompts, responses and rows, but is {error}. "
                "One that declares completions is called as TRL calls it, with each column under its own name."
            ) from None

    @property
    def required_columns(self) -> list[str]:
        if self._needs_ground_truth and "ground_truth" not in self._expected_columns:
            return ["reward_model"]
        return sorted(self._required - _TRL_BESIDE_COLUMNS - _TRL_MEDIA - _ON_REQUEST) if self._is_for_trl else []

    def expect_columns(self, names: Iterable[str]) -> None:
        """Its `**kwargs` will have these, even for a batch in which no row does."""
        self._expected_columns |= set(names) - _TRL_BESIDE_COLUMNS - _TRL_MEDIA - self._declared

    def arguments(self, groups: Sequence[RewardInput], context: RewardContext) -> dict[str, Any]:
        """Return its keywords. Each list has an entry for each response."""
        wants_media = any(map(self._takes, _TRL_MEDIA if self._is_for_trl else ["rows"]))
        by_response: list[dict[str, Any]] = []
        for group in groups:
            media = context.renderer.media_of(group.row) if wants_media else {}
            usual = self._for_trl(group, media, context) if self._is_for_trl else _ours(group, media)
            by_response += map(operator.or_, usual, self._on_request(group, context))
        names = dict.fromkeys(name for values in by_response for name in values)
        arguments: dict[str, Any] = {name: [values.get(name) for values in by_response] for name in names}
        if self._is_for_trl:
            absent = self._expected_columns - set(map(normalise, names))
            arguments |= {name: [None] * len(by_response) for name in sorted(absent)}
            arguments |= self._trl_helpers(context)
        return {name: value for name, value in arguments.items() if self._takes(name) and name not in self._given}

    def _takes(self, name: str) -> bool:
        return self._takes_any or name in self._declared

    def _on_request(self, group: RewardInput, context: RewardContext) -> list[dict[str, Any]]:
        """Return what a function gets only by naming it. TRL's `**kwargs` has the ids and the environments too."""
        has_environments = any(one.environment is not None for one in group.episodes or ())
        wanted = set(self._declared)
        if self._is_for_trl:
            wanted |= {"completion_ids", *(["environments"] if has_environments else [])}
            if group.episodes is None and lookup(group.row.example.columns, "messages") is not None:
                wanted.discard("messages")  # it means that column
            if lookup(group.row.example.columns, "image_sizes") is not None:
                wanted.discard("image_sizes")
        image_sizes = context.renderer.seen_sizes(group.row) if "image_sizes" in wanted else None
        by_response = [
            {
                "completion_ids": [token for shown, sampled in turns for token in shown + sampled],
                "completion_mask": [
                    on for shown, sampled in turns for on in [False] * len(shown) + [True] * len(sampled)
                ],
                "environments": None if group.episodes is None else group.episodes[number].environment,
                "image_sizes": image_sizes,
                "messages": _messages(group, number, context) if "messages" in wanted else None,
            }
            for number, turns in enumerate(group.turns)
        ]
        return [{name: value for name, value in values.items() if name in wanted} for values in by_response]

    def _for_trl(self, group: RewardInput, media: Decoded, context: RewardContext) -> list[dict[str, Any]]:
        example = group.example
        columns = {str(name): value for name, value in example.columns.items()}
        for name in self._declared - _TRL_BESIDE_COLUMNS:  # whatever its case, and None where this row lacks it
            value = lookup(example.columns, name)
            if value is not None or name in self._required:
                columns[name] = value
        for kind, items in media.items():
            columns |= {f"{kind}s": items, kind: items[0]}

        by_response = []
        for number, candidate in enumerate(example.candidates):
            if example.was_chat:
                values = {"prompts": with_media(example.prompt, {}), "completions": _messages(group, number, context)}
                by_response.append(columns | values)
            else:
                by_response.append(columns | {"prompts": text_of(example.prompt[-1]), "completions": candidate.text})
        return by_response

    def _trl_helpers(self, context: RewardContext) -> dict[str, Any]:
        def unrecorded(name: str, value: Any) -> None:
            message = f"The reward {self.name} logs {name}, but only a reward's own scores are recorded."
            context.warn_once(f"log {self.name}", message)

        optional = self._declared - self._required
        return {"trainer_state": context.state} | {name: unrecorded for name in _TRL_LOGGERS if name not in optional}


def _with_arguments(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Callable[..., Any]:
    """A class, or a function that takes nothing of a response, is called once with them, and makes the reward."""
    name = plugins.name_of(function)
    try:
        signature = inspect.signature(function)
        given = signature.bind_partial(**arguments).arguments
    except (TypeError, ValueError) as error:
        raise InputError(f"The reward {name} {error}. Fix its arguments.") from None
    parameters = signature.parameters.values()
    inputs = {*_OURS, *_TRL_MARKS, *_ON_REQUEST, verl.RESPONSE}
    is_reward = any(one.kind is one.VAR_KEYWORD or one.name in inputs for one in parameters)
    lacks_some = any(one.default is one.empty and one.name not in given for one in parameters)
    if (is_reward or lacks_some) and not inspect.isclass(function):
        return functools.partial(function, **arguments) if arguments else function
    try:
        made = function(**arguments)
    except (Exception, SystemExit) as error:  # the user's code may raise anything
        raise plugins.failure(f"The reward {name} could not be made from its arguments:", error) from error
    if not callable(made):
        raise InputError(f"The reward {name} takes no responses, and returns no function that does. Add `responses`.")
    return made


def _ours(group: RewardInput, media: Decoded) -> list[dict[str, Any]]:
    example = group.row.example
    columns = example.columns | {f"{kind}s": media.get(kind, []) for kind in MODALITIES}
    return [{"prompts": example.prompt_text, "responses": text, "rows": dict(columns)} for text in group.texts]


def _messages(group: RewardInput, number: int, context: RewardContext) -> list[dict[str, Any]]:
    """Return one response's turns, with its observations' media decoded in their parts."""
    if group.episodes is None:
        return with_media(group.example.candidates[number].messages, {})
    episode = group.episodes[number]
    return with_media(episode.messages, modalities.decode(episode.files, context.renderer.sampling_rate))
