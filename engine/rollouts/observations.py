"""From what a tool or an environment returns to the content of a message, and its media."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from forktune.data.errors import BadRow
from forktune.data.example import MediaFile
from forktune.data.media.locating import MediaStore, locate
from forktune.data.media.modalities import MODALITIES
from forktune.data.rendering.renderer import Renderer


class Content(NamedTuple):
    parts: list[dict[str, Any]]
    files: dict[str, list[MediaFile]]  # by kind, one for each such part


def content_of(value: Any, renderer: Renderer, max_pixels: int | None, most_characters: int | None = None) -> Content:
    """Raises `BadRow` for media that cannot be read, or that the model does not take."""
    content = Content([], {})
    for part in _as_parts(value):
        kind = part["type"]
        if kind == "text":
            text = _shortened(str(part.get("text", "")), most_characters)
            most_characters = None if most_characters is None else max(0, most_characters - len(text))
            # Output that was cut or badly decoded may hold half of a character.
            content.parts.append({"type": "text", "text": text.encode(errors="replace").decode()})
            continue
        if kind not in renderer.placeholders:
            raise BadRow(f"it has a part of the type {kind}, which the model does not take")
        file = locate(_source(part, renderer.sampling_rate), kind, Path(), MediaStore())
        content.parts.append({"type": kind})
        content.files.setdefault(kind, []).append(file._replace(max_pixels=max_pixels) if kind == "image" else file)
    return content


def _as_parts(value: Any) -> list[Mapping[str, Any]]:
    """Anything else is shown as Python prints it, as in TRL."""
    if isinstance(value, Image.Image):
        return [{"type": "image", "image": value}]
    items = value if isinstance(value, list) else [value]
    if items and all(isinstance(item, Mapping) for item in items):
        if all(_is_part(item) for item in items):
            return items
        if all(item.keys() == {"role", "content"} for item in items):  # SkyRL's messages
            return [part for message in items for part in _as_parts(message["content"])]
    return [{"type": "text", "text": str(value)}]


def _is_part(item: Mapping[str, Any]) -> bool:
    kind = item.get("type")
    return kind in ("text", "video", *MODALITIES) and kind in item


def _source(part: Mapping[str, Any], sampling_rate: int) -> Any:
    source = part[part["type"]]
    if not hasattr(source, "shape"):
        return source
    if part["type"] == "audio":  # without a rate, transformers too takes samples to be at the model's
        return {"array": source, "sampling_rate": part.get("sampling_rate", sampling_rate)}
    try:
        return Image.fromarray(np.asarray(source))
    except (TypeError, ValueError):
        raise BadRow("an image that is an array must be uint8, of [height, width] or [height, width, 3]") from None


def _shortened(text: str, limit: int | None) -> str:
    """Keep both ends, since a program's output has its error at the end."""
    if limit is None or len(text) <= limit:
        return text
    head = limit // 2
    return f"{text[:head]}\n[{len(text) - limit} characters are left out]\n{text[len(text) - (limit - head) :]}"
