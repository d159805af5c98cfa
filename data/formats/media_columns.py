"""Finding a row's images, audio and video, and giving each its place among the messages."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

from forktune.data.column_names import as_number, is_empty
from forktune.data.errors import BadRow, UnusedData
from forktune.data.example import Example, MediaFile, Message, Stretch, parts_of
from forktune.data.formats.columns import Columns
from forktune.data.formats.json_text import parse_json
from forktune.data.formats.media_values import items_of, kind_of
from forktune.data.media.modalities import MODALITIES

_TAGGED_FILE = {kind: re.compile(rf"<{one.file_tag}>([^<>\n]+)</{one.file_tag}>") for kind, one in MODALITIES.items()}

_ENDS_OF_STRETCH = ("end", "end_time", "stop", "length")

Locate = Callable[[Any, str], MediaFile]  # takes what the row gives, and its kind


def attach_media(
    kind: str, row: Columns, messages: list[Message], placeholder: str | None, locate: Locate
) -> tuple[list[Message], list[MediaFile]]:
    """Return the messages with exactly one slot for each of the row's media of this kind, and those media.

    `placeholder` is the model's own token for the kind, or None if the model takes none.
    """
    role = f"{kind}s"
    if not row.is_left_out(role):
        messages = [_with_tagged_files(message, kind) for message in messages]
    elif placeholder is None:
        messages = [_without_parts(message, kind) for message in messages]
    if placeholder is not None:
        messages = [_with_slots(message, kind, placeholder) for message in messages]
    slots = parts_of(messages, kind)
    values = _listed(row.get(role), kind)
    if not slots and not values:
        return messages, []
    if placeholder is None and (values or any("source" in slot for slot in slots)):
        raise UnusedData(
            f"the row has {MODALITIES[kind].plural}, but the model takes none. Choose a model that does, or set "
            f"data.columns.{role}=null to train without."
        )

    empty_slots = sum("source" not in slot for slot in slots)
    if not slots:  # they go before the first user text
        first = next((message for message in messages if message["role"] == "user"), messages[0])
        first["content"] = [{"type": kind} for _ in values] + first["content"]
    elif len(values) == empty_slots:
        from_column = iter(values)
        values = [slot["source"] if "source" in slot else next(from_column) for slot in slots]
    elif len(values) != len(slots):  # or else the column holds the files that the parts only name
        raise BadRow(
            f"the prompt has {len(slots)} {kind} placeholder(s), but the row has "
            f"{len(values) or len(slots) - empty_slots} {kind}(s). Make them match, or name the column with "
            f"data.columns.{role}=NAME.{_other_fix(kind, row)}"
        )
    for slot in slots:
        slot.pop("source", None)
    return messages, [locate(value, kind) for value in values]


def _other_fix(kind: str, row: Columns) -> str:
    if kind == "video":
        return " If <video> is only text there, set data.columns.videos=null."
    return f" If <{kind}> stands for the video, replace it by <video> with data.map." if row.has("videos") else ""


def with_stretch(row: Columns, example: Example) -> Example:
    """Apply a manifest's `offset` and `duration`. Without an offset, a duration only describes the whole file."""
    media = example.media
    timed = [kind for kind in media if kind != "image"]
    if not timed or is_empty(row.unused.get("offset")):
        return example
    fix = "or set data.ignore=[offset] to use whole files"
    if sum(len(media[kind]) for kind in timed) > 1:
        raise BadRow(f'the row has one "offset" for several clips or videos. Cut those beforehand, {fix}.')
    if other_end := next((name for name in _ENDS_OF_STRETCH if not is_empty(row.unused.get(name))), None):
        raise BadRow(f'"offset" goes with "duration", and not "{other_end}". Work that out with data.map, {fix}.')
    offset = as_number(row.take("offset", "stretch"))
    has_duration = not is_empty(row.unused.get("duration"))
    duration = as_number(row.take("duration", "stretch")) if has_duration else None
    if offset is None or offset < 0 or (has_duration and (duration or 0) <= 0):
        raise BadRow(f'"offset" must be 0 or more seconds, and "duration" more than 0. Fix them, {fix}.')

    def cut(files: dict[str, list[MediaFile]]) -> dict[str, list[MediaFile]]:
        stretch = Stretch(offset, duration)
        return files | {kind: [one._replace(stretch=stretch) for one in files[kind]] for kind in files.keys() & timed}

    # A teacher's clean recording, or a noisy one to compare with, runs beside the row's own.
    return dataclasses.replace(
        example, media=cut(media), corrupted=cut(example.corrupted), teacher_media=cut(example.teacher_media)
    )


def corrupted_media(kind: str, row: Columns, count: int, locate: Locate) -> list[MediaFile]:
    """Return the user's own corruptions of the row's `count` media of this kind."""
    values = _listed(row.get(f"corrupted_{kind}s"), kind)
    if values and len(values) != count:
        raise BadRow(f"{len(values)} corrupted_{kind}s for {count} {kind}s. Give one for each.")
    return [locate(value, kind) for value in values]


def teacher_media(row: Columns, locate: Locate) -> dict[str, list[MediaFile]]:
    """Return those of the columns `teacher_images`, `teacher_audios` and `teacher_videos`."""
    columns = {kind: f"teacher_{kind}s" for kind in MODALITIES if f"teacher_{kind}s" in row.by_name}
    values = {kind: _listed(row.take(column, column), kind) for kind, column in columns.items()}
    return {kind: [locate(value, kind) for value in own] for kind, own in values.items() if own}


def has_empty_slot(message: Message, placeholders: Mapping[str, str]) -> bool:
    """Say whether it has a place for media that a column must fill."""
    message = functools.reduce(_with_tagged_files, MODALITIES, message) if placeholders else message
    marked = [_with_slots(message, kind, placeholder) for kind, placeholder in placeholders.items()]
    return any(part["type"] != "text" and "source" not in part for one in (message, *marked) for part in one["content"])


def _listed(value: Any, kind: str) -> list[Any]:
    if isinstance(value, str) and value.lstrip().startswith(('["', "['", "[[", "[]")):  # a list in a CSV cell
        value = parse_json(value, f"{kind}s")
    return items_of(value, kind)


def _without_parts(message: Message, kind: str) -> Message:
    parts = [part for part in message["content"] if part["type"] != kind]
    return {**message, "content": parts or [{"type": "text", "text": ""}]}


def _with_tagged_files(message: Message, kind: str) -> Message:
    def as_part(match: re.Match[str]) -> dict[str, Any] | None:
        is_file = kind_of(kind, match[1]) == kind
        return {"type": kind, "source": match[1].strip()} if is_file and message["role"] != "assistant" else None

    return _split_text(message, _TAGGED_FILE[kind], as_part)


def _with_slots(message: Message, kind: str, placeholder: str) -> Message:
    """Turn each <image>, <audio> or <video> in the text, and the model's own placeholder, into a part of that type."""
    return _split_text(message, re.compile(f"<{kind}>|{re.escape(placeholder)}"), lambda _: {"type": kind})


def _split_text(
    message: Message, marker: re.Pattern[str], as_part: Callable[[re.Match[str]], dict[str, Any] | None]
) -> Message:
    parts = []
    for part in message["content"]:
        text = part.get("text", "")
        end = 0
        for match in marker.finditer(text):
            if (media := as_part(match)) is not None:
                parts += [{"type": "text", "text": text[end : match.start()]}] if match.start() > end else []
                parts.append(media)
                end = match.end()
        if end == 0:
            parts.append(part)
        elif text[end:]:
            parts.append({"type": "text", "text": text[end:]})
    return {**message, "content": parts}
