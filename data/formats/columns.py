"""Which of a row's columns plays which role."""

import contextlib
import json
import math
from collections.abc import Mapping
from typing import Any

from forktune.data import limits
from forktune.data.errors import BadRow

# Our name for a role, and the names it goes by. Where a row has several, the earliest wins.
ROLES = {
    "prompt": ("prompt", "question", "instruction", "query", "input"),
    "messages": ("messages", "conversations", "conversation"),
    "chosen": ("chosen", "chosen_messages", "preferred_output"),
    "rejected": ("rejected", "rejected_messages", "non_preferred_output"),
    "completion": ("completion", "response", "output", "answer"),
    "label": ("label", "kto_tag"),
    "videos": ("videos", "video", "video_path"),
    "system": ("system", "system_prompt"),
    "tools": ("tools",),
    "images": ("images", "image", "img_path", "image_path"),
    "audios": ("audios", "audio", "audio_path"),
    "corrupted_images": ("corrupted_images",),
    "corrupted_audios": ("corrupted_audios",),
}
_OF_OTHER_FORMATS = {"response_0", "response_1", "human_ref_a", "human_ref_b", "conversation_a", "conversation_b"}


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
    return value is None or (isinstance(value, str | list) and not value)


def as_number(value: Any) -> float | None:
    """Return the finite number that a cell holds, or None."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


class Columns:
    """A view of one row by role. It remembers what was read, so that the rest can be reported as unused."""

    def __init__(self, fields: Any, mapping: Mapping[str, str | None]) -> None:
        if isinstance(fields, BadRow):
            raise fields
        if not isinstance(fields, Mapping):
            raise BadRow(f"a row must be an object with named columns, not a {type(fields).__name__}.")
        _check_nesting(fields)
        self.fields = fields
        self.mapping = mapping
        self.by_name = {normalise(key): value for key, value in fields.items()}
        if len(self.by_name) < len(fields):
            raise BadRow(f"two of the columns {self.listing} differ only in case or spacing. Rename one.")
        self.used: dict[str, str] = {}  # column: role

    @property
    def listing(self) -> str:
        return ", ".join(f'"{key}"' for key in self.fields)

    @property
    def unused(self) -> dict[str, Any]:
        return {name: value for name, value in self.by_name.items() if name not in self.used}

    def column_for(self, role: str) -> str | None:
        if role in self.mapping:
            mapped = self.mapping[role]
            return normalise(mapped) if mapped and normalise(mapped) in self.by_name else None
        taken = {normalise(name) for name in self.mapping.values() if name}
        present = [name for name in ROLES[role] if name in self.by_name and name not in taken]
        # A table has every column in every row, so an empty one must not hide a filled one.
        filled = [name for name in present if not is_empty(self.by_name[name])]
        return next(iter(filled or present), None)

    def has(self, role: str) -> bool:
        column = self.column_for(role)
        return column is not None and self.by_name[column] is not None

    def get(self, role: str) -> Any:
        column = self.column_for(role)
        return None if column is None else self.take(column, role)

    def require(self, role: str) -> Any:
        column = self.column_for(role)
        if column is None:
            raise BadRow(
                f'there is no "{self.mapping.get(role) or role}" column among {self.listing}. '
                f"Name the right one with data.columns.{role}=NAME."
            )
        if self.by_name[column] is None:
            raise BadRow(f'"{column}" is null. Give it a value.')
        return self.take(column, role)

    def take(self, column: str, role: str) -> Any:
        self.used[column] = role
        return self.by_name[column]


def _check_nesting(fields: Mapping[str, Any]) -> None:
    level: list[Any] = [fields]
    for _ in range(limits.NESTING):
        children = (child for value in level for child in (value.values() if isinstance(value, Mapping) else value))
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return
    raise BadRow(f"nested more than {limits.NESTING} levels deep. Flatten it.")
