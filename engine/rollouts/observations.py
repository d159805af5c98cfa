"""From what a tool or an environment returns to the content of a message, and its media."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from forktune.data.errors import BadRow, first_line
from forktune.data.example import MediaFile
from forktune.data.media.locating import MediaStore, locate, with_settings
from forktune.data.media.modalities import MODALITIES
from forktune.data.rendering.renderer import Renderer
from forktune.engine.config import schema


class Content(NamedTuple):
    parts: list[dict[str, Any]]
    files: dict[str, list[MediaFile]]  # by kind, one for each such part


class UnsupportedMedia(Exception):
    """The model takes no media of a part's kind, so the fault is never the model's own."""


def content_of(value: Any, renderer: Renderer, data: schema.Data, most_characters: int | None = None) -> Content:
    """Raises `UnsupportedMedia`, and `BadRow` for a value that cannot be read."""
    content = Content([], {})
    for part in _as_parts(value):
        kind = part["type"]
        if kind == "text":
            text = _shortened(_printed(part["text"]), most_characters)
            most_characters = None if most_characters is None else max(0, most_characters - len(text))
            content.parts.append({"type": "text", "text": renderer.as_plain_text(text)})
            continue
        if kind not in renderer.placeholders:
            raise UnsupportedMedia(f"it has a part of the type {kind}, which the model does not take")
        file = locate(_source(part, renderer.sampling_rate), kind, Path(), MediaStore())
        content.parts.append({"type": kind})
        content.files.setdefault(kind, []).append(with_settings(file, kind, data.max_pixels, data.video.sampling))
    return content


def without_messages(observation: Any) -> Any:
    """SkyRL gives an observation as a list of messages."""
    items = observation if isinstance(observation, list) else []
    if not items or not all(isinstance(item, Mapping) and item.keys() == {"role", "content"} for item in items):
        return observation
    return [part for message in items for part in _as_parts(message["content"])]


def _as_parts(value: Any) -> list[Mapping[str, Any]]:
    """What has no part and no image in it is shown as Python prints it, as in TRL."""
    items = value if isinstance(value, list | tuple) else [value]
    parts = [{"type": "image", "image": item} if isinstance(item, Image.Image) else item for item in items]
    if not any(map(_is_part, parts)):
        return [{"type": "text", "text": value}]
    return [part if _is_part(part) else {"type": "text", "text": part} for part in parts]


def _is_part(item: Any) -> bool:
    kind = item.get("type") if isinstance(item, Mapping) else None
    return kind in ("text", *MODALITIES) and kind in item


def _printed(value: Any) -> str:
    try:
        return str(value).encode(errors="replace").decode()  # output that was cut may hold half of a character
    except Exception as error:  # as for a number of too many digits
        raise BadRow(f"it cannot be printed ({first_line(error)})") from None


def _source(part: Mapping[str, Any], sampling_rate: int) -> Any:
    source = part[part["type"]]
    if not hasattr(source, "shape"):
        return source
    if part["type"] == "audio":  # without a rate, transformers too takes samples to be at the model's
        return {"array": source, "sampling_rate": part.get("sampling_rate", sampling_rate)}
    try:
        pixels = np.asarray(source)
        return [*map(Image.fromarray, pixels)] if part["type"] == "video" else Image.fromarray(pixels)
    except (TypeError, ValueError):
        raise BadRow(
            "an image or a frame that is an array must be uint8, of [height, width] or [height, width, 3]"
        ) from None


def _shortened(text: str, limit: int | None) -> str:
    """Keep both ends, since a program's output has its error at the end."""
    if limit is None or len(text) <= limit:
        return text
    head = limit // 2
    return f"{text[:head]}\n[{len(text) - limit} characters are left out]\n{text[len(text) - (limit - head) :]}"
