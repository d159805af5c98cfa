"""The kinds of media that a row may have, in one table. Reading, rendering and scoring go through its rows.

mDPO's corruptions keep an image's size, a clip's length and a video's frames and times, so the prompt keeps its tokens.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.random import default_rng
from PIL import Image

from forktune.data.example import MediaFile
from forktune.data.media.audio import load_audio
from forktune.data.media.decoding import Decoded, load_image
from forktune.data.media.video import Video, load_video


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


def _image_in_size_of(own: Image.Image, other: Image.Image) -> Image.Image:
    return other.resize(own.size, Image.Resampling.BILINEAR)


def _video_in_size_of(own: Video, other: Video) -> Video:
    size, frames = own.images[0], other.images
    picked = np.linspace(0, len(frames) - 1, len(own.frames)).round().astype(int)
    return own.with_images([_image_in_size_of(size, frames[index]) for index in picked])


def video_options(videos: list[Video]) -> dict[str, Any]:
    """Tell a processor that the frames have been sampled, and when."""
    return {"do_sample_frames": False, "video_metadata": [video.metadata() for video in videos]}


class Modality(NamedTuple):
    plural: str  # in messages. Its column is the kind's name with an s.
    endings: tuple[str, ...]  # of the files that decode
    file_tag: str  # Qwen-VL's and ms-swift's way to name a file in the text, as in <img>a.png</img>
    processor_part: str  # the attribute that a processor has if it takes this kind
    tower_config: str  # the attribute of a model's config, which is None if the model lacks the tower
    decode: Callable[[MediaFile, int, int | None], Any]  # takes the sampling rate and the most samples too
    processor_arguments: Callable[[list[Any], int], dict[str, Any]]  # from decoded values and the sampling rate
    corrupt: Callable[[Any, str, tuple[float, float], np.random.Generator], Any]
    in_size_of: Callable[[Any, Any], Any]  # gives the second value the size of the first


MODALITIES = {
    "image": Modality(
        plural="images",
        endings=(".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".heic", ".heif"),
        file_tag="img",
        processor_part="image_processor",
        tower_config="vision_config",
        decode=lambda file, *_: load_image(file),
        processor_arguments=lambda images, _: {"images": [images]},
        corrupt=corrupt_image,
        in_size_of=_image_in_size_of,
    ),
    "audio": Modality(
        plural="audio clips",
        endings=(".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac"),
        file_tag="audio",
        processor_part="feature_extractor",
        tower_config="audio_config",
        decode=load_audio,
        processor_arguments=lambda clips, rate: {"audio": clips, "sampling_rate": rate},
        corrupt=corrupt_audio,
        in_size_of=lambda own, other: np.pad(other[: len(own)], (0, max(0, len(own) - len(other)))),
    ),
    "video": Modality(
        plural="videos",
        endings=(".mp4", ".m4v", ".mov", ".mkv", ".avi", ".webm", ".mpg", ".mpeg"),
        file_tag="video",
        processor_part="video_processor",
        tower_config="vision_config",
        decode=lambda file, *_: load_video(file),
        processor_arguments=lambda videos, _: {"videos": [[one.frames for one in videos]], **video_options(videos)},
        corrupt=corrupt_video,
        in_size_of=_video_in_size_of,
    ),
}


def decode(media: Mapping[str, list[MediaFile]], sampling_rate: int, longest_clip: int | None = None) -> Decoded:
    return {
        kind: [MODALITIES[kind].decode(file, sampling_rate, longest_clip) for file in files]
        for kind, files in media.items()
    }


def corrupt(
    decoded: Decoded,
    methods: Mapping[str, str],
    crop_range: tuple[float, float],
    random: np.random.Generator,
    others: Decoded,
) -> Decoded:
    """Corrupt each of the media by the method named for its kind.

    `others` has as many of another row's, for each kind whose method is "other".
    """
    corrupted = {}
    for kind, values in decoded.items():
        if methods[kind] == "other":
            corrupted[kind] = list(map(MODALITIES[kind].in_size_of, values, others[kind]))
        else:
            corrupted[kind] = [MODALITIES[kind].corrupt(value, methods[kind], crop_range, random) for value in values]
    return corrupted
