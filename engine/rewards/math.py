"""1 when a response's final answer equals a column's, as mathematics, and otherwise 0. math-verify decides."""

import re
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from forktune.data.rendering.tokens import CLOSE_REASONING, OPEN_REASONING
from forktune.engine.config import reward_schema
from forktune.engine.rewards.base import ResponseGroup, Reward, RewardContext, accepted_answers

_SECONDS = 5  # for one expression, which a model may write as 9^9^9^9
_ANSWER_TAG = re.compile(r"<answer>(.*?)</answer>", re.S)
_AFTER_HASHES = re.compile(r"####(.*)\s*\Z")  # GSM8K's form, and on the last line, or else it is a heading
_SPECIAL_TOKEN = re.compile(r"<\|\w+\|>")
_BOXED = re.compile(r"\\(boxed|fbox)")
_LINE = re.compile(r"(?:\$\$.*?\$\$|\\\[.*?\\\]|[^\n])+", re.S)  # a displayed formula counts as a part of one
_TWO_WORDS = re.compile(r"(?<![\\\w])[^\W\d]{2,}\W* +[^\W\d]{2,}")
_DRESSING = re.compile(r"^\W*answer\W*:[\s*]*|^\s*\*\*|\*\*(?=\W*$)", re.I)  # a label, or Markdown's bold
# What a number counts, as in "18 eggs". In a formula, it would be a product of variables.
_NOUN = re.compile(r"(?<=\d) +(?!hundred|thousand|[a-z]+illion|squared|cubed)[^\W\d]{3,}\W*$", re.I)
# A dollar sign before a number is a price, unless the next one closes it, as in $2x$.
_PRICE = re.compile(r"(?<![\\$])\$(?=\d)(?![^$\n]*[^\s$=*+/(-]\$(?!\d))")


class Math(Reward):
    def __init__(self, settings: reward_schema.MathReward, context: RewardContext) -> None:
        self.column = settings.column
        self.warn_once = context.warn_once

    def __call__(self, groups: Sequence[ResponseGroup]) -> list[bool | None]:
        scores: list[bool | None] = []
        for group in groups:
            answers = [form for value in accepted_answers(group.row, self.column) for form in parse_answer(value)]
            if answers:
                scores += [is_right(text, answers) for text in group.texts]
            else:
                problem = (
                    f'{group.row.place}: the math reward finds no answer in "{self.column}", so it gives no score.'
                )
                self.warn_once("math", f"{problem} Write the answer alone, or in \\boxed{{}}.")
                scores += [None] * len(group.texts)
        return scores


def parse_answer(value: Any) -> list[Any]:
    """Read a column's value, which is a number, an expression in LaTeX, or a worked solution."""
    text = np.format_float_positional(value, trim="-") if isinstance(value, float) else str(value)
    return _parse(text, is_marked=True)


def is_right(response: str, answers: list[Any]) -> bool:
    import math_verify  # an extra

    after_reasoning = response.rpartition(CLOSE_REASONING)[2]
    if OPEN_REASONING in after_reasoning:  # it never came to an answer
        return False
    given = _parse(_SPECIAL_TOKEN.sub("\n", after_reasoning), is_marked=False)
    return math_verify.verify(answers, given, timeout_seconds=_time_limit())


def _parse(text: str, is_marked: bool) -> list[Any]:
    """Return the forms of a text's final answer. `is_marked` says that the text may be nothing but that answer."""
    import math_verify

    for marker in (_ANSWER_TAG, _AFTER_HASHES):
        marked = marker.findall(text)
        if marked:
            text = marked[-1]
            is_marked = True
    if is_marked and not _BOXED.search(text) and not _TWO_WORDS.search(text):
        # math-verify finds LaTeX only between delimiters: of a bare 2\sqrt{3} it would take the 2.
        text = _NOUN.sub("", _DRESSING.sub("", text))
        text = f"\\boxed{{{text.strip().removesuffix('.').replace('$', '')}}}"
    elif not _BOXED.search(text):
        text = _conclusion(_PRICE.sub("", text))  # two prices would otherwise enclose a formula
    return math_verify.parse(text, parsing_timeout=_time_limit())


def _conclusion(text: str) -> str:
    """Leave out the working, since math-verify prefers a number after the word "answer", however early it comes."""
    starts = [line.start() for line in _LINE.finditer(text) if "final answer" in line[0].lower()]
    starts = starts or [line.start() for line in _LINE.finditer(text) if re.search(r"[\d$\\]", line[0])]
    return text[max(starts, default=0) :]


def _time_limit() -> Any:
    """math-verify keeps time by a signal, which only the main thread can receive."""
    return _SECONDS if threading.current_thread() is threading.main_thread() else None
