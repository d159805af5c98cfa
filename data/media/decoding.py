"""Decoding pictures and clips."""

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
from forktune.data.storage import bytes_digest

ENDINGS = {
    "image": (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"),
    "audio": (".wav", ".flac", ".mp3", ".ogg", ".opus"),
}
# Pillow can open more, but it hands EPS to Ghostscript, which would run the file.
_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM")

# Decoded media by kind: RGB pictures under "image", mono float32 samples under "audio".
Decoded = dict[str, list[Any]]


def decode(media: Mapping[str, list[MediaFile]], sampling_rate: int, longest_clip: int | None = None) -> Decoded:
    return {
        kind: [load_image(file) if kind == "image" else load_audio(file, sampling_rate) for file in files]
        for kind, files in media.items()
    }


def _opened(file: MediaFile | str, kind: str) -> tuple[io.BytesIO, str]:
    """Return the bytes, and a name for messages. Those of a `MediaFile` must be the ones that results are keyed by."""
    if isinstance(file, MediaFile) and file.content is not None:
        return io.BytesIO(file.content), f"the row's inline {kind}"
    path = file.path if isinstance(file, MediaFile) else file
    name = f'{kind} "{path}"'
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise BadRow(f"{name} cannot be read: {error.strerror}. Put it back.") from None
    if isinstance(file, MediaFile) and bytes_digest(content) != file.digest:
        raise BadRow(f"{name} has changed since its row was checked. Put the original back.")
    return io.BytesIO(content), name


def load_image(file: MediaFile | str) -> Image.Image:
    """Return the picture upright and in RGB, with any transparency laid on white."""
    content, name = _opened(file, "image")
    too_large = BadRow(f"{name} has more than {limits.IMAGE_PIXELS:,} pixels. Scale it down.")
    try:
        with Image.open(content, formats=_IMAGE_FORMATS) as image:
            if image.width * image.height > limits.IMAGE_PIXELS:
                raise too_large
            return upright_rgb(image)
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise BadRow(
            f"{name} cannot be decoded, as it is not one of {', '.join(_IMAGE_FORMATS)}. Replace it."
        ) from None
    except (OSError, ValueError, SyntaxError) as error:
        raise BadRow(f"{name} cannot be decoded ({first_line(error)}). Replace it.") from None


def upright_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # converting would clip 16-bit greys to white instead of scaling them
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def load_audio(file: MediaFile | str, sampling_rate: int) -> np.ndarray:
    """Return the clip as mono float32 samples at `sampling_rate`."""
    content, name = _opened(file, "audio")
    try:
        with soundfile.SoundFile(content) as clip:
            if clip.frames > limits.AUDIO_SECONDS * clip.samplerate:
                raise BadRow(f"{name} is longer than the limit of {limits.AUDIO_SECONDS} s. Split it.")
            samples = clip.read(dtype="float32", always_2d=True).mean(axis=1)  # [frames, channels] to mono
            rate = clip.samplerate
    except soundfile.LibsndfileError as error:
        raise BadRow(f"{name} cannot be decoded ({error.error_string}). Save it as WAV, FLAC, MP3 or OGG.") from None
    if not np.isfinite(samples).all():
        raise BadRow(f"{name} holds samples that are not finite. Replace it.")
    return samples if rate == sampling_rate else soxr.resample(samples, rate, sampling_rate)
