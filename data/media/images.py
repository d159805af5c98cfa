"""From any PIL image to upright 8-bit RGB. An image that would lose its content on the way is refused."""

import contextlib
import itertools
import math
import re

import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from forktune.data import limits
from forktune.data.errors import BadRow

_TIFF_SUBFILE_TYPE = 254
_THUMBNAIL_OR_MASK = 0b101  # the bits of that tag which say that a TIFF's frame is no page of its own
# A file does not say which of its values is white. If its brightest is under this share of the assumed white, the
# assumption is probably wrong, as for a 12-bit camera's values in 16 bits, and the image would come out nearly black.
_MIN_BRIGHTNESS = 1 / 16


def upright_rgb(image: Image.Image, name: str, max_pixels: int | None = None) -> Image.Image:
    """Return a new RGB image with any transparency laid on white. `name` is what messages call it."""
    check_size(image.size, name, max_pixels)
    _check_single_frame(image, name)
    # Pillow forgets these two once it has decoded or turned the image.
    tiff_tags = dict(getattr(image, "tag_v2", {}))
    has_16_bit_samples = re.search(r";16[BLN]", str(getattr(image, "tile", ""))) is not None

    size = image.size if max_pixels is None else _within(image.size, max_pixels)
    is_scaled = size != image.size
    if is_scaled:
        image.draft(None, (2 * size[0], 2 * size[1]))  # a JPEG is then decoded at as little as 1/8 of its size
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        stored_size = image.size
        image = ImageOps.exif_transpose(image)
        size = size if image.size == stored_size else (size[1], size[0])

    if image.mode.startswith(("I", "F")):
        image = _eight_bit_grey(image, tiff_tags, name)
    elif has_16_bit_samples:
        _check_16_bit_colour(image, name)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if not is_scaled:
        return image.convert("RGB")
    rgb = image if image.mode == "RGB" else image.convert("RGB")  # `convert` would copy it at full size
    return rgb.resize(size, Image.Resampling.BICUBIC, reducing_gap=3)


def too_large(name: str) -> BadRow:
    return BadRow(f"{name} has more than {limits.IMAGE_PIXELS_BEFORE_SCALING:,} pixels. Scale it down.")


def check_size(size: tuple[int, int], name: str, max_pixels: int | None) -> None:
    width, height = size
    if width * height > limits.IMAGE_PIXELS_BEFORE_SCALING:
        raise too_large(name)
    if width * height > limits.IMAGE_PIXELS and max_pixels is None:
        raise BadRow(
            f"{name} has more than {limits.IMAGE_PIXELS:,} pixels. "
            "Set data.max_pixels, such as to 1000000, to have it scaled down."
        )
    if not 0 < max(size) <= limits.IMAGE_ASPECT_RATIO * min(size):
        raise BadRow(
            f"{name} is {width:,} × {height:,} pixels, over the limit of {limits.IMAGE_ASPECT_RATIO} to 1 for the "
            "aspect ratio. Crop it, or cut it into several images."
        )


def _within(size: tuple[int, int], max_pixels: int) -> tuple[int, int]:
    """Return the size with the same aspect ratio that has at most so many pixels."""
    width, height = size
    if width * height <= max_pixels:
        return size
    width, height = math.isqrt(max_pixels * width // height), math.isqrt(max_pixels * height // width)
    return min(max(width, 1), max_pixels), min(max(height, 1), max_pixels)


def _check_single_frame(image: Image.Image, name: str) -> None:
    if image.format == "MPO":  # a phone's photo, followed by previews or depth maps
        return
    # These errors are from a caller's image whose file is closed, so that only the loaded frame is left.
    with contextlib.suppress(ValueError, AttributeError):
        if isinstance(image, TiffImagePlugin.TiffImageFile):
            has_several = image.is_animated and _has_second_page(image)
        else:
            has_several = getattr(image, "is_animated", False)
        if has_several:
            raise BadRow(
                f"{name} has several pages or frames, of which the model would see only one. Give an animation under "
                '"videos", or each page as an image of its own: '
                '[frame.convert("RGB") for frame in PIL.ImageSequence.Iterator(image)].'
            )


def _has_second_page(image: TiffImagePlugin.TiffImageFile) -> bool:
    current = image.tell()
    try:
        for frame in itertools.count(1):
            image.seek(frame)
            if not image.tag_v2.get(_TIFF_SUBFILE_TYPE, 0) & _THUMBNAIL_OR_MASK:
                break
    except EOFError:
        return False
    finally:
        image.seek(current)
    return True


def _eight_bit_grey(image: Image.Image, tiff_tags: dict, name: str) -> Image.Image:
    """Scale floats and 12, 16 or 32-bit integers. Pillow's own conversion would clip them to 0–255."""
    values = np.asarray(image)
    tiff_bits = tiff_tags.get(TiffImagePlugin.BITSPERSAMPLE)
    if image.mode == "F":
        usual_whites = [1, 255]
    elif image.mode == "I":
        usual_whites = [2**8 - 1, 2**16 - 1, 2**31 - 1]
        if tiff_bits == (32,) and tiff_tags.get(TiffImagePlugin.SAMPLEFORMAT, (1,)) == (1,):
            values = values.view(np.uint32)  # Pillow holds unsigned values as signed ones
            usual_whites[-1] = 2**32 - 1
    else:
        usual_whites = [2**12 - 1 if tiff_bits == (12,) else 2**16 - 1]

    darkest, brightest = values.min().item(), values.max().item()
    white = next((white for white in usual_whites if brightest <= white), None)  # none holds a NaN
    if white is None or darkest < 0 or 0 < brightest < _MIN_BRIGHTNESS * white:
        raise _unknown_range(name, f"values from {darkest:g} to {brightest:g}")
    grey = (np.rint(values * 255) if white == 1 else values // ((white + 1) // 256)).astype(np.uint8)
    zero_is_white = tiff_tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0
    return Image.fromarray(255 - grey if zero_is_white else grey)


def _check_16_bit_colour(image: Image.Image, name: str) -> None:
    """Pillow has kept only the high byte of each sample."""
    brightest = max(image.getchannel(band).getextrema()[1] for band in image.getbands() if band != "A")
    if brightest < _MIN_BRIGHTNESS * 256:  # type: ignore[operator]
        raise _unknown_range(name, "16-bit values that are all below 4096")


def _unknown_range(name: str, values: str) -> BadRow:
    return BadRow(
        f"{name} has {values}, so it is not known which is black and which is white. "
        "Scale them to between 0 and 255, and save it with 8 bits a channel."
    )
