"""Opening a row's media, and decoding its images."""

import contextlib
import io
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pillow_heif
from PIL import ExifTags, Image

from forktune.data import limits
from forktune.data.cache import file_digest
from forktune.data.errors import BadRow, first_line
from forktune.data.example import MediaFile, Stretch
from forktune.data.media import images

pillow_heif.register_heif_opener()

# Pillow can open more, but it hands EPS to Ghostscript, which would run the file.
_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "HEIF", "PPM")
_SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations
_ROUNDED_SECONDS = 0.5  # by so much, a manifest's stretch may pass the end of its file

# Decoded media by kind: RGB images under "image", mono float32 samples under "audio", and each `Video` under "video".
Decoded = dict[str, list[Any]]


def opened(file: MediaFile | str, kind: str) -> tuple[IO[bytes], str]:
    """Return the bytes, and a name for messages. Those of a `MediaFile` must be the ones that results are keyed by."""
    if isinstance(file, MediaFile) and file.content is not None:
        return io.BytesIO(file.content), f"the row's inline {kind}"
    path = Path(file.path if isinstance(file, MediaFile) else file)
    name = f'{kind} "{path}"'
    try:
        if isinstance(file, MediaFile) and file_digest(path) != file.digest:
            raise BadRow(f"{name} has changed since its row was checked. Put the original back.")
        return path.open("rb"), name
    except OSError as error:
        raise BadRow(f"{name} cannot be read: {error.strerror}. Put it back.") from None


def stretch_of(file: MediaFile | str) -> Stretch:
    return (file.stretch if isinstance(file, MediaFile) else None) or Stretch(0.0, None)


def seconds_within(stretch: Stretch, file_seconds: float, name: str) -> float:
    """Return how long the stretch is, in a file of this length."""
    left = file_seconds - stretch.offset
    if (stretch.offset and left <= 0) or (stretch.duration or 0) > left + _ROUNDED_SECONDS:
        raise BadRow(f"{name} ends before the row's offset and duration do. Fix those, which are in seconds.")
    return min(left, stretch.duration or left)


def load_image(file: MediaFile | str, max_pixels: int | None = None) -> Image.Image:
    """Return the image upright and in RGB, scaled down to `max_pixels` or else to the file's own."""
    if max_pixels is None and isinstance(file, MediaFile):
        max_pixels = file.max_pixels
    with _opened_image(file) as (image, name):
        return images.upright_rgb(image, name, max_pixels)


def stored_size(file: MediaFile) -> tuple[int, int]:
    """Return an image's width and height when it is upright, before any scaling."""
    with _opened_image(file) as (image, _):
        width, height = image.size
        return (height, width) if image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS else (width, height)


@contextlib.contextmanager
def _opened_image(file: MediaFile | str) -> Iterator[tuple[Image.Image, str]]:
    if Image.MAX_IMAGE_PIXELS is not None:  # Pillow's guard would refuse a 200-megapixel photo before ours is asked
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, limits.IMAGE_PIXELS_BEFORE_SCALING)
    content, name = opened(file, "image")
    with content, image_errors(name), Image.open(content, formats=_IMAGE_FORMATS) as image:
        yield image, name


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
    except (OSError, EOFError, ValueError, SyntaxError, TypeError, IndexError, RuntimeError, struct.error) as error:
        raise BadRow(f"{name} cannot be decoded ({first_line(error)}). Replace it.") from None
