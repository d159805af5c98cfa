"""Telling whether a value is an image, an audio clip or a video, whether or not it could be decoded."""

import re
from collections.abc import Mapping
from typing import Any

from PIL import Image

from forktune.data.media.modalities import MODALITIES

_ENDINGS = {
    "image": (*MODALITIES["image"].endings, ".jp2", ".jxl", ".pgm", ".ppm", ".dcm"),
    "audio": (*MODALITIES["audio"].endings, ".aif", ".aiff", ".caf", ".wma", ".amr", ".sph"),
    "video": MODALITIES["video"].endings,
}
_SIGNATURES = {
    "image": re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF....WEBP|II\*\0|MM\0\*|BM|....ftyp(?:hei|avif|mif1)", re.S),
    "audio": re.compile(rb"RIFF....WAVE|fLaC|OggS|ID3|\xff[\xe0-\xff]|FORM|....ftypM4A", re.S),
    "video": re.compile(rb"....ftyp|\x1aE\xdf\xa3|RIFF....AVI", re.S),
}
# The same first bytes in base64.
_ENCODED = {"image": ("iVBORw0KGg", "/9j/", "R0lGOD"), "audio": ("UklGR", "ZkxhQ", "T2dnU", "SUQz")}
_SHORTEST_ENCODED_FILE = 64
_NAMES = {
    "image": re.compile(r"(?:^|_)(?:image|img|picture|photo|screenshot)s?(?:$|_|\d)"),
    "audio": re.compile(r"(?:^|_)(?:audio|speech|recording|sound|wav)s?(?:$|_|\d)"),
    "video": re.compile(r"(?:^|_)videos?(?:$|_|\d)"),
}


def kind_of(column: str, cell: Any) -> str | None:
    """Return "image", "audio", "video" or None. The column's name decides only where the value could be several."""
    kind, by_name = _kind_of_cell(column, cell), _by_name(column)
    is_frames = (kind, by_name) == ("image", "video") and isinstance(cell, list | tuple)
    is_sound_track = (kind, by_name) == ("video", "audio")  # as of WebM or MP4
    return by_name if is_frames or is_sound_track else kind


def items_of(cell: Any, kind: str) -> list[Any]:
    """Return the media in a cell that holds none, one or a list. A list of images is one video's frames."""
    if not isinstance(cell, list | tuple):
        return [] if cell is None or (isinstance(cell, str) and not cell.strip()) else [cell]
    if kind == "video" and cell and all(map(_is_frame, cell)):
        return [list(cell)]
    return list(cell)


def _is_frame(value: Any) -> bool:
    return not isinstance(value, list | tuple) and not _is_gif(value) and _kind_of_cell("", value) == "image"


def _is_gif(value: Any) -> bool:
    if isinstance(value, Mapping):
        return _is_gif(value.get("bytes") or value.get("path"))
    if isinstance(value, str):
        return value.lower().endswith(".gif") or value.startswith(("data:image/gif", "R0lGOD"))
    return isinstance(value, bytes) and value.startswith(b"GIF8")


def _kind_of_cell(column: str, cell: Any) -> str | None:
    value = cell
    while isinstance(value, list | tuple) and value:
        value = next((item for item in value if item is not None), None)
    if isinstance(value, Image.Image):
        return "image"
    if isinstance(value, Mapping):
        if value.get("array") is not None:
            return "audio"
        inner = (kind_of(column, value.get(key)) for key in ("path", "bytes", "url"))
        return next(filter(None, inner), None) or (_by_name(column) or "image" if value.get("bytes") else None)
    if isinstance(value, bytes):
        return next((kind for kind, signature in _SIGNATURES.items() if signature.match(value)), _by_name(column))
    return _kind_of_text(column, value.strip()) if isinstance(value, str) else None


def _kind_of_text(column: str, text: str) -> str | None:
    if text.startswith("data:") and ";base64," in text[:80]:
        return next((kind for kind in _ENDINGS if text.startswith(f"data:{kind}/")), _by_name(column))
    if len(text) > _SHORTEST_ENCODED_FILE and " " not in text[:_SHORTEST_ENCODED_FILE]:
        encoded = next((kind for kind, starts in _ENCODED.items() if text.startswith(starts)), None)
        if encoded:
            return _by_name(column) or encoded
    if "\n" in text:
        return None
    is_url = text.startswith(("http://", "https://", "s3://", "gs://", "file://"))
    path = (text.partition("?")[0] if is_url else text).rstrip('"]').lower()  # a cell may hold a list of paths
    by_ending = next((kind for kind, endings in _ENDINGS.items() if path.endswith(endings)), None)
    return by_ending or (_by_name(column) if is_url else None)


def _by_name(column: str) -> str | None:
    return next((kind for kind, name in _NAMES.items() if name.search(column)), None)
