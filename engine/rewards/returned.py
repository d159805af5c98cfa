"""What a reward may return for a response: a number, None, or named parts such as {"overall": 1, "format": 0}."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from forktune.data.column_names import as_number
from forktune.data.errors import InputError
from forktune.engine.rewards.base import LARGEST_SCORE

_TOTALS = ("overall", "score")  # EasyR1's name, and verl's


class Score(NamedTuple):
    value: float  # NaN for None
    parts: dict[str, float]  # only logged


def checked(returned: Any, scale: float, whose: str) -> Score:
    """`whose` begins a message, as in "rows.jsonl, line 3: the reward f"."""
    parts = {}
    if isinstance(returned, Mapping):
        total = next((name for name in _TOTALS if name in returned), None)
        if total is None:
            raise InputError(f'{whose} returned {returned!r:.60}. Add the part "overall", which is the score.')
        numbers = {str(name): _number(part) for name, part in returned.items() if name != total}
        parts = {name: number for name, number in numbers.items() if number is not None}  # others are notes
        returned = returned[total]
    if returned is None:
        return Score(math.nan, parts)
    value = _number(returned)
    if value is None or abs(value) > LARGEST_SCORE / max(1, abs(scale)):
        raise InputError(
            f"{whose} returned {returned!r:.40}. Return a finite number, or None. "
            f"Times its scale, it must lie within ±{LARGEST_SCORE:g}."
        )
    return Score(value, parts)


def _number(value: Any) -> float | None:
    return None if isinstance(value, str) else as_number(value)
