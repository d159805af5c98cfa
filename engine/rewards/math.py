"""1 when a response's final answer equals a column's, as mathematics, and otherwise 0. math-verify decides."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from forktune.engine.config import reward_schema
from forktune.engine.rewards.base import Reward, RewardContext, RewardInput, accepted_answers
from forktune.engine.rewards.math_text import answers_in
from forktune.engine.rewards.reasoning import final_answers

Result = TypeVar("Result")

_SECONDS = 5  # for one response, in which a model may write 9^9^9^9
# math-verify compares to six decimal places, at which all tiny numbers are equal. Below this, digits are compared.
_SMALL = 1e-3
_RELATIVE_TOLERANCE = 1e-5

# It would warn that its own time limits are off. They hold for each of its calls, where ours holds for all together.
logging.getLogger("math_verify").setLevel(logging.ERROR)


class Math(Reward):
    def __init__(self, settings: reward_schema.MathReward, context: RewardContext) -> None:
        self.column = settings.column
        self.renderer = context.renderer
        self.warn_once = context.warn_once

    def __call__(self, groups: Sequence[RewardInput]) -> list[bool | None]:
        scores: list[bool | None] = []
        for group in groups:
            answers = [form for value in accepted_answers(group.row, self.column) for form in parse_answer(value)]
            if answers:
                scores += [is_right(text, answers) for text in final_answers(group, self.renderer)]
            else:
                problem = (
                    f'{group.row.place}: the math reward finds no answer in "{self.column}", so it gives no score.'
                )
                self.warn_once("math", f"{problem} Write the answer alone, or in \\boxed{{}}.")
                scores += [None] * len(group.texts)
        return scores


def parse_answer(value: Any) -> list[Any]:
    """Read a column's value, which is a number, an expression in LaTeX, or a worked solution that ends with it."""
    text = np.format_float_positional(value, trim="-") if isinstance(value, float) else str(value)

    def read() -> list[Any]:
        answer, *more = answers_in(text, may_be_bare=True)
        return _parse(text if more else answer)  # of several boxes, math-verify takes the last that stand together

    return _in_time(read) or []


def is_right(response: str, answers: list[Any]) -> bool:
    """`response` is without its reasoning, and `answers` are from `parse_answer`."""

    def compare() -> bool:
        given = answers_in(response)
        # Several boxes must all be the answer, or be its parts, as the roots of an equation are.
        if all(_is_among(answers, _parse(one)) for one in given):
            return True
        return len(given) > 1 and _is_among(answers, _as_one_set([_parse(one) for one in given]))

    return bool(_in_time(compare))


def _parse(text: str) -> list[Any]:
    """Return the answer's forms: an expression, where it can be read as one, and then its text."""
    import math_verify  # an extra

    with contextlib.suppress(Exception):  # sympy raises anything on what is no formula
        return math_verify.parse(text, parsing_timeout=0, raise_on_error=True)
    return []


def _as_one_set(parts: list[list[Any]]) -> list[Any]:
    from latex2sympy2_extended.sets import FiniteSet  # math-verify's own, which keeps the order

    if any(not forms or isinstance(forms[0], str) for forms in parts):
        return []
    with contextlib.suppress(Exception):
        return [FiniteSet(*(forms[0] for forms in parts))]
    return []


def _is_among(answers: list[Any], forms: list[Any]) -> bool:
    return any(_are_equal(answer, form) for answer in answers for form in forms)


def _are_equal(answer: Any, given: Any) -> bool:
    import math_verify

    with contextlib.suppress(Exception):
        is_equal = math_verify.verify(answer, given, timeout_seconds=0, raise_on_error=True)
        return is_equal and _has_small_numbers_of(answer, given) and _has_small_numbers_of(given, answer)
    return False


def _has_small_numbers_of(one: Any, other: Any) -> bool:
    return all(
        any(abs(small - number) <= _RELATIVE_TOLERANCE * abs(small) for number in _numbers(other))
        for small in _numbers(one)
        if 0 < abs(small) < _SMALL
    )


def _numbers(form: Any) -> Iterator[Any]:
    """Yield the value of a number, or those in an equation, a tuple, a set or a matrix."""
    import sympy

    if isinstance(form, sympy.MatrixBase):
        form = sympy.Tuple(*form)
    if isinstance(form, sympy.Expr):
        with contextlib.suppress(TypeError):  # it has a variable
            yield complex(form.doit())
    elif isinstance(form, sympy.Basic):
        for part in form.args:
            yield from _numbers(part)


def _in_time(work: Callable[[], Result]) -> Result | None:
    """Return None if it takes too long. Time is kept by a signal, which only the main thread can receive."""
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    limit = _SECONDS if threading.current_thread() is threading.main_thread() else None
    with contextlib.suppress(TimeoutException):
        return timeout(limit)(work)()
    return None
