"""From scores to the answers that are compared, and the format that has one scored response a row."""

import itertools
from typing import Any, NamedTuple

from forktune.data.errors import BadRow, NoRanking
from forktune.data.formats.columns import Columns, as_number, normalise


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


def is_scored_response(row: Columns) -> bool:
    """HelpSteer2: one response a row, with scores. Rows of one prompt make a pair."""
    return row.has("completion") and not row.column_for("chosen") and bool(_numeric_columns(row))


def response_score(row: Columns, prefer_by: str | None) -> float:
    column = ranking_column(row, prefer_by, _numeric_columns(row), "ranks the responses to a prompt")
    return number_in(row.take(column, "score"), column)


def ranking_column(row: Columns, prefer_by: str | None, candidates: list[str], purpose: str) -> str:
    if prefer_by is None:
        options = ", ".join(candidates) or row.listing
        raise NoRanking(f"This data needs a choice. Set data.prefer_by to the column that {purpose}: {options}.")
    if normalise(prefer_by) not in row.by_name:
        raise BadRow(f'data.prefer_by is "{prefer_by}", but the columns are {row.listing}.')
    return normalise(prefer_by)


def _numeric_columns(row: Columns) -> list[str]:
    answer = row.column_for("completion")  # it may be a number, and does not score itself
    return [name for name, value in row.by_name.items() if name != answer and as_number(value) is not None]


def number_in(value: Any, column: str) -> float:
    number = as_number(value)
    if number is None:
        raise BadRow(f'"{column}" must be a number such as 1 or 3.5, not {value!r:.40}.')
    return number
