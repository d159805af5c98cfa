"""A video as the few frames that a model is shown, with their times. Only those frames are ever kept."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import av
import numpy as np
from PIL import Image, ImageOps

from forktune.data import limits
from forktune.data.errors import BadRow
from forktune.data.example import FrameSampling, MediaFile
from forktune.data.media import containers, images
from forktune.data.media.decoding import load_image, opened, seconds_within, stretch_of

_FEWEST_FRAMES = 4  # as Qwen-VL has it, so that even a short video shows motion
_FRAME_PIXELS = 1920 * 1080  # without data.max_pixels. Processors scale a frame down to less than this.
_WORTH_A_SEEK = 5.0  # seconds. Over a shorter gap, a seek may only lead back to a key frame that has been passed.
_FIX = "Save it as MP4 or WebM."


@dataclass(frozen=True)
class Video:
    """Four frames of a two-second video at 30 a second have the `indices` 0, 20, 39 and 59, of a `length` of 60."""

    frames: np.ndarray  # uint8, [frames, height, width, 3]
    indices: list[int]
    length: int
    fps: float  # the file's own

    @property
    def seconds(self) -> float:
        return self.length / self.fps

    @property
    def images(self) -> list[Image.Image]:
        return [Image.fromarray(frame) for frame in self.frames]

    def with_images(self, frames: Sequence[Image.Image]) -> "Video":
        return replace(self, frames=np.stack([np.asarray(frame) for frame in frames]))

    def metadata(self) -> dict[str, Any]:
        """Return transformers' `VideoMetadata`, without which a processor takes the frames to be 1/24 s apart."""
        _, height, width, _ = self.frames.shape
        times = {"fps": self.fps, "duration": self.seconds, "frames_indices": list(self.indices)}
        return {"total_num_frames": self.length, "height": height, "width": width, **times}


def load_video(file: MediaFile) -> Video:
    sampling = file.sampling or FrameSampling()
    max_pixels = file.max_pixels or _FRAME_PIXELS
    if file.frames:
        name = "the list of frames"
        length = _length(seconds_within(stretch_of(file), len(file.frames) / sampling.fps, name), sampling.fps)
        listed = file.frames[int(stretch_of(file).offset * sampling.fps) :]
        indices = _evenly_spaced(length, min(length, sampling.max_frames))
        frames = (load_image(listed[index], max_pixels) for index in indices)
        return Video(_stacked(frames, len(indices), name), indices, length, sampling.fps)

    content, name = opened(file, "video")
    with content, containers.first_stream(content, "video", name, _FIX) as stream:
        images.check_size((stream.width or 1, stream.height or 1), name, max_pixels)
        fps = float(stream.guessed_rate or stream.average_rate or 1)
        length = _length(seconds_within(stretch_of(file), _seconds(stream, name), name), fps)
        count = min(max(int(length / fps * sampling.fps), _FEWEST_FRAMES), sampling.max_frames, length)
        indices = _evenly_spaced(length, count)
        start = containers.start_of(stream) + stretch_of(file).offset
        times = [start + (index + 0.5) / fps for index in indices]  # mid-frame, which no rounding of times can miss
        frames = (_upright(frame, stream, name, max_pixels) for frame in _frames_at(stream, times, name))
        return Video(_stacked(frames, len(indices), name), indices, length, fps)


def _length(seconds: float, fps: float) -> int:
    return max(1, round(seconds * fps))


def _evenly_spaced(length: int, count: int) -> list[int]:
    """A lone frame comes twice, since Qwen-VL takes them in pairs."""
    return np.linspace(0, length - 1, max(2, count)).round().astype(int).tolist()


def _seconds(stream: Any, name: str) -> float:
    """WebM has no length for a track, and a browser's recording none for the file, so the last packets must say."""
    if stream.duration:
        return float(stream.duration * stream.time_base)
    container = stream.container
    declared = (container.duration or 0) / av.time_base
    if declared > _WORTH_A_SEEK:
        containers.seek(stream, declared - _WORTH_A_SEEK)
    ends = {stream: 0.0}
    for packet in container.demux():
        if packet.pts is not None:
            end = float((packet.pts + (packet.duration or 0)) * packet.time_base)
            ends[packet.stream] = max(ends.get(packet.stream, 0.0), end)
    if max(ends.values()) < declared - containers.MISSING_SECONDS:
        raise containers.cut_short(name)
    containers.seek(stream, containers.start_of(stream))
    return ends[stream] - containers.start_of(stream)


def _frames_at(stream: Any, times: list[float], name: str) -> Iterator[Any]:
    """Yield the frame that is on the screen at each time. In a screen's recording, one may stay there for long."""
    frames = stream.container.decode(stream)
    shown, upcoming = None, next(frames, None)
    if upcoming is None or upcoming.time is None:
        raise BadRow(f"{name} has no frame with a time. {_FIX}")
    for time in times:
        if upcoming is not None and time - upcoming.time > _WORTH_A_SEEK:
            frames, upcoming = _from_before(stream, time)
        while upcoming is not None and (shown is None or upcoming.time <= time):
            shown, upcoming = upcoming, next(frames, None)
        if shown is None or (upcoming is None and time - _end_of(shown) > containers.MISSING_SECONDS):
            raise containers.cut_short(name)
        if shown.is_corrupt:  # FFmpeg has made up the parts that it could not read
            raise BadRow(f"{name} is damaged at {shown.time:.1f} s. Copy it again.")
        yield shown


def _from_before(stream: Any, time: float) -> tuple[Iterator[Any], Any]:
    """Return a frame from before `time`, and those after it. In a file without an index, a seek may land too late."""
    start, earlier = containers.start_of(stream), 0.0
    while True:
        containers.seek(stream, max(start - 1, time - earlier))
        frames = stream.container.decode(stream)
        first = next(frames, None)
        if (first is not None and first.time <= time) or time - earlier < start:
            return frames, first
        earlier = 2 * earlier + 1


def _end_of(frame: Any) -> float:
    return frame.time + float((frame.duration or 0) * frame.time_base)


def _upright(frame: Any, stream: Any, name: str, max_pixels: int) -> Image.Image:
    """A phone stores an upright video on its side, and a DVD's pixels are not square."""
    image = frame.to_image(width=round(frame.width * (stream.sample_aspect_ratio or 1)), height=frame.height)
    image = images.upright_rgb(image, name, max_pixels)
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return image
    # It takes (x, y) to (xx·x + yx·y, xy·x + yy·y).
    (xx, xy, _), (yx, yy, _), _ = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)
    if abs(xy) > abs(xx):
        image, xx, yy = image.transpose(Image.Transpose.TRANSPOSE), yx, xy
    image = ImageOps.mirror(image) if xx < 0 else image
    return ImageOps.flip(image) if yy < 0 else image


def _stacked(frames: Iterator[Image.Image], count: int, name: str) -> np.ndarray:
    """All get the first one's size. A call's recording changes its resolution on the way."""
    first = next(frames)
    if count * first.width * first.height > limits.VIDEO_PIXELS:
        raise BadRow(
            f"{count} frames of {name} have more than {limits.VIDEO_PIXELS:,} pixels. "
            "Lower data.max_pixels or data.video.max_frames."
        )
    stacked = np.empty((count, first.height, first.width, 3), np.uint8)
    stacked[0] = np.asarray(first)
    for number, frame in enumerate(frames, 1):
        stacked[number] = np.asarray(frame.resize(first.size, Image.Resampling.BICUBIC))
    return stacked


def as_webm(video: Video) -> bytes:
    """Return a file that plays just the sampled frames, for as long as the video lasts."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="webm") as container:
        rate = Fraction(len(video.frames) / video.seconds).limit_denominator(10**5)
        stream = container.add_stream("libvpx-vp9", rate, {"crf": "24", "b": "0", "deadline": "realtime"})
        assert isinstance(stream, av.VideoStream)
        _, stream.height, stream.width, _ = video.frames.shape
        for frame in video.frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return buffer.getvalue()
