"""Decoding audio, a block at a time, so that a clip is never held at its own rate and channels."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import av
import numpy as np
import soundfile
import soxr

from forktune.data import limits
from forktune.data.errors import BadRow, SkipRow
from forktune.data.example import MediaFile
from forktune.data.media import containers
from forktune.data.media.decoding import opened, seconds_within, stretch_of

_BLOCK_SAMPLES = 2**22
_RUN_UP_SECONDS = 0.5  # after a seek, a lossy decoder needs some packets before its samples are right
_FIX = "Save it as WAV, FLAC, MP3, OGG or M4A."


class _Source(NamedTuple):
    rate: int
    seconds: float | None  # of the whole file, where its header says so exactly
    blocks: Iterator[np.ndarray]  # mono, from the stretch's offset on


class _SoundStream(soundfile.SoundFile):
    def seekable(self) -> bool:
        """Otherwise soundfile seeks after each read, which restarts an MP3's decoder and changes the next samples."""
        return False


def load_audio(file: MediaFile | str, sampling_rate: int, max_audio_samples: int | None = None) -> np.ndarray:
    """Return the clip as mono float32 samples at `sampling_rate`. One over `max_audio_samples` is not decoded."""
    content, name = opened(file, "audio")
    stretch = stretch_of(file)

    def check_length(seconds: float) -> None:
        if seconds > limits.AUDIO_SECONDS:
            raise BadRow(f"{name} is longer than the limit of {limits.AUDIO_SECONDS} s. Split it.")
        # With a sample to spare, so that the renderer decides by the real count where it is a matter of one.
        if max_audio_samples is not None and seconds * sampling_rate >= max_audio_samples + 1:
            raise longer_than_window(seconds, max_audio_samples / sampling_rate)

    with content, _source(content, name, stretch.offset, stretch.duration) as source:
        if source.seconds is not None:
            check_length(seconds_within(stretch, source.seconds, name))
        resampler = soxr.ResampleStream(source.rate, sampling_rate, num_channels=1)
        wanted = math.ceil((stretch.duration or limits.AUDIO_SECONDS + 1) * source.rate - 1e-6)
        pieces, count = [], 0
        for block in source.blocks:
            block = block[: wanted - count]
            count += len(block)
            pieces.append(block if source.rate == sampling_rate else resampler.resample_chunk(block))
            if count == wanted or count > limits.AUDIO_SECONDS * source.rate:
                break
        pieces.append(resampler.resample_chunk(np.zeros(0, np.float32), last=True))
    check_length(seconds_within(stretch, stretch.offset + count / source.rate, name))
    samples = np.concatenate(pieces)
    if not np.isfinite(samples).all():
        raise BadRow(f"{name} holds samples that are not finite. Replace it.")
    return samples


def longer_than_window(seconds: float, window_seconds: float) -> SkipRow:
    detail = f"the clip lasts {seconds:.1f} s, and the encoder hears {window_seconds:g} s"
    return SkipRow("a clip is longer than the encoder's window", detail)


@contextlib.contextmanager
def _source(content: IO[bytes], name: str, offset: float, duration: float | None) -> Iterator[_Source]:
    """libsndfile reads the formats that it knows, as it does for `datasets` and librosa. FFmpeg reads the others."""
    try:
        clip = _SoundStream(content)
    except soundfile.LibsndfileError:
        content.seek(0)
        with containers.first_stream(content, "audio", name, _FIX) as stream:
            yield _from_container(stream, name, offset)
        return
    try:
        with clip:
            yield _Source(clip.samplerate, clip.frames / clip.samplerate, _read_blocks(clip, offset, duration))
    except soundfile.LibsndfileError as error:
        raise BadRow(f"{name} cannot be decoded ({error.error_string}). {_FIX}") from None


def _read_blocks(clip: soundfile.SoundFile, offset: float, duration: float | None) -> Iterator[np.ndarray]:
    if offset:
        run_up = round(min(offset, _RUN_UP_SECONDS) * clip.samplerate)
        clip.seek(round(offset * clip.samplerate) - run_up)
        clip.read(run_up, dtype="float32")
    frames = min(_BLOCK_SAMPLES // clip.channels, math.ceil((duration or limits.AUDIO_SECONDS) * clip.samplerate))
    while len(block := clip.read(frames, dtype="float32", always_2d=True)):
        yield block.mean(axis=1)  # [frames, channels] to [frames]


def _from_container(stream: Any, name: str, offset: float) -> _Source:
    frames = stream.container.decode(stream)
    first = next(frames, None)
    start = offset + ((first and first.time) or 0)  # the first sample is often not at 0 on the stream's clock
    if first is not None and offset > _RUN_UP_SECONDS:
        containers.seek(stream, start - _RUN_UP_SECONDS)
        frames = stream.container.decode(stream)
        first = next(frames, None)
    if first is None:
        raise BadRow(f"{name} has no sound{' at its offset' if offset else ''}. Replace it.")
    rate = first.sample_rate  # under HE-AAC, twice the header's

    def blocks() -> Iterator[np.ndarray]:
        to_floats = av.AudioResampler("fltp", rate=rate)
        before_start = max(0, round((start - (first.time or 0)) * rate)) if offset else 0
        for frame in itertools.chain([first], frames):
            for converted in to_floats.resample(frame):
                mono = converted.to_ndarray().mean(axis=0)  # [channels, frames] to [frames]
                yield mono[before_start:]
                before_start = max(0, before_start - len(mono))
        # Other formats have an index that shows it, or only guess their length.
        container = stream.container
        is_declared = "webm" in container.format.name and len(container.streams) == 1 and container.duration
        if is_declared and (frame.time or 0) < container.duration / av.time_base - containers.MISSING_SECONDS:
            raise containers.cut_short(name)

    return _Source(rate, None, blocks())
