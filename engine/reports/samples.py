"""The same held-out prompts' answers at the start of a run and at a later evaluation."""

import base64
import collections
import io
from typing import Any, NamedTuple

import soundfile

from forktune.data.errors import BadRow
from forktune.data.media import decoding
from forktune.engine.store.folder import RunFolder

_THUMBNAIL_PIXELS = 256
_AUDIO_RATE = 16_000


class Pair(NamedTuple):
    prompt: str
    images: list[str]
    audios: list[str]
    before: str | None
    after: str | None
    place: str | None  # at the start


def side_by_side(folder: RunFolder, count: int, step: int) -> list[Pair]:
    """Take the last answers up to `step`.

    Without held-out data, show the last step's rollouts, which have nothing to be compared with.
    """
    at_start: list[dict[str, Any]] = []
    latest: dict[str, list[dict[str, Any]]] = collections.defaultdict(list)  # by split
    for sample in folder.records("samples.jsonl"):
        if sample["step"] > step:
            break
        kept = latest[sample["split"]] if sample["step"] else at_start
        if kept and kept[0]["step"] != sample["step"]:
            kept.clear()
        kept.append(sample)

    pairs: list[tuple[dict[str, Any], dict[str, Any]]]
    if not at_start:
        pairs = [({}, sample) for sample in latest["train"]]
    elif [sample["prompt"] for sample in at_start] == [sample["prompt"] for sample in latest["eval"]]:
        pairs = list(zip(at_start, latest["eval"], strict=True))
    else:
        pairs = [(sample, {}) for sample in at_start]

    stride = max(1, len(pairs) // count)
    shown = []
    for before, after in pairs[::stride][:count]:
        row = after or before  # the data and its media may have moved since the start
        media = row.get("images", []), row.get("audios", [])
        shown.append(Pair(row["prompt"], *media, _text(before), _text(after), before.get("place")))
    return shown


def _text(sample: dict[str, Any]) -> str | None:
    if not sample:
        return None
    return sample["response"] + (f"\n[reward {sample['reward']:.3g}]" if "reward" in sample else "")


def embedded(path: str, kind: str) -> str | None:
    """Return an image or audio clip as a data URL, encoded afresh; None if its file has gone."""
    buffer = io.BytesIO()
    try:
        if kind == "image":
            image = decoding.load_image(path, max_pixels=(4 * _THUMBNAIL_PIXELS) ** 2)
            image.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
            image.save(buffer, "JPEG", quality=90)
        else:
            soundfile.write(buffer, decoding.load_audio(path, _AUDIO_RATE), _AUDIO_RATE, format="WAV")
    except BadRow:
        return None
    return data_url(buffer.getvalue(), "image/jpeg" if kind == "image" else "audio/wav")


def data_url(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
