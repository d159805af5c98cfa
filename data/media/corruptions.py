"""mDPO's corruptions. They keep an image's size, a clip's length and a video's frames, and so the prompt's tokens."""

import dataclasses
import math

import numpy as np
from numpy.random import default_rng
from PIL import Image

from forktune.data.media.video import Video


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


def corrupt_video(video: Video, method: str, crop_range: tuple[float, float], random: np.random.Generator) -> Video:
    if method == "reverse":
        return dataclasses.replace(video, frames=video.frames[::-1].copy())
    if method == "crop":  # the same part of every frame
        seed = random.integers(2**63)
        return video.with_images([corrupt_image(one, method, crop_range, default_rng(seed)) for one in video.images])
    return video.with_images([corrupt_image(one, method, crop_range, random) for one in video.images])


def image_in_size_of(own: Image.Image, other: Image.Image) -> Image.Image:
    return other.resize(own.size, Image.Resampling.BILINEAR)


def audio_in_size_of(own: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.pad(other[: len(own)], (0, max(0, len(own) - len(other))))


def video_in_size_of(own: Video, other: Video) -> Video:
    size, frames = own.images[0], other.images
    picked = np.linspace(0, len(frames) - 1, len(own.frames)).round().astype(int)
    return own.with_images([image_in_size_of(size, frames[index]) for index in picked])
