"""The kinds of media that a row may have, in one table. Reading, rendering and scoring go through its rows."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from forktune.data.example import MediaFile
from forktune.data.media import corruptions
from forktune.data.media.audio import load_audio
from forktune.data.media.decoding import Decoded, load_image
from forktune.data.media.video import Video, load_video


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
        corrupt=corruptions.corrupt_image,
        in_size_of=corruptions.image_in_size_of,
    ),
    "audio": Modality(
        plural="audio clips",
        endings=(".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac"),
        file_tag="audio",
        processor_part="feature_extractor",
        tower_config="audio_config",
        decode=load_audio,
        processor_arguments=lambda clips, rate: {"audio": clips, "sampling_rate": rate},
        corrupt=corruptions.corrupt_audio,
        in_size_of=corruptions.audio_in_size_of,
    ),
    "video": Modality(
        plural="videos",
        endings=(".mp4", ".m4v", ".mov", ".mkv", ".avi", ".webm", ".mpg", ".mpeg"),
        file_tag="video",
        processor_part="video_processor",
        tower_config="vision_config",
        decode=lambda file, *_: load_video(file),
        processor_arguments=lambda videos, _: {"videos": [[one.frames for one in videos]], **video_options(videos)},
        corrupt=corruptions.corrupt_video,
        in_size_of=corruptions.video_in_size_of,
    ),
}


def decode(media: Mapping[str, list[MediaFile]], sampling_rate: int, max_audio_samples: int | None = None) -> Decoded:
    return {
        kind: [MODALITIES[kind].decode(file, sampling_rate, max_audio_samples) for file in files]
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
