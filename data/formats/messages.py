"""Text and chats, in the forms that data sets use, as lists of `Message`."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from forktune.data.errors import BadRow
from forktune.data.example import Message, text_message

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation", "function"), "tool"),
}
_MEDIA_PARTS = {"image": "image", "image_url": "image", "audio": "audio", "audio_url": "audio"}
_PART_TYPES = "text, image, audio, reasoning or tool_call"
_SERIALISED_CHAT = re.compile(
    r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:.*["'](role|from|content|value)["']\s*:""", re.S
)
_TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")


def to_messages(value: Any, role: str, column: str) -> list[Message]:
    """Read a string as one turn of `role`, or a message, a list of them or an hh-rlhf transcript as itself."""
    if isinstance(value, int) and not isinstance(value, bool):
        value = str(value)
    if isinstance(value, str) and _SERIALISED_CHAT.match(value):  # as in a CSV cell
        value = parse_json(value, column)
    if isinstance(value, str):
        return _transcript(value) if value.startswith("\n\nHuman:") else [text_message(role, value)]
    if isinstance(value, Mapping):
        value = [value]
    if not isinstance(value, list | tuple):
        raise BadRow(f'"{column}" must be text or a list of messages, not {value!r:.40}. Put text in quotes.')
    return [_message(item, column) for item in value]


def is_chat(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple) or bool(_SERIALISED_CHAT.match(str(value)))


def parse_json(text: str, column: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise BadRow(f'"{column}" holds a list or object that is not valid JSON. Write it with json.dumps.') from None


def _transcript(text: str) -> list[Message]:
    _, *pieces = _TRANSCRIPT_TURN.split(text)
    speakers, texts = pieces[::2], pieces[1::2]
    return [text_message(_ROLES[speaker.lower()], said) for speaker, said in zip(speakers, texts, strict=True)]


def _message(item: Any, column: str) -> Message:
    # Tables fill the keys that only other rows have with null.
    given = {key: value for key, value in item.items() if value is not None} if isinstance(item, Mapping) else {}
    speaker = str(given.pop("role", None) or given.pop("from", "")).strip().lower()
    if speaker not in _ROLES:
        raise BadRow(f'each message in "{column}" needs a role of system, user, assistant or tool; found {item!r:.60}.')
    content = given.pop("content") if "content" in given else given.pop("value", None)
    if speaker == "function_call" and isinstance(content, str):
        calls = parse_json(content, column)
        given["tool_calls"] = [{"function": call} for call in (calls if isinstance(calls, list) else [calls])]
        content = None
    calls = given.pop("tool_calls", None) or []
    if content is None and not calls:
        raise BadRow(f'a message in "{column}" has no content. Give it text, which may be empty.')

    parts = []
    given_parts: Sequence[Any] = content if isinstance(content, list | tuple) else [content or ""]
    for part in given_parts:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind in ("reasoning", "thinking"):  # templates take these two kinds beside the content
            given["reasoning_content"] = given.get("reasoning_content", "") + _text_in(part, kind, column)
        elif kind == "tool_call":
            call = part.get("value") or part.get("tool_call")
            calls = [*calls, parse_json(call, column) if isinstance(call, str) else call]
        else:
            parts.append(_part(part, column))
    if calls:
        given["tool_calls"] = [_tool_call(call, column) for call in calls]
    return {**given, "role": _ROLES[speaker], "content": parts or [{"type": "text", "text": ""}]}


def _tool_call(call: Any, column: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not function.get("name"):
        raise BadRow(f'a tool call in "{column}" needs a function with a name and arguments.')
    arguments = function.get("arguments") or {}
    # OpenAI stores the arguments as JSON text; chat templates expect an object.
    arguments = parse_json(arguments, column) if isinstance(arguments, str) else arguments
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _part(part: Any, column: str) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    kind = str(part.get("type")) if isinstance(part, Mapping) else ""
    if kind == "text":
        return {"type": "text", "text": _text_in(part, kind, column)}
    if kind in _MEDIA_PARTS:
        inline = next((part[key] for key in (kind, "value", "path", "url") if part.get(key) is not None), None)
        inline = inline.get("url", inline) if isinstance(inline, Mapping) else inline
        return {"type": _MEDIA_PARTS[kind]} | ({} if inline is None else {"source": inline})
    raise BadRow(f'content in "{column}" must be text, or parts of type {_PART_TYPES}; found {part!r:.60}.')


def _text_in(part: Mapping[str, Any], kind: str, column: str) -> str:
    text = next((part[key] for key in (kind, "text", "value") if part.get(key) is not None), None)
    if not isinstance(text, str):
        raise BadRow(f'a part of type {kind} in "{column}" needs its text; found {part!r:.60}.')
    return text
