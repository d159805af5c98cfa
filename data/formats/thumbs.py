"""A row's label, which says whether its answer is good or bad."""

from typing import Any

from forktune.data.column_names import as_number, is_empty
from forktune.data.errors import BadRow
from forktune.data.formats.columns import Columns

_GOOD_WORDS = ("true", "yes", "good", "up", "thumbs_up", "thumb_up", "like", "👍")
_BAD_WORDS = ("false", "no", "bad", "down", "thumbs_down", "thumb_down", "dislike", "👎")
_WORDS = dict.fromkeys(_GOOD_WORDS, True) | dict.fromkeys(_BAD_WORDS, False)
_NUMBERS = {1.0: True, 0.0: False, -1.0: False}


def as_thumb(value: Any) -> bool | None:
    """Return whether a label says good, or None if it says neither good nor bad."""
    text = str(value).strip().lower().replace("−", "-")
    number = as_number(text)
    return _WORDS.get(text.replace(" ", "_").replace("-", "_")) if number is None else _NUMBERS.get(number)


def label_of(row: Columns) -> Any:
    """Look at the row's label, without counting its column as used."""
    column = row.column_for("label")
    return None if column is None else row.by_name[column]


def required(row: Columns) -> bool:
    value = row.require("label")
    is_good = as_thumb(value)
    if is_good is None:
        raise BadRow(
            f'"{row.column_for("label")}" must be true, 1, yes or good for a good answer, and false, 0, -1, no or bad '
            f"for a bad one, not {value!r:.40}."
        )
    return is_good


def rules_out(row: Columns) -> bool:
    """Say whether the row's answer is labelled bad. A label that could as well be a class is left unread."""
    label = label_of(row)
    is_named = bool(row.mapping.get("label")) or row.column_for("label") == "kto_tag"
    if is_empty(label) or not (is_named or str(label).strip().lower() in ("true", "false")):
        return False
    return not required(row)
