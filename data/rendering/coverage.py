"""Finding the dialect in which a template writes every part of a chat, or else the part that it leaves out.

Each part is replaced by a marker, and the markers are looked for in what the template renders. So the check does not
depend on how a template escapes or trims text, and chats of the same shape share one result.
"""

import contextlib
import json
import re
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from forktune.data.errors import BadRow, first_line
from forktune.data.example import REASONING_KEYS, Candidate, Example, Message, ScoredTurn
from forktune.data.rendering import windows
from forktune.data.rendering.template import DIALECTS, TEMPLATE_ERRORS, ChatTemplate, Dialect

_REMEMBERED_SHAPES = 1024
_MARKER = re.compile(r"ForktunePart\d+X")
# A template that expects a string, and is given a list of parts, prints the list itself.
_PRINTED_PART = re.compile(r"""["']text["']: ?["'](ForktunePart\d+X)""")
_ROLE_TEXTS = {
    "system": "the system prompt",
    "user": "the user's text",
    "assistant": "the assistant's text",
    "tool": "the tool's result",
}
_REASONING_FIX = (
    "If it has a switch for thinking, set that in model.chat_template_kwargs. Otherwise write the reasoning in the "
    "text, as <think>...</think>, remove it, or set model.chat_template."
)
WITH_TOOLS_FIX = "Set model.chat_template=with_tools, which adds them to the model's own template."
_TOOLS_FIX = (
    f"{WITH_TOOLS_FIX} To train without tools, set data.columns.tools=null, and "
    "data.on_bad_row=skip to leave out the chats that call one."
)
_FIX = "Remove that part, or give a model.chat_template that writes it."


class Coverage(NamedTuple):
    dialect: Dialect
    drops_earlier_reasoning: bool  # which the template does at inference too, so it is no fault


class _Part(NamedTuple):
    name: str  # for the user
    fix: str = _FIX
    may_leave_history: bool = False  # an assistant's text or reasoning


class CoverageCheck:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._by_shape: dict[Hashable, Coverage | str] = {}

    def __call__(self, example: Example) -> Coverage:
        """Raise `BadRow` where something that the user wrote would not reach the model."""
        shape = _shape(example)
        result = self._by_shape.get(shape)
        if result is None:
            if len(self._by_shape) >= _REMEMBERED_SHAPES:
                self._by_shape.clear()
            parts: list[_Part] = []
            marked = _marked_example(example, parts)
            result = self._through_windows(marked, parts) or self._turn_by_turn(marked, parts)
            self._by_shape[shape] = result
        if isinstance(result, str):
            raise BadRow(result)
        return result

    def _through_windows(self, marked: Example, parts: list[_Part]) -> Coverage | None:
        """Pass a long chat if nothing at all is missing from its first turn, its last, or any window between."""
        if all(len(candidate.scored) < windows.FEWEST_TURNS for candidate in marked.candidates):
            return None
        candidates = range(len(marked.candidates))
        real = [windows.real_turn(marked, index, number) for index in candidates for number in (0, -1)]
        windowed = [turn for index in candidates for turn in windows.windowed_turns(marked, index)]
        for dialect in DIALECTS:
            try:
                lost, dropped = self._missing_parts(marked, real, dialect, parts)
            except TEMPLATE_ERRORS:
                continue
            if lost:
                continue
            # Only a real turn rules a dialect out. A window that fails may be at fault itself.
            with contextlib.suppress(*TEMPLATE_ERRORS):
                if not (dropped or any(self._missing_parts(marked, windowed, dialect, parts))):
                    return Coverage(dialect, drops_earlier_reasoning=False)
            break
        return None

    def _turn_by_turn(self, marked: Example, parts: list[_Part]) -> Coverage | str:
        """Return any problem as text, which can be kept for the other chats of this shape."""
        turns = list(marked.scored_turns())
        refusals = []
        losses = []
        for dialect in DIALECTS:
            try:
                lost, dropped = self._missing_parts(marked, turns, dialect, parts)
            except TEMPLATE_ERRORS as error:
                refusals.append(first_line(error))
                continue
            if not lost:
                return Coverage(dialect, drops_earlier_reasoning=dropped)
            losses.append(lost)
        if not losses:
            return f"the chat template refuses this chat ({refusals[0]}). Change the row, or set model.chat_template."
        lost = min(losses, key=len)
        names = " and ".join(dict.fromkeys(part.name for part in lost))
        return f"the chat template leaves out {names}. {lost[0].fix}"

    def _missing_parts(
        self, marked: Example, turns: list[ScoredTurn], dialect: Dialect, parts: list[_Part]
    ) -> tuple[list[_Part], bool]:
        """Return the parts that never reach the model, and whether some only drop out once their turn is history."""

        def rendered(messages: list[Message], generation_prompt: bool = False) -> set[str]:
            text = self._template.render(messages, marked.tools, dialect, generation_prompt)
            return set(_MARKER.findall(text)) - set(_PRINTED_PART.findall(text))

        def part_of(marker: str) -> _Part:
            return parts[int(marker.removeprefix("ForktunePart").removesuffix("X"))]

        lost: list[str] = []
        dropped = False
        for context in [turn.context for turn in turns] or [marked.prompt]:
            in_prompt = rendered(context, generation_prompt=True)
            lost += [marker for marker in _markers(marked.tools) if marker not in in_prompt]
            for index, message in enumerate(context):
                for marker in _markers(message):
                    if marker in in_prompt:
                        continue
                    if part_of(marker).may_leave_history and marker in rendered(context[: index + 1]):
                        dropped = True
                    else:
                        lost.append(marker)
        for turn in turns:
            in_turn = rendered([*turn.context, turn.message])
            lost += [marker for marker in _markers(turn.message) if marker not in in_turn]
        return [part_of(marker) for marker in dict.fromkeys(lost)], dropped


def _shape(example: Example) -> Hashable:
    """Return all of an example that marking leaves."""
    candidates = [(_shapes(candidate.messages), *candidate.scored) for candidate in example.candidates]
    return _shapes(example.prompt), repr(example.tools), *candidates


def _shapes(messages: Iterable[Message]) -> Hashable:
    shapes = []
    for message in messages:
        content = [None if _is_marked(part) else repr(part) for part in message["content"]]
        others = None
        if len(message) > 2:
            others = repr({**_marked(message, 0, []), "content": None, "weight": None})
        shapes.append((message["role"], others, *content))
    return tuple(shapes)


def _is_marked(part: dict[str, Any]) -> bool:
    return part["type"] == "text" and bool(part["text"].strip())


def _markers(value: Any) -> list[str]:
    return _MARKER.findall(json.dumps(value, default=str))


def _new_marker(part: _Part, parts: list[_Part]) -> str:
    parts.append(part)
    return f"ForktunePart{len(parts) - 1}X"


def _marked_example(example: Example, parts: list[_Part]) -> Example:
    prompt = [_marked(message, number, parts) for number, message in enumerate(example.prompt, 1)]
    candidates = []
    for candidate in example.candidates:
        numbered = enumerate(candidate.messages, len(prompt) + 1)
        candidates.append(
            Candidate([_marked(message, number, parts) for number, message in numbered], candidate.scored)
        )
    tools = [_marked_tool(tool, parts) for tool in example.tools] if example.tools else None
    return Example(prompt, candidates, tools)


def _marked(message: Message, number: int, parts: list[_Part]) -> Message:
    role = message["role"]
    place = f"in message {number}"
    marked = {**message, "content": []}
    for part in message["content"]:
        if _is_marked(part):
            named = _Part(f"{_ROLE_TEXTS[role]} {place}", may_leave_history=role == "assistant")
            part = {"type": "text", "text": _new_marker(named, parts)}
        marked["content"].append(part)

    reasoning_keys = [key for key in REASONING_KEYS if str(message.get(key) or "").strip()]
    if reasoning_keys:
        marker = _new_marker(_Part(f"the reasoning {place}", _REASONING_FIX, may_leave_history=True), parts)
        marked |= dict.fromkeys(reasoning_keys, marker)

    if "tool_calls" in message:
        marked["tool_calls"] = []
        for call_number, call in enumerate(message["tool_calls"], 1):
            called = _Part(f"tool call {call_number} {place}")
            function = {"name": _new_marker(called, parts), "arguments": {"value": _new_marker(called, parts)}}
            marked["tool_calls"].append({**call, "function": function})
    return marked


def _marked_tool(tool: dict[str, Any], parts: list[_Part]) -> dict[str, Any]:
    """Only its name is marked. The rest stays, since templates depend on a schema's details."""
    marker = _new_marker(_Part("the tools", _TOOLS_FIX), parts)
    if isinstance(tool.get("function"), dict):
        return {**tool, "function": {**tool["function"], "name": marker}}
    return {**tool, "name": marker}
