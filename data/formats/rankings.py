"""From scores to the answers that are compared, and the format that has one scored response a row."""

import itertools
from typing import Any, NamedTuple

from forktune.data.column_names import as_number, is_empty, normalise
from forktune.data.errors import BadRow, NoRanking
from forktune.data.formats import thumbs
from forktune.data.formats.columns import Columns

_RANK_WORDS = {"rank", "ranks", "ranking", "position", "place"}


class Selection(NamedTuple):
    indices: list[int]  # of the answers that are learned from, the best first
    pairs: list[tuple[int, int]] | None  # as `Example.ranked_pairs`, by their places in `indices`


def select(scores: list[float], keep_all: bool) -> Selection | None:
    """Take the best and the worst answer, or all of them. Return None if none is better than another."""
    if len(set(scores)) < 2:
        return None
    ranked = sorted(range(len(scores)), key=lambda index: -scores[index])
    if not keep_all or len(ranked) == 2:
        return Selection([ranked[0], ranked[-1]], None)
    places = itertools.combinations(range(len(ranked)), 2)
    return Selection(
        ranked, [(better, worse) for better, worse in places if scores[ranked[better]] > scores[ranked[worse]]]
    )


def measure_of(prefer_by: str) -> tuple[str, int]:
    """Return the name in `data.prefer_by`, and 1 if its highest value is the best, or else −1."""
    name = prefer_by.lstrip("+-")
    if name != prefer_by:
        return name, -1 if prefer_by.startswith("-") else 1
    return name, -1 if _RANK_WORDS.intersection(normalise(name).split("_")) else 1


def is_rated_response(row: Columns, prefer_by: str | None) -> bool:
    """HelpSteer2: one response a row, with scores. Rows of one prompt make a pair."""
    if row.column_for("chosen"):
        return False
    if prefer_by and normalise(measure_of(prefer_by)[0]) in row.by_name:
        return row.has("completion") or row.has("messages")
    return row.has("completion") and bool(_numeric_columns(row))


def response_score(row: Columns, prefer_by: str | None) -> float:
    name, direction = measure_of(prefer_by or "")
    column = ranking_column(row, name or None, _numeric_columns(row), "ranks the responses to a prompt")
    value = row.take(column, "score")
    is_good = thumbs.as_thumb(value) if as_number(value) is None else None
    return direction * (number_in(value, column) if is_good is None else float(is_good))


def ranking_column(row: Columns, prefer_by: str | None, candidates: list[str], purpose: str) -> str:
    if prefer_by is None:
        options = ", ".join(candidates) or row.listing
        raise NoRanking(
            f"This data has several responses to rank. Set data.prefer_by to the column that {purpose}: {options}."
        )
    if normalise(prefer_by) not in row.by_name:
        raise BadRow(f'data.prefer_by is "{prefer_by}", but the columns are {row.listing}.')
    return normalise(prefer_by)


def _numeric_columns(row: Columns) -> list[str]:
    answer = row.column_for("completion")  # it may be a number, and does not score itself
    return [name for name, value in row.by_name.items() if name != answer and as_number(value) is not None]


def number_in(value: Any, column: str) -> float:
    number = as_number(value)
    if is_empty(value):
        raise BadRow(f'"{column}" is empty. Give it a number.')
    if number is None:
        fix = " Write it with a decimal point." if as_number(str(value).replace(",", ".")) is not None else ""
        raise BadRow(f'"{column}" must be a number such as 1 or 3.5, not {value!r:.40}.{fix}')
    return number
