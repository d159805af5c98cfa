"""Media as a vLLM server takes them. They go as decoded here, and without loss, so that both sides see the same."""

import base64
import io
from typing import Any

import soundfile
from PIL import Image

from forktune.data.example import MediaFile
from forktune.data.media import modalities


def content_parts(files: dict[str, list[MediaFile]], sampling_rate: int) -> list[dict[str, str]]:
    return [
        {"type": f"{kind}_url", "url": _data_url(kind, medium, sampling_rate)}
        for kind, media in modalities.decode(files, sampling_rate).items()
        for medium in media
    ]


def _data_url(kind: str, medium: Any, sampling_rate: int) -> str:
    if kind == "image":
        return f"data:image/png;base64,{_png(medium)}"
    if kind == "video":  # vLLM's form for frames that have been sampled already. It reads them in any format.
        return f"data:video/jpeg;base64,{','.join(map(_png, medium.images))}"
    file = io.BytesIO()
    soundfile.write(file, medium, sampling_rate, "FLOAT", format="WAV")
    return f"data:audio/wav;base64,{base64.b64encode(file.getvalue()).decode()}"


def _png(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return base64.b64encode(file.getvalue()).decode()
