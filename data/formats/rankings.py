"""Formats in which a label or a score says which response is the better."""

from collections.abc import Iterator
from typing import Any

from forktune.data.errors import BadRow, InputError, SkipRow
from forktune.data.example import Message
from forktune.data.formats.columns import Columns, as_number, normalise
from forktune.data.formats.messages import to_messages


def winner_and_loser(row: Columns, prefer_by: str | None) -> list[list[Message]]:
    """PKU-SafeRLHF: a column holds the number of the response that won."""
    candidates = [name for name in row.by_name if name.endswith("_id")]
    column = _ranking_column(row, prefer_by, candidates, "says which response won")
    winner = _number(row.take(column, "label"), column)
    if winner not in (0, 1):
        raise BadRow(f'"{column}" must be 0 or 1, the number of the response that won, not {winner:g}.')
    names = ("response_0", "response_1") if winner == 0 else ("response_1", "response_0")
    return [to_messages(row.take(name, "answer"), "assistant", name) for name in names]


def is_scored_response(row: Columns) -> bool:
    """HelpSteer2: one response a row, with scores. Rows of one prompt make a pair."""
    return row.has("completion") and not row.column_for("chosen") and bool(_numeric_columns(row))


def response_score(row: Columns, prefer_by: str | None) -> float:
    column = _ranking_column(row, prefer_by, _numeric_columns(row), "ranks the responses to a prompt")
    return _number(row.take(column, "score"), column)


def pair_by_score(scores: list[float]) -> Iterator[tuple[list[int], SkipRow | None]]:
    """Split one prompt's responses into [best, worst] and the rest, each of those with why it is left out."""
    ranked = sorted(range(len(scores)), key=lambda index: -scores[index])
    best, worst = ranked[0], ranked[-1]
    if scores[best] == scores[worst]:
        yield ranked, SkipRow("no other response to this prompt has a different score")
        return
    yield [best, worst], None
    if len(ranked) > 2:
        yield ranked[1:-1], SkipRow("neither the best nor the worst response to its prompt")


def _ranking_column(row: Columns, prefer_by: str | None, candidates: list[str], purpose: str) -> str:
    if prefer_by is None:
        options = ", ".join(candidates) or row.listing
        raise InputError(f"This data needs a choice. Set data.prefer_by to the column that {purpose}: {options}.")
    if normalise(prefer_by) not in row.by_name:
        raise BadRow(f'data.prefer_by is "{prefer_by}", but the columns are {row.listing}.')
    return normalise(prefer_by)


def _numeric_columns(row: Columns) -> list[str]:
    return [name for name, value in row.by_name.items() if as_number(value) is not None]


def _number(value: Any, column: str) -> float:
    number = as_number(value)
    if number is None:
        raise BadRow(f'"{column}" must be a number such as 1 or 3.5, not {value!r:.40}.')
    return number
