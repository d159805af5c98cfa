"""mDPO's corrupted media. Each keeps its size or length, so the prompt keeps its tokens."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from forktune.data.media.decoding import Decoded


def corrupt(
    decoded: Decoded,
    methods: Mapping[str, str],
    crop_range: tuple[float, float],
    random: np.random.Generator,
    others: Decoded,
) -> Decoded:
    """Corrupt each picture and clip by the method named for its kind.

    `others` has as many of another row's, for each kind whose method is "other".
    """
    corrupted = {}
    for kind, values in decoded.items():
        if methods[kind] == "other":
            corrupted[kind] = [_in_size_of(value, other) for value, other in zip(values, others[kind], strict=True)]
        else:
            corrupt_one = _image if kind == "image" else _audio
            corrupted[kind] = [corrupt_one(value, methods[kind], crop_range, random) for value in values]
    return corrupted


def _in_size_of(own: Any, other: Any) -> Any:
    if isinstance(own, Image.Image):
        return other.resize(own.size, Image.Resampling.BILINEAR)
    return np.pad(other[: len(own)], (0, max(0, len(own) - len(other))))


def _image(
    image: Image.Image, method: str, crop_range: tuple[float, float], random: np.random.Generator
) -> Image.Image:
    if method == "blank":
        return Image.new("RGB", image.size)
    if method == "noise":
        return Image.fromarray(random.integers(0, 256, (image.height, image.width, 3), dtype=np.uint8))
    area = image.width * image.height * random.uniform(*crop_range)
    aspect = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
    width = min(image.width, max(1, round(math.sqrt(area * aspect))))
    height = min(image.height, max(1, round(math.sqrt(area / aspect))))
    left = int(random.integers(image.width - width + 1))
    top = int(random.integers(image.height - height + 1))
    return image.crop((left, top, left + width, top + height)).resize(image.size, Image.Resampling.BILINEAR)


def _audio(
    samples: np.ndarray, method: str, crop_range: tuple[float, float], random: np.random.Generator
) -> np.ndarray:
    if method == "noise":
        return (random.standard_normal(len(samples)) * samples.std()).astype(np.float32)
    silent = np.zeros_like(samples)
    if method == "crop":  # stretching the piece back, as a picture's is, would change its pitch
        length = max(1, round(len(samples) * random.uniform(*crop_range)))
        start = int(random.integers(len(samples) - length + 1))
        silent[start : start + length] = samples[start : start + length]
    return silent
