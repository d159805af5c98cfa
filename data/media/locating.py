"""From what a row gives for an image, a clip or a video to a `MediaFile`. Nothing here touches the network."""

import base64
import binascii
import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from PIL import Image

from forktune.data import limits
from forktune.data.cache import Cache, file_digest
from forktune.data.errors import BadRow
from forktune.data.example import FrameSampling, MediaFile, Stretch
from forktune.data.media.decoding import image_errors
from forktune.data.media.images import upright_rgb
from forktune.data.storage import bytes_digest, digest

_LOUDEST_FLOAT = 4.0  # a decoder may overshoot 1 a little, but more than this is integers that were never scaled
_BASE64 = re.compile(r"[A-Za-z0-9+/\r\n]+={0,2}\s*")  # a path has a dot, before its ending
_BASE64_SIGNATURES = ("iVBORw0K", "/9j/4", "R0lGOD", "UklGR")  # how PNG, JPEG, GIF, and WebP or WAV begin
_LONGEST_FILE_NAME = 255
_FRAGMENT = re.compile(r"(.*)#t=([\d.]+)(?:,([\d.]+))?", re.S)


class MediaStore:
    """Is told of all the media that rows have. This one keeps inline media in memory, which suits a few rows."""

    def hold(self, content: bytes) -> MediaFile:
        return MediaFile("", bytes_digest(content), content=content)

    def depends_on(self, path: Path) -> None:
        """Note that a row depends on this file, or on its absence."""


def locate(value: Any, kind: str, folder: Path, store: MediaStore) -> MediaFile:
    """Return the file behind a path. Media that are inline are given to the store."""
    if kind == "video" and isinstance(value, list | tuple) and value:
        frames = tuple(locate(frame, "image", folder, store) for frame in value)
        return MediaFile("", digest([frame.digest for frame in frames]), frames=frames)
    if isinstance(value, Mapping) and value.get("array") is not None:
        value = _wav_bytes(value)
    elif isinstance(value, Mapping):  # how `datasets` stores its Image and Audio features
        value = value.get("bytes") or value.get("path")
    if isinstance(value, Image.Image):
        value = _png_bytes(value)
    if isinstance(value, str) and (value.startswith("data:") or _is_bare_base64(value)):
        try:
            value = base64.b64decode(value.rpartition(",")[2])
        except binascii.Error:
            raise BadRow(f"the {kind}'s data URL or text is not valid base64. Encode it again.") from None
    if isinstance(value, bytes):
        return store.hold(value)
    if not isinstance(value, str | Path):
        raise BadRow(f"the {kind} must be a path or the bytes of a file, not {value!r:.40}.")
    if "://" in str(value):
        raise BadRow(f'{kind} "{value}" is a URL, and nothing is fetched. Download it and give its path.')
    try:
        as_posix = str(value).strip().replace("\\", "/")  # for a path that was typed on Windows
        for spelling in (str(value), as_posix):
            path = folder / spelling
            store.depends_on(path)
            if path.is_file():
                return MediaFile(str(path.absolute()), file_digest(path))
    except OSError as error:
        raise BadRow(f'{kind} "{value!s:.80}" cannot be read: {error.strerror}.') from None
    raise BadRow(f'{kind} "{value}" was not found in {folder.absolute()}. Fix the path or set data.media_root.')


def with_settings(file: MediaFile, kind: str, max_pixels: int | None, sampling: FrameSampling) -> MediaFile:
    """Give a file those of the data's settings that bear on decoding its kind."""
    return file._replace(
        max_pixels=None if kind == "audio" else max_pixels, sampling=sampling if kind == "video" else None
    )


def _is_bare_base64(text: str) -> bool:
    is_no_path = len(text) > _LONGEST_FILE_NAME or text.startswith(_BASE64_SIGNATURES)
    return is_no_path and _BASE64.fullmatch(text) is not None


def _png_bytes(image: Image.Image) -> bytes:
    """It keeps its size, for `data.max_pixels` to be applied or asked for on decoding."""
    name = "the row's inline image"
    buffer = io.BytesIO()
    with image_errors(name):
        upright_rgb(image, name, limits.IMAGE_PIXELS_BEFORE_SCALING).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def _wav_bytes(clip: Mapping[str, Any]) -> bytes:
    buffer = io.BytesIO()
    try:
        samples = _scaled(np.asarray(clip["array"]))
        if samples.ndim == 2 and samples.shape[0] < samples.shape[1]:  # channels first
            samples = samples.T
        soundfile.write(buffer, samples, int(clip["sampling_rate"]), format="WAV", subtype="PCM_32")
    except (LookupError, TypeError, ValueError, soundfile.SoundFileError):
        raise BadRow('a clip given as samples needs a numeric "array" and its "sampling_rate".') from None
    return buffer.getvalue()


def _scaled(samples: np.ndarray) -> np.ndarray:
    """Return float32 samples between −1 and 1. Integers span their type; those of a list are taken as 16-bit."""
    if samples.dtype.kind in "iu":
        bounds = np.iinfo(np.int16 if samples.dtype.itemsize == 8 else samples.dtype)
        half_range = (bounds.max - bounds.min + 1) / 2
        samples = (samples.astype(np.float64) - (bounds.min + half_range)) / half_range
        loudest = 1.0
    else:
        loudest = _LOUDEST_FLOAT
    samples = samples.astype(np.float32)
    if np.abs(samples).max(initial=0) > loudest:
        raise BadRow(
            "the clip's samples are too large for their type. Give floats between -1 and 1, or 16-bit integers."
        )
    return samples


def path_for_logs(file: MediaFile) -> str | list[str]:
    """Return how a log names the media: by a path, by a path and a stretch as in a.wav#t=2,3.5, or by its frames."""
    if file.frames:
        return [_path_on_disk(frame) for frame in file.frames]
    if file.stretch is None:
        return _path_on_disk(file)
    start, duration = file.stretch
    times = [start] if duration is None else [start, start + duration]
    return f"{_path_on_disk(file)}#t={','.join(np.format_float_positional(time, 6, trim='-') for time in times)}"


def from_logs(logged: str | list[str], kind: str) -> MediaFile:
    """Find the media that `path_for_logs` named, as they are now. Raises `BadRow` if they have gone."""
    fragment = _FRAGMENT.fullmatch(logged) if isinstance(logged, str) and not Path(logged).is_file() else None
    if fragment is None:
        return locate(logged, kind, Path(), MediaStore())
    path, start, end = fragment.groups()
    stretch = Stretch(float(start), float(end) - float(start) if end else None)
    return locate(path, kind, Path(), MediaStore())._replace(stretch=stretch)


def _path_on_disk(file: MediaFile) -> str:
    """Inline media are written to the cache, where that is possible."""
    if file.content is None:
        return file.path
    cache = Cache("media")
    for stored in cache.files(file.digest):
        with stored:
            return stored.name
    return str(cache.add(file.digest, file.content) or "")
