"""Text and chats, in the forms that data sets use, as lists of `Message`.

Each key of a message, of a part and of a tool call is read, known to be harmless, or noted as unknown.
"""

import contextlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from forktune.data.column_names import is_empty, normalise
from forktune.data.errors import BadRow
from forktune.data.example import REASONING_KEYS, Message, text_message
from forktune.data.formats import marks
from forktune.data.formats.json_text import parse_json
from forktune.data.formats.media_values import items_of
from forktune.data.formats.tool_calls import ARGUMENT_KEYS
from forktune.data.media.modalities import MODALITIES

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation", "function"), "tool"),
}
_MEDIA_PARTS = {name: kind for kind in MODALITIES for name in (kind, f"{kind}_url")} | {"input_audio": "audio"}
_PART_TYPES = "text, image, audio, video, reasoning or tool_call"
_KEYS_FOR_TEMPLATES = ("name", "tool_call_id", *REASONING_KEYS)
# What logs and published data sets record of a message, and no model is shown.
_HARMLESS_KEY = re.compile(
    r"(.*_)?(id|uuid|identifier|timestamp|time|at|date|index|idx|tokens)|created|turn|lang|language|source|model|author"
    r"|finish_reason|stop_reason|usage|logprobs|token_count|annotations|metadata|cache_control|detail|mime_type"
    r"|country|state|hashed_ip|header|redacted|toxic"
)
_STRETCH_OF_CLIP = re.compile(r"(start|begin|end)_time")  # these are not harmless
_SERIALISED_CHAT = re.compile(
    r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:.*["'](role|from|content|value)["']\s*:""", re.S
)
_TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")


class MessageReader:
    def __init__(
        self, in_cells: bool = False, ignored: Collection[str] = (), template_words: Collection[str] = ()
    ) -> None:
        """`in_cells` says that the file can hold a chat only as JSON text."""
        self._in_cells = in_cells
        self._ignored = ignored
        self._template_words = template_words
        self.unknown_keys: dict[str, None] = {}  # a set, in order

    def read(self, value: Any, role: str, column: str) -> list[Message]:
        """Read a string as one turn of `role`, or a message, a list of them or an hh-rlhf transcript as itself."""
        if isinstance(value, int) and not isinstance(value, bool):
            value = str(value)
        if isinstance(value, str):
            value = self.unserialised(value, column)
        if isinstance(value, str):
            return _transcript(value) if value.startswith("\n\nHuman:") else [text_message(role, value)]
        if isinstance(value, Mapping):
            value = [value]
        if not isinstance(value, list | tuple):
            raise BadRow(f'"{column}" must be text or a list of messages, not {value!r:.40}. Put text in quotes.')
        messages: list[Message] = []
        joins_previous = False
        for item in value:
            message = self._message(item, column)
            # NeMo gives each clip a turn of its own, beside that of the speaker's text.
            is_media_turn = str(item.get("type")) in _MEDIA_PARTS
            if (is_media_turn or joins_previous) and messages and messages[-1]["role"] == message["role"]:
                messages[-1]["content"] += message["content"]
            else:
                messages.append(message)
            joins_previous = is_media_turn
        return messages

    def unserialised(self, text: str, column: str) -> Any:
        """Return the chat that a cell holds as JSON. Where a file could have held the chat itself, text stays text."""
        if not text.lstrip().startswith(("[", "{")):
            return text
        may_be_json = self._in_cells or column == "messages"
        if may_be_json and _SERIALISED_CHAT.match(text):
            return parse_json(text, column)
        value = None
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(text)
        if may_be_json and is_chat([value] if isinstance(value, dict) else value):
            return parse_json(text, column)
        if is_chat(value):
            raise BadRow(
                f'"{column}" is a string that holds a chat as JSON. If it is a chat, store the list itself, or parse '
                'it in data.map. If it is meant as text, give it as [{"role": ..., "content": THE_STRING}].'
            )
        return text

    def _message(self, item: Any, column: str) -> Message:
        given = self._filled(item) if isinstance(item, Mapping) else {}
        speaker = str(given.pop("role", None) or given.pop("from", "")).strip().lower()
        if speaker not in _ROLES:
            raise BadRow(
                f'each message in "{column}" needs a role of system, user, assistant or tool; found {item!r:.60}.'
            )
        content = given.pop("content") if "content" in given else given.pop("value", None)
        calls = given.pop("tool_calls", None) or given.pop("function_call", None) or []
        if speaker == "function_call" and isinstance(content, str):
            calls, content = content, None
        calls = parse_json(calls, column) if isinstance(calls, str) else calls
        calls = list(calls) if isinstance(calls, list | tuple) else [calls]
        if content is None and not calls:
            raise BadRow(f'a message in "{column}" has no content. Give it text, which may be empty.')
        if given.get("type") in ("text", "message", *_MEDIA_PARTS) and (kind := given.pop("type")) in _MEDIA_PARTS:
            content = [{"type": kind, "value": content}]

        parts = []
        given_parts: Sequence[Any] = (
            content if isinstance(content, list | tuple) else ["" if content is None else content]
        )
        for part in given_parts:
            part = self._filled(part) if isinstance(part, Mapping) else part
            kind = part.get("type") if isinstance(part, dict) else None
            if kind in ("reasoning", "thinking"):  # templates take these two kinds beside the content
                given["reasoning_content"] = f"{given.get('reasoning_content') or ''}{self._text_in(part, column)}"
            elif kind == "tool_call":
                call = part.get("value") or part.get("tool_call")
                calls.append(parse_json(call, column) if isinstance(call, str) else call)
            else:
                parts.append(self._part(part, column))
        for kind in MODALITIES:
            for key in given.keys() & {kind, f"{kind}s"}:
                parts = _with_media(parts, kind, given.pop(key))

        message: Message = {"role": _ROLES[speaker], "content": parts or [{"type": "text", "text": ""}]}
        if calls:
            message["tool_calls"] = [self._tool_call(call, column) for call in calls]
        return self._other_keys(given, message["role"]) | message if given else message

    def _other_keys(self, given: dict[str, Any], role: str) -> dict[str, Any]:
        """Return those that go on with the message: one weight for all its marks, and what the template may read."""
        marked = {name: given.pop(name) for name in marks.MARKS if name in given}
        weight = (
            marks.weight_of({name: mark for name, mark in marked.items() if mark != ""}) if role == "assistant" else 1
        )
        kept = {key: given.pop(key) for key in list(given) if key in _KEYS_FOR_TEMPLATES or key in self._template_words}
        self._account_for(given)
        return kept if weight == 1 else kept | {"weight": weight}

    def _filled(self, item: Mapping[str, Any]) -> dict[str, Any]:
        """Tables fill the keys that only other rows have with null."""
        return {key: value for key, value in item.items() if value is not None and normalise(key) not in self._ignored}

    def _account_for(self, rest: Mapping[str, Any], read: Collection[str] = ()) -> None:
        for key, value in rest.items():
            name = normalise(key)
            is_harmless = _HARMLESS_KEY.fullmatch(name) and not _STRETCH_OF_CLIP.fullmatch(name)
            if not (key in read or is_empty(value) or is_harmless):
                self.unknown_keys[name] = None

    def _tool_call(self, call: Any, column: str) -> dict[str, Any]:
        function = call.get("function") or call if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not function.get("name"):
            raise BadRow(f'a tool call in "{column}" needs a function with a name and arguments.')
        key = next((key for key in ARGUMENT_KEYS if function.get(key)), "arguments")
        self._account_for(self._filled(call) | self._filled(function), ("type", "function", "name", key))
        arguments = function.get(key) or {}
        # OpenAI stores the arguments as JSON text; chat templates expect an object.
        arguments = parse_json(arguments, column) if isinstance(arguments, str) else arguments
        identity = {"id": call["id"]} if call.get("id") else {}
        return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}

    def _part(self, part: Any, column: str) -> dict[str, Any]:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        kind = str(part.get("type")) if isinstance(part, Mapping) else ""
        if kind == "text":
            return {"type": "text", "text": self._text_in(part, column)}
        if kind not in _MEDIA_PARTS:
            raise BadRow(f'content in "{column}" must be text, or parts of type {_PART_TYPES}; found {part!r:.60}.')
        kind = _MEDIA_PARTS[kind]
        keys = (kind, f"{kind}_url", f"input_{kind}", "value", "path", "url")
        self._account_for(part, ("type", *keys))
        inline = next((part[key] for key in keys if key in part), None)
        inline = inline.get("url") or inline.get("data") or inline if isinstance(inline, Mapping) else inline
        return {"type": kind} | ({} if inline is None else {"source": inline})

    def _text_in(self, part: Mapping[str, Any], column: str) -> str:
        key = next((key for key in (part["type"], "text", "value") if key in part), "text")
        if not isinstance(part.get(key), str):
            raise BadRow(f'a part of type {part["type"]} in "{column}" needs its text; found {part!r:.60}.')
        self._account_for(part, ("type", key, "signature"))
        return part[key]


def to_messages(value: Any, role: str, column: str) -> list[Message]:
    return MessageReader().read(value, role, column)


def is_chat(value: Any) -> bool:
    def is_message(item: Any) -> bool:
        return isinstance(item, Mapping) and str(item.get("role") or item.get("from")).strip().lower() in _ROLES

    return isinstance(value, list | tuple) and bool(value) and all(map(is_message, value))


def _transcript(text: str) -> list[Message]:
    _, *pieces = _TRANSCRIPT_TURN.split(text)
    speakers, texts = pieces[::2], pieces[1::2]
    return [text_message(_ROLES[speaker.lower()], said) for speaker, said in zip(speakers, texts, strict=True)]


def _with_media(parts: list[dict[str, Any]], kind: str, value: Any) -> list[dict[str, Any]]:
    """Put a message's own media at its placeholders, or else before its text."""
    sources = [] if is_empty(value) else items_of(value, kind)
    placed = []
    for part in parts:
        if part["type"] != "text":
            placed.append(part | {"source": sources.pop(0)} if part == {"type": kind} and sources else part)
            continue
        first, *others = part["text"].split(f"<{kind}>", len(sources))
        placed.append({"type": "text", "text": first})
        for text in others:
            placed += [{"type": kind, "source": sources.pop(0)}, {"type": "text", "text": text}]
    return [{"type": kind, "source": source} for source in sources] + [
        part for part in placed if part.get("text") != ""
    ]
