"""Finding, storing and decoding pictures and clips. Nothing here touches the network."""

import base64
import binascii
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
from PIL import Image, ImageOps

from forktune.data import limits
from forktune.data.errors import BadRow, first_line
from forktune.data.example import MediaFile
from forktune.data.storage import atomic, bytes_digest, cache_folder, file_digest

ENDINGS = {
    "image": (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"),
    "audio": (".wav", ".flac", ".mp3", ".ogg", ".opus"),
}
# Pillow can open more, but it hands EPS to Ghostscript, which would run the file.
_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM")

# Decoded media by kind: RGB pictures under "image", mono float32 samples under "audio".
Decoded = dict[str, list[Any]]


def locate(value: Any, kind: str, folder: Path) -> MediaFile:
    """Return the file behind a path. Media held in the row itself are first written to the cache."""
    if isinstance(value, Mapping) and value.get("array") is not None:
        value = _wav_bytes(value)
    elif isinstance(value, Mapping):  # how `datasets` stores its Image and Audio features
        value = value.get("bytes") or value.get("path")
    if isinstance(value, Image.Image):
        buffer = io.BytesIO()
        _upright_rgb(value).save(buffer, "PNG", compress_level=1)
        value = buffer.getvalue()
    if isinstance(value, str) and value.startswith("data:"):
        try:
            value = base64.b64decode(value.partition(",")[2])
        except binascii.Error:
            raise BadRow(f"the {kind}'s data URL is not valid base64. Encode it again.") from None
    if isinstance(value, bytes):
        return _stored(value)
    if not isinstance(value, str | Path):
        raise BadRow(f"an {kind} must be a path or the bytes of a file, not {value!r:.40}.")
    if "://" in str(value):
        raise BadRow(f'{kind} "{value}" is a URL, and nothing is fetched. Download it and give its path.')
    try:
        as_posix = str(value).strip().replace("\\", "/")  # for a path that was typed on Windows
        for spelling in (str(value), as_posix):
            path = folder / spelling
            if path.is_file():
                return MediaFile(str(path.absolute()), file_digest(path))
    except OSError as error:
        raise BadRow(f'{kind} "{value!s:.80}" cannot be read: {error.strerror}.') from None
    raise BadRow(f'{kind} "{value}" was not found in {folder.absolute()}. Fix the path or set data.media_root.')


def _wav_bytes(clip: Mapping[str, Any]) -> bytes:
    buffer = io.BytesIO()
    try:
        samples = np.asarray(clip["array"], dtype=np.float32)
        if samples.ndim == 2 and samples.shape[0] < samples.shape[1]:  # channels first
            samples = samples.T
        soundfile.write(buffer, samples, int(clip["sampling_rate"]), format="WAV", subtype="PCM_32")
    except (KeyError, TypeError, ValueError, soundfile.SoundFileError):
        raise BadRow('a clip given as samples needs a numeric "array" and its "sampling_rate".') from None
    return buffer.getvalue()


def _stored(content: bytes) -> MediaFile:
    name = bytes_digest(content)
    path = cache_folder("media", name[:2]) / name
    if not path.exists() or path.stat().st_size != len(content):
        with atomic(path) as draft:
            draft.write_bytes(content)
    return MediaFile(str(path), name)


def decode(media: Mapping[str, list[MediaFile]], sampling_rate: int) -> Decoded:
    return {
        kind: [load_image(file.path) if kind == "image" else load_audio(file.path, sampling_rate) for file in files]
        for kind, files in media.items()
    }


def load_image(path: str | Path) -> Image.Image:
    """Return the picture upright and in RGB, with any transparency laid on white."""
    too_large = BadRow(f'image "{path}" has more than {limits.IMAGE_PIXELS:,} pixels. Scale it down.')
    try:
        with Image.open(path, formats=_IMAGE_FORMATS) as image:
            if image.width * image.height > limits.IMAGE_PIXELS:
                raise too_large
            return _upright_rgb(image)
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError) as error:
        raise BadRow(f'image "{path}" cannot be decoded ({first_line(error)}). Replace the file.') from None


def _upright_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # converting would clip 16-bit greys to white instead of scaling them
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def load_audio(path: str | Path, sampling_rate: int) -> np.ndarray:
    """Return the clip as mono float32 samples at `sampling_rate`."""
    try:
        with soundfile.SoundFile(path) as clip:
            if clip.frames > limits.AUDIO_SECONDS * clip.samplerate:
                raise BadRow(f'audio "{path}" is longer than the limit of {limits.AUDIO_SECONDS} s. Split it.')
            samples = clip.read(dtype="float32", always_2d=True).mean(axis=1)  # [frames, channels] to mono
            rate = clip.samplerate
    except soundfile.SoundFileError as error:
        raise BadRow(f'audio "{path}" cannot be decoded ({error}). Save it as WAV, FLAC, MP3 or OGG.') from None
    if not np.isfinite(samples).all():
        raise BadRow(f'audio "{path}" holds samples that are not finite. Replace the file.')
    return samples if rate == sampling_rate else soxr.resample(samples, rate, sampling_rate)
