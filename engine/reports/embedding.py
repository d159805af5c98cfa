"""Users' text and media as a page holds them, within bounds on its size."""

import base64
import io
from dataclasses import dataclass, field
from typing import Any

import soundfile

from forktune.data.errors import BadRow
from forktune.data.media import audio, decoding, locating, video
from forktune.engine.config import schema
from forktune.engine.reports.samples import ShownTurn

_MEDIA_BYTES = 16 * 2**20
_LARGE_PIXELS, _SMALL_PIXELS = 1024, 256  # of the longer side
_AUDIO_RATE = 16_000
_CHARACTERS = 6000  # of a prompt, an answer or a whole episode
_TURNS = 30


def shortened(text: str, limit: int = _CHARACTERS) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[{len(text) - limit:,} characters are left out]\n{text[-limit // 2 :]}"


def shortened_turns(turns: list[ShownTurn]) -> list[ShownTurn]:
    if len(turns) > _TURNS:
        gap = ShownTurn(None, f"[{len(turns) - _TURNS} turns are left out]", [])
        turns = [*turns[: _TURNS // 2], gap, *turns[-_TURNS // 2 :]]
    is_long = sum(len(turn.text) for turn in turns) > _CHARACTERS
    return [turn._replace(text=shortened(turn.text, _CHARACTERS // len(turns))) for turn in turns] if is_long else turns


@dataclass
class Embedder:
    """Encodes one page's media afresh. Images are large until half of its room is used."""

    data: schema.Data
    room: int = _MEDIA_BYTES
    _urls: dict[Any, str | None] = field(default_factory=dict)

    def __call__(self, logged: str | list[str], kind: str) -> tuple[str | None, str]:
        """Return a data URL, or else None and the reason."""
        pixels = _LARGE_PIXELS if self.room > _MEDIA_BYTES / 2 else _SMALL_PIXELS
        key = kind, str(logged), pixels
        if self.room > 0 and key not in self._urls:
            self._urls[key] = self._encoded(logged, kind, pixels)
        url = self._urls.get(key, "")
        if url is None:
            return None, "has gone"
        if not 0 < len(url) <= self.room:
            self.room -= _MEDIA_BYTES // 100  # so that the page's time is bounded too
            return None, "is left out, to keep this page small"
        self.room -= len(url)
        return url, ""

    def _encoded(self, logged: str | list[str], kind: str, pixels: int) -> str | None:
        buffer = io.BytesIO()
        try:
            file = locating.from_logs(logged, kind)
            if kind == "video":
                small = locating.with_settings(file, kind, _SMALL_PIXELS**2, self.data.video.sampling)
                return data_url(video.as_webm(video.load_video(small)), "video/webm")
            if kind == "audio":
                soundfile.write(buffer, audio.load_audio(file, _AUDIO_RATE), _AUDIO_RATE, format="MP3")
                return data_url(buffer.getvalue(), "audio/mpeg")
            image = decoding.load_image(file, max_pixels=_LARGE_PIXELS**2)
        except BadRow:
            return None
        image.thumbnail((pixels, pixels))
        image.save(buffer, "JPEG", quality=85)
        return data_url(buffer.getvalue(), "image/jpeg")


def data_url(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
