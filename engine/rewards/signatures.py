"""The two ways in which a user's reward is called, ours and TRL's, and the arguments of each."""

import copy
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from forktune.data.column_names import lookup, normalise
from forktune.data.errors import InputError
from forktune.data.example import Message, text_of
from forktune.data.media.decoding import Decoded
from forktune.data.media.modalities import MODALITIES
from forktune.engine.config import plugins
from forktune.engine.rewards.base import RewardContext, RewardInput

_OURS = ("prompts", "responses", "rows")
_TRL_MARKS = {"completions", "completion_ids"}
_TRL_MEDIA = {name for kind in MODALITIES for name in (kind, f"{kind}s")}
_TRL_LOGGERS = ("log_extra", "log_metric")
_TRL_BESIDE_COLUMNS = {"prompts", "trainer_state", *_TRL_MARKS, *_TRL_LOGGERS}


class RewardFunction:
    """A user's function, whose signature has been checked."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name = plugins.name_of(function)
        signature = inspect.signature(function)
        parameters = signature.parameters.values()
        named = [one for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
        self._declared = {parameter.name for parameter in named}
        self._required = {parameter.name for parameter in named if parameter.default is parameter.empty}
        self._takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self._expected_columns: set[str] = set()
        self._is_for_trl = bool(self._declared & _TRL_MARKS) and "responses" not in self._declared
        try:
            signature.bind(**dict.fromkeys(self._required if self._is_for_trl else filter(self._takes, _OURS)))
        except TypeError as error:
            raise InputError(
                f"The reward {self.name} is called with prompts, responses and rows, but is {error}. "
                "One that declares completions is called as TRL calls it, with each column under its own name."
            ) from None

    @property
    def required_columns(self) -> list[str]:
        return sorted(self._required - _TRL_BESIDE_COLUMNS - _TRL_MEDIA) if self._is_for_trl else []

    def expect_columns(self, names: Iterable[str]) -> None:
        """Its `**kwargs` will have these, even for a batch in which no row does."""
        self._expected_columns |= set(names) - _TRL_BESIDE_COLUMNS - _TRL_MEDIA - self._declared

    def arguments(self, groups: Sequence[RewardInput], context: RewardContext) -> dict[str, Any]:
        """Return its keywords. Each list has an entry for each response."""
        wants_media = any(map(self._takes, _TRL_MEDIA if self._is_for_trl else ["rows"]))
        by_response = []
        for group in groups:
            media = context.renderer.media_of(group.row) if wants_media else {}
            by_response += self._for_trl(group, media) if self._is_for_trl else _ours(group, media)
        names = dict.fromkeys(name for values in by_response for name in values)
        arguments: dict[str, Any] = {name: [values.get(name) for values in by_response] for name in names}
        if self._is_for_trl:
            absent = self._expected_columns - set(map(normalise, names))
            arguments |= {name: [None] * len(by_response) for name in sorted(absent)}
            arguments |= self._trl_helpers(context)
        return {name: value for name, value in arguments.items() if self._takes(name)}

    def _takes(self, name: str) -> bool:
        return self._takes_any or name in self._declared

    def _for_trl(self, group: RewardInput, media: Decoded) -> list[dict[str, Any]]:
        example = group.example
        columns = {str(name): value for name, value in example.columns.items()}
        for name in self._declared - _TRL_BESIDE_COLUMNS:  # whatever its case, and None where this row lacks it
            value = lookup(example.columns, name)
            if value is not None or name in self._required:
                columns[name] = value
        for kind, items in media.items():
            columns |= {f"{kind}s": items, kind: items[0]}

        by_response = []
        for candidate, ids in zip(example.candidates, group.ids, strict=True):
            values = columns | {"completion_ids": list(ids)}
            if example.was_chat:
                values |= {"prompts": _as_given(example.prompt), "completions": _as_given(candidate.messages)}
            else:
                values |= {"prompts": text_of(example.prompt[-1]), "completions": candidate.text}
            by_response.append(values)
        return by_response

    def _trl_helpers(self, context: RewardContext) -> dict[str, Any]:
        def unrecorded(name: str, value: Any) -> None:
            message = f"The reward {self.name} logs {name}, but only a reward's own scores are recorded."
            context.warn_once(f"log {self.name}", message)

        optional = self._declared - self._required
        return {"trainer_state": context.state} | {name: unrecorded for name in _TRL_LOGGERS if name not in optional}


def _ours(group: RewardInput, media: Decoded) -> list[dict[str, Any]]:
    example = group.row.example
    columns = example.columns | {f"{kind}s": media.get(kind, []) for kind in MODALITIES}
    return [{"prompts": example.prompt_text, "responses": text, "rows": dict(columns)} for text in group.texts]


def _as_given(messages: list[Message]) -> list[Message]:
    """Return a copy in which a content that is only text is a string, as data sets have it."""
    copies = copy.deepcopy(messages)
    for message in copies:
        if all(part["type"] == "text" for part in message["content"]):
            message["content"] = text_of(message)
    return copies
