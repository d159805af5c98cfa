"""Opening MP4, WebM and their like with PyAV."""

import contextlib
from collections.abc import Iterator
from typing import IO, Any

import av

from forktune.data.errors import BadRow

# FFmpeg knows hundreds more. Among them are playlists, which would have it open other files and addresses.
_FORMATS = "mov,matroska,avi,mpeg,mpegts,flv,asf,ogg,gif,aac,amr,wav,caf"
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
MISSING_SECONDS = 1.0  # a file that ends so long before its header says is cut short


@contextlib.contextmanager
def first_stream(content: IO[bytes], kind: str, name: str, fix: str) -> Iterator[Any]:
    """Yield the file's first audio or video stream. What FFmpeg raises meanwhile becomes a `BadRow` with this `fix`."""
    try:
        with av.open(content, "r", options=_OPTIONS, metadata_errors="ignore") as container:
            streams = [
                stream
                for stream in container.streams
                if stream.type == kind
                and stream.codec_context is not None
                and av.stream.Disposition.attached_pic not in stream.disposition  # a song's cover is no video
            ]
            if not streams:
                raise BadRow(f"{name} has no {kind} track that can be decoded. {fix}")
            yield streams[0]
    except (av.FFmpegError, OSError) as error:
        raise BadRow(f"{name} cannot be decoded ({error.strerror}). {fix}") from None


def start_of(stream: Any) -> float:
    """Return the time on the stream's own clock, in seconds, at which it begins."""
    return float((stream.start_time or 0) * stream.time_base)


def seek(stream: Any, seconds: float) -> None:
    """Go to the last key frame before this time on the stream's clock."""
    stream.container.seek(int(seconds / stream.time_base), stream=stream)


def cut_short(name: str) -> BadRow:
    return BadRow(f"{name} is cut short: it ends before its header says. Copy it again.")
