"""The tool calls in sampled ids, by transformers' `parse_response` and a format that is shown to fit the template."""

import ast
import contextlib
import json
from collections.abc import Iterator
from typing import Any

from forktune.data.call_formats import CALL_FORMATS, response_template
from forktune.data.errors import BadRow, InputError, SkipRow, first_line
from forktune.data.example import REASONING_KEYS, Message, text_message, text_of
from forktune.data.rendering.bridges import tool_call
from forktune.data.rendering.coverage import WITH_TOOLS_FIX
from forktune.data.rendering.renderer import Renderer
from forktune.data.rendering.tokens import CLOSE_REASONING

_ARGUMENTS = {"place": "Le Havre", "code": "7", "days": 7, "hours": [6, 18]}
_TYPES = {"place": "string", "code": "string", "days": "integer", "hours": "array"}
_PARAMETERS = {name: {"type": kind, "description": "?"} for name, kind in _TYPES.items()}
_SCHEMA = {"type": "object", "properties": _PARAMETERS, "required": list(_TYPES)}
_TOOL = {"type": "function", "function": {"name": "get_tide", "description": "?", "parameters": _SCHEMA}}
_PARSING_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class MalformedCall(Exception):
    """The model began a call, and it cannot be read."""


class CallParser:
    def __init__(self, renderer: Renderer, own_template: dict[str, Any] | None = None) -> None:
        """`own_template` is the user's. Raises `InputError` where no format reads back a known call."""
        self._tokenizer = renderer.tokenizer
        self._lock = renderer.lock
        expected = [tool_call(0, "get_tide", _ARGUMENTS)]
        try:
            example, written = renderer.stand_in(text_message("assistant", "") | {"tool_calls": expected}, [_TOOL])
            prompt = renderer.first_prompt(example).prompt
        except (BadRow, SkipRow) as refusal:
            if "tool" not in str(refusal):
                raise InputError(f"A tool call cannot be written: {refusal}") from None
            raise InputError(
                f"The model's chat template does not write tools and their calls. {WITH_TOOLS_FIX}"
            ) from None
        *ids, self.stop_id = written  # a call may end with a token of its own

        problem = "it gives another call"
        for template in self._candidates(own_template):
            self._template = template
            try:
                if self.parse(ids, prompt, [_TOOL]).get("tool_calls") == expected:
                    self._check_reads_reasoning(renderer)
                    return
            except MalformedCall as error:
                problem = str(error)
        call = renderer.text(ids, special=True)
        if own_template is not None:
            raise InputError(f"model.response_template cannot read the template's own call {call!r}: {problem}.")
        raise InputError(
            f"No known format reads the chat template's tool calls, such as {call!r}. Describe them in "
            f"model.response_template, as transformers' parse_response takes it. Or: {WITH_TOOLS_FIX}"
        )

    def _check_reads_reasoning(self, renderer: Renderer) -> None:
        """Reasoning that is taken for text would stay in later turns, from which the template may drop it."""
        answer = text_message("assistant", "Yes.") | {"reasoning_content": "Hence."}
        try:
            example, (*ids, _) = renderer.stand_in(answer)
        except (BadRow, SkipRow):  # the template has no place for it
            return
        text = text_of(self.parse(ids, renderer.first_prompt(example).prompt, None))
        if "Hence." in text and CLOSE_REASONING not in text:
            raise InputError(
                f"The reasoning in the chat template's {renderer.text(ids, special=True)!r} cannot be told from the "
                "answer. Describe it in model.response_template, as transformers' parse_response takes it."
            )

    def _candidates(self, own_template: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
        if own_template is not None:
            yield own_template
            return
        if published := getattr(self._tokenizer, "response_template", None):
            yield published
        yield from map(response_template, CALL_FORMATS.values())

    def parse(self, ids: list[int], context: list[int], tools: list[Any] | None, calls_before: int = 0) -> Message:
        """`ids` lack the stop token. Calls are numbered from `calls_before`. Raises `MalformedCall`."""
        if not ids:
            return text_message("assistant", "")
        try:
            with self._lock:
                parsed = self._tokenizer.parse_response(ids, self._template, prefix=context, tools=tools)
            functions = [call.get("function", call) for call in _flat(parsed.get("tool_calls", []))]
            calls = [_checked(number, function, tools) for number, function in enumerate(functions, calls_before)]
        except _PARSING_ERRORS as error:
            # transformers words a missing name or arguments for the author of the format.
            raise MalformedCall(
                "it needs a name and arguments"
                if isinstance(error, KeyError) or "placeholder" in str(error)
                else first_line(error).rstrip(".")
            ) from None
        message = text_message("assistant", str(parsed.get("content") or "").strip())
        if reasoning := next(filter(None, map(parsed.get, REASONING_KEYS)), None):
            message["reasoning_content"] = reasoning
        return message | ({"tool_calls": calls} if calls else {})


def _flat(calls: list[Any]) -> list[Any]:
    """A format that writes several calls as one list gives a list of lists."""
    return [call for one in calls for call in (one if isinstance(one, list) else [one])]


def _checked(number: int, function: dict[str, Any], tools: list[Any] | None) -> dict[str, Any]:
    name, arguments = function["name"], function["arguments"]
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("its name must be text, and its arguments an object")
    schemas = [tool.get("function", tool) for tool in tools or ()]
    parameters: Any = next((one.get("parameters") for one in schemas if one["name"] == name), None)
    declared = (parameters or {}).get("properties") or {}
    for key, value in arguments.items():
        # Some templates print a list as Python does, which transformers leaves as text.
        if isinstance(value, str) and declared.get(key, {}).get("type") in ("array", "object"):
            with contextlib.suppress(ValueError, SyntaxError):
                arguments[key] = ast.literal_eval(value)
    # The call goes to logs and to the tokenizer, which take no set and no half of a character.
    json.dumps([name, arguments], ensure_ascii=False).encode()
    return tool_call(number, name, arguments)
