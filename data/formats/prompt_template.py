"""`data.prompt`: a user's turn, by `str.format` over a row's columns. This is light enough to import before torch."""

import functools
import re
import string
from collections.abc import Mapping, Sequence
from typing import Any

from forktune.data.column_names import lookup, normalise
from forktune.data.errors import BadRow

OWN_TURN = "prompt"  # the field that stands for the row's own user turn, whichever column or chat holds it


@functools.cache
def columns_in(template: str) -> tuple[str, ...]:
    """Raise ValueError if it is not a template."""
    fields = [field for _, field, _, _ in string.Formatter().parse(template) if field is not None]
    if "" in fields:
        raise ValueError("{} names no column")
    return tuple(dict.fromkeys(normalise(_as_path(field).partition(".")[0]) for field in fields))


def fill(template: str, fields: Mapping[str, Any], section: str = "data") -> tuple[str, str]:
    """Return the turn's text, and the part of it that came from the row. The template is `section`'s `prompt`."""
    present = set(map(normalise, fields))
    for column in columns_in(template):
        if column not in present:
            listing = ", ".join(f'"{name}"' for name in fields)
            raise BadRow(
                f"{section}.prompt has {{{column}}}, but the row has only {listing}. Name one of those, or write "
                f"{{{{{column}}}}} for the braces themselves."
            )
    formatter = _Formatter()
    try:
        text = formatter.vformat(template, (), fields)
    except (ValueError, TypeError) as error:
        raise BadRow(f"{section}.prompt cannot be filled in: {error}. Change the template.") from None
    return text, "\n".join(formatter.values)


def unfilled(template: str, fields: Mapping[str, Any], own_turn: str) -> str:
    """Return a turn without what the template has already put around it, as in a file that `sample` wrote."""
    before, slot, after = fill(template, {**fields, OWN_TURN: "\0"})[0].partition("\0")
    inner = own_turn.removeprefix(before).removesuffix(after)
    return inner if slot and before + inner + after == own_turn else own_turn


class _Formatter(string.Formatter):
    """`{a.b}` and `{a[0]}` look into a column's objects and lists, and never at Python's attributes."""

    def __init__(self) -> None:
        self.values: list[str] = []

    def get_field(self, field_name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, str]:
        path = _as_path(field_name)
        value = lookup(kwargs, path)
        if value is None and "." in path:
            raise ValueError(f"the row has no {field_name}")
        value = "" if value is None else value
        self.values.append(str(value))
        return value, field_name


def _as_path(field: str) -> str:
    return re.sub(r"\[([^]]*)\]", r".\1", field)
