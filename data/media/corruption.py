"""mDPO's corrupted media. Each keeps its size or length, so the prompt keeps its tokens."""

import math

import numpy as np
from PIL import Image


def corrupt_image(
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


def corrupt_audio(
    samples: np.ndarray, method: str, crop_range: tuple[float, float], random: np.random.Generator
) -> np.ndarray:
    if method == "noise":
        return (random.standard_normal(len(samples)) * samples.std()).astype(np.float32)
    silent = np.zeros_like(samples)
    if method == "crop":  # stretching the piece back, as an image's is, would change its pitch
        length = max(1, round(len(samples) * random.uniform(*crop_range)))
        start = int(random.integers(len(samples) - length + 1))
        silent[start : start + length] = samples[start : start + length]
    return silent
