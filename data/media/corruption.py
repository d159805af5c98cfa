"""mDPO's corrupted media. Each keeps its size or length, so the prompt keeps its tokens."""

import math
from collections.abc import Mapping

import numpy as np
from PIL import Image

from forktune.data.media.decoding import Decoded

_KEPT_FRACTION = (0.01, 0.2)  # the range of what a crop keeps, of the area or of the time


def corrupt(decoded: Decoded, methods: Mapping[str, str], random: np.random.Generator) -> Decoded:
    """Corrupt each picture and clip by the method named for its kind."""
    corrupted = {}
    for kind, values in decoded.items():
        corrupt_one = _image if kind == "image" else _audio
        corrupted[kind] = [corrupt_one(value, methods[kind], random) for value in values]
    return corrupted


def _image(image: Image.Image, method: str, random: np.random.Generator) -> Image.Image:
    if method == "blank":
        return Image.new("RGB", image.size)
    if method == "noise":
        return Image.fromarray(random.integers(0, 256, (image.height, image.width, 3), dtype=np.uint8))
    area = image.width * image.height * random.uniform(*_KEPT_FRACTION)
    aspect = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
    width = min(image.width, max(1, round(math.sqrt(area * aspect))))
    height = min(image.height, max(1, round(math.sqrt(area / aspect))))
    left = int(random.integers(image.width - width + 1))
    top = int(random.integers(image.height - height + 1))
    return image.crop((left, top, left + width, top + height)).resize(image.size, Image.Resampling.BILINEAR)


def _audio(samples: np.ndarray, method: str, random: np.random.Generator) -> np.ndarray:
    if method == "noise":
        return (random.standard_normal(len(samples)) * samples.std()).astype(np.float32)
    silent = np.zeros_like(samples)
    if method == "crop":  # stretching the piece back, as a picture's is, would change its pitch
        length = max(1, round(len(samples) * random.uniform(*_KEPT_FRACTION)))
        start = int(random.integers(len(samples) - length + 1))
        silent[start : start + length] = samples[start : start + length]
    return silent
