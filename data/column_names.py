"""The names that columns go by, and finding a value by its name. This module is light enough to import before torch."""

import contextlib
import functools
import json
import math
from collections.abc import Mapping
from typing import Any

# Our name for a role, and the names it goes by. Where a row has several, the earliest wins.
ROLES = {
    "prompt": ("prompt", "question", "instruction", "query", "input", "problem"),
    "messages": ("messages", "conversations", "conversation"),
    "chosen": ("chosen", "chosen_messages", "preferred_output"),
    "rejected": ("rejected", "rejected_messages", "non_preferred_output"),
    "completion": ("completion", "response", "output", "answer"),
    "text": ("text",),
    "label": ("label", "kto_tag"),
    "videos": ("videos", "video", "video_path"),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "images": ("images", "image", "img_path", "image_path"),
    "audios": ("audios", "audio", "audio_path", "audio_filepath"),
    "corrupted_images": ("corrupted_images", "rejected_images"),
    "corrupted_audios": ("corrupted_audios", "rejected_audios"),
    "corrupted_videos": ("corrupted_videos", "rejected_videos"),
}
TRANSCRIPTS = ("sentence", "transcription", "transcript", "text")  # further names of the completion, for Whisper
_OF_OTHER_FORMATS = {"response_0", "response_1", "human_ref_a", "human_ref_b", "conversation_a", "conversation_b"}


@functools.lru_cache(maxsize=4096)
def normalise(name: str) -> str:
    return "_".join(str(name).lower().split())


def known_names(mapping: Mapping[str, str | None]) -> set[str]:
    builtin = {name for names in ROLES.values() for name in names} | _OF_OTHER_FORMATS
    return builtin | {normalise(name) for name in mapping.values() if name}


def lookup(fields: Mapping[str, Any], name: str) -> Any:
    """Return a column's value, whatever the case and spacing of its name; None if the row has no such column.

    The name may be a dotted path into a column's objects, such as `reward_model.ground_truth`.
    """
    by_name = {normalise(key): value for key, value in fields.items()}
    column, dot, path = name.partition(".")
    if normalise(name) in by_name or not dot:
        return by_name.get(normalise(name))
    inner = by_name.get(normalise(column))
    if isinstance(inner, str):  # as in a CSV cell
        with contextlib.suppress(ValueError, RecursionError):
            inner = json.loads(inner)
    if isinstance(inner, list):
        inner = {str(index): item for index, item in enumerate(inner)}
    return lookup(inner, path) if isinstance(inner, Mapping) else None


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def as_number(value: Any) -> float | None:
    """Return the finite number that a cell holds, or None."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None
