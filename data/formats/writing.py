"""An example as a row again, in the usual columns, so that the reader makes the same prompt of it."""

import base64
import contextlib
import json
from collections.abc import Mapping
from typing import Any

from forktune.data.column_names import ROLES, known_names, normalise
from forktune.data.errors import BadRow
from forktune.data.example import Example, MediaFile, Message, parts_of, text_message, text_of, with_media
from forktune.data.formats.messages import to_messages

_PROMPT_ROLES = ("prompt", "messages", "system", "tools")
_MEDIA_ROLES = ("images", "audios", "videos", "corrupted_images", "corrupted_audios", "corrupted_videos")
# Names that the reader would take for a part of the prompt. Other names for the prompt itself lose to "prompt".
_OF_PROMPT = {"prompt", "history", *ROLES["messages"], *ROLES["system"], *ROLES["tools"]}
# The same for the answers, where other names for the completion lose to "completion".
_OF_ANSWERS = {"completion", "answers", "completions", "summaries"} | (
    known_names({}) - {name for role in ("prompt", "completion", *_MEDIA_ROLES) for name in ROLES[role]}
)
RENAMED_PREFIX = "source_"


def as_row(example: Example, roles: Mapping[str, str], answers: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return the prompt, its media, the new `answers`' columns, and the others of the row as it was read.

    `roles` says what each of the source's columns was used for. One whose name would be misread gets a prefix.
    """
    row = _prompt_columns(example) | (answers or {})
    for prefix, media in (("", example.media), ("corrupted_", example.corrupted)):
        row |= {f"{prefix}{kind}s": [_reference_to(file) for file in files] for kind, files in media.items()}

    taken = {*row, *_OF_PROMPT, *(_OF_ANSWERS if answers else ())}
    for name, value in example.columns.items():
        column = normalise(name)
        is_left_out_media = any(column in ROLES[role] and role not in row for role in _MEDIA_ROLES)
        if roles.get(column) in _PROMPT_ROLES or is_left_out_media:
            continue
        while normalise(name) in taken:
            name = RENAMED_PREFIX + name
        taken.add(normalise(name))
        row[name] = value
    return row


def as_chat(messages: list[Message], media: Mapping[str, list[MediaFile]]) -> list[Message]:
    """Each of the media is named in its own part."""
    return with_media(messages, {kind: map(_reference_to, files) for kind, files in media.items()})


def as_cell(text: str, role: str) -> str | list[Message]:
    """A string that looks like a transcript or like JSON would be read as a chat, so it is written as a message."""
    with contextlib.suppress(BadRow):
        if to_messages(text, role, "") == [text_message(role, text)]:
            return text
    return [{"role": role, "content": text}]


def as_answer_cell(message: Message) -> str | list[Message]:
    """An answer stays a message only where it has more than text, such as reasoning or a tool call."""
    if message.keys() == {"role", "content"}:
        return as_cell(text_of(message), message["role"])
    return [_with_plain_text(message)]


def to_line(row: dict[str, Any]) -> str:
    return to_json(row) + "\n"


def to_json(value: Any) -> str:
    """Characters stay readable. Only half of one, such as a cut emoji, is escaped, since UTF-8 cannot hold it."""
    return json.dumps(value, ensure_ascii=False, default=_plain_value).encode(errors="backslashreplace").decode()


def _prompt_columns(example: Example) -> dict[str, Any]:
    columns: dict[str, Any] = {"tools": example.tools} if example.tools else {}
    *system, last = example.prompt
    # The reader puts media before a string's text, so a string will do only where they stand there.
    kinds = [part["type"] for part in last["content"]]
    has_media_first = len(example.media) < 2 and "text" not in kinds[:-1] and kinds[-1:] == ["text"]
    is_plain = len(system) < 2 and not any(parts_of(system, kind) for kind in example.media)
    if example.was_chat or not (is_plain and has_media_first):
        return {"prompt": [_with_plain_text(message) for message in example.prompt]} | columns
    of_system = {"system": as_cell(text_of(system[0]), "system")} if system else {}
    return of_system | {"prompt": as_cell(text_of(last), last["role"])} | columns


def _with_plain_text(message: Message) -> Message:
    is_one_text = [part["type"] for part in message["content"]] == ["text"]
    return {**message, "content": text_of(message)} if is_one_text else message


def _reference_to(file: MediaFile) -> str | list[Any]:
    """A stretch of it stays in the row's own `offset` and `duration`."""
    if file.frames:
        return [_reference_to(frame) for frame in file.frames]
    return file.path or f"data:application/octet-stream;base64,{base64.b64encode(file.content or b'').decode()}"


def _plain_value(value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.tolist() if hasattr(value, "tolist") else str(value)
