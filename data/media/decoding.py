"""Decoding images and audio."""

import contextlib
import io
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import soundfile
import soxr
from PIL import Image

from forktune.data import limits
from forktune.data.errors import BadRow, SkipRow, first_line
from forktune.data.example import MediaFile
from forktune.data.media import images
from forktune.data.storage import stream_digest

# Pillow can open more, but it hands EPS to Ghostscript, which would run the file.
_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM")
_AUDIO_BLOCK_SAMPLES = 2**22

# Decoded media by kind: RGB images under "image", mono float32 samples under "audio".
Decoded = dict[str, list[Any]]


class _SoundStream(soundfile.SoundFile):
    def seekable(self) -> bool:
        """Otherwise soundfile seeks after each read, which restarts an MP3's decoder and changes the next samples."""
        return False


def _opened(file: MediaFile | str, kind: str) -> tuple[IO[bytes], str]:
    """Return the bytes, and a name for messages. Those of a `MediaFile` must be the ones that results are keyed by."""
    if isinstance(file, MediaFile) and file.content is not None:
        return io.BytesIO(file.content), f"the row's inline {kind}"
    path = file.path if isinstance(file, MediaFile) else file
    name = f'{kind} "{path}"'
    try:
        content = Path(path).open("rb")  # noqa: SIM115 (the caller closes it)
        has_changed = isinstance(file, MediaFile) and stream_digest(content) != file.digest
    except OSError as error:
        raise BadRow(f"{name} cannot be read: {error.strerror}. Put it back.") from None
    if has_changed:
        content.close()
        raise BadRow(f"{name} has changed since its row was checked. Put the original back.")
    content.seek(0)
    return content, name


def load_image(file: MediaFile | str, max_pixels: int | None = None) -> Image.Image:
    """Return the image upright and in RGB, scaled down to `max_pixels` or else to the file's own."""
    if max_pixels is None and isinstance(file, MediaFile):
        max_pixels = file.max_pixels
    if Image.MAX_IMAGE_PIXELS is not None:  # Pillow's guard would refuse a 200-megapixel photo before ours is asked
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, limits.IMAGE_PIXELS_BEFORE_SCALING)
    content, name = _opened(file, "image")
    with content, image_errors(name), Image.open(content, formats=_IMAGE_FORMATS) as image:
        return images.upright_rgb(image, name, max_pixels)


@contextlib.contextmanager
def image_errors(name: str) -> Iterator[None]:
    """Turn what Pillow raises for a damaged image into a `BadRow`."""
    try:
        yield
    except Image.DecompressionBombError:
        raise images.too_large(name) from None
    except Image.UnidentifiedImageError:
        raise BadRow(
            f"{name} cannot be decoded, as it is not one of {', '.join(_IMAGE_FORMATS)}. Replace it."
        ) from None
    except (OSError, ValueError, SyntaxError, TypeError, IndexError, struct.error) as error:
        raise BadRow(f"{name} cannot be decoded ({first_line(error)}). Replace it.") from None


def load_audio(file: MediaFile | str, sampling_rate: int, longest_clip: int | None = None) -> np.ndarray:
    """Return the clip as mono float32 samples at `sampling_rate`. One of more than `longest_clip` is not decoded."""
    content, name = _opened(file, "audio")
    try:
        with content, _SoundStream(content) as clip:
            seconds = clip.frames / clip.samplerate
            if seconds > limits.AUDIO_SECONDS:
                raise BadRow(f"{name} is longer than the limit of {limits.AUDIO_SECONDS} s. Split it.")
            # Rounded down, so that the renderer decides by the real count where it is a matter of one sample.
            if longest_clip is not None and clip.frames * sampling_rate // clip.samplerate > longest_clip:
                raise longer_than_window(seconds, longest_clip / sampling_rate)
            samples = np.concatenate(list(_mono_blocks(clip, sampling_rate)))
    except soundfile.LibsndfileError as error:
        raise BadRow(f"{name} cannot be decoded ({error.error_string}). Save it as WAV, FLAC, MP3 or OGG.") from None
    if not np.isfinite(samples).all():
        raise BadRow(f"{name} holds samples that are not finite. Replace it.")
    return samples


def longer_than_window(seconds: float, window_seconds: float) -> SkipRow:
    detail = f"the clip lasts {seconds:.1f} s, and the encoder hears {window_seconds:g} s"
    return SkipRow("a clip is longer than the encoder's window", detail)


def _mono_blocks(clip: soundfile.SoundFile, sampling_rate: int) -> Iterator[np.ndarray]:
    """Mix down and resample a block at a time, so that the clip is never held at its own rate and channels."""
    resampler = soxr.ResampleStream(clip.samplerate, sampling_rate, num_channels=1)
    frames = _AUDIO_BLOCK_SAMPLES // clip.channels
    is_last = False
    while not is_last:
        mono = clip.read(frames, dtype="float32", always_2d=True).mean(axis=1)  # [frames, channels] to [frames]
        is_last = len(mono) < frames
        yield mono if clip.samplerate == sampling_rate else resampler.resample_chunk(mono, last=is_last)
