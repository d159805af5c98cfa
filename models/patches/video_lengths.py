"""Videos of different lengths in one pass, for a model that expects them all to have as many frames."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from forktune.models import families


@contextlib.contextmanager
def without_padding(model: Any) -> Iterator[None]:
    """Within this, the frames of zeros that `stack_media` adds give no features. No normalised frame is all zeros."""
    if not families.pads_videos(model.config):
        yield
        return
    features_of = model.base_model.get_video_features

    def of_each_video(videos: Tensor, **options: Any) -> Any:  # [videos, frames, 3, height, width]
        first, *others = (features_of(video[video.flatten(1).any(1)][None], **options) for video in videos)
        first.pooler_output = torch.cat([one.pooler_output for one in (first, *others)], dim=1)  # [1, tokens, H]
        return first

    model.base_model.get_video_features = of_each_video
    try:
        yield
    finally:
        del model.base_model.get_video_features
