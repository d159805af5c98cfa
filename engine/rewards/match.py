"""1 when the response gives the answer in a column, and otherwise 0."""

import unicodedata
from collections.abc import Sequence
from decimal import Decimal

import regex

from forktune.engine.config import reward_schema
from forktune.engine.rewards.base import Reward, RewardContext, RewardInput, accepted_answers
from forktune.engine.rewards.reasoning import final_answers
from forktune.engine.rewards.scripts import UNSPACED

_NUMBER = r"(?:(?<!\w)-)?(?:\d+ \d+/\d+|\d+(?:[.,/:]\d+)*|(?<![\w.])\.\d+)"  # whole: -1.5, 3 1/2 or 3:30
_TERM = r"(?:\d|\b[a-z]\b|[()])"
# What makes the next word a part of a larger expression. Where - and * are not between terms, they are punctuation.
_OPERATOR = "|".join(
    (
        r"(?<![-=])>=?|<=?|!=|[≤≥≠±√∛^×÷]",
        rf"(?<={_TERM})[-*/](?={_TERM})|(?<={_TERM} )[-*/](?= {_TERM})",
        r"(?<![\w)\n-])-(?=[a-z]\b)",  # the sign of a variable, and not a bullet
        r"(?<=[\w)+])\+|(?<= )\+(?= )",
        r"\\[a-z]+|[}\]]\{|(?:sqrt|log|ln|sin|cos|tan|exp)\(",  # functions, and the step to a next argument
    )
)
# For the regex package, combining marks such as Hindi's vowel signs are a part of a word. For re they are not.
_LETTERS = rf"(?!\p{{M}})[^\W{UNSPACED}]+#*"
_WORD = regex.compile(rf"{_OPERATOR}|{_NUMBER}(?![^\W{UNSPACED}])|[{UNSPACED}]|{_LETTERS}")
_IS_OPERATOR = regex.compile(rf"{_OPERATOR}|[-*/+]")
_DECIMAL = regex.compile(r"-?(?=\.?\d)(\d{1,3}(,\d{3})+|\d*)(\.\d+)?")
_TAG = regex.compile(r"</?[a-z_]+/?>|<\|\w+\|>", regex.IGNORECASE)

# Other ways to write the same thing, each with its plain form. They are replaced in order.
_SPELLINGS = [
    (regex.compile(pattern), plain)
    for pattern, plain in {
        "−": "-",
        "⁄": "/",
        r"-\s?\\?\p{Sc}(?=\d)": "-",  # the sign of -$5 is the number's
        r"(?<=\d) : (?=\d)": ":",
        r"(?<=\d)(?=\\[dt]?frac)": " ",
        r"\\[dt]?frac\{(\d+)\}\{(\d+)\}": r"\1/\2",
        r"\\(boxed|fbox|text\w*|math\w+|left|right|approx|quad|rightarrow|implies|therefore)\b": " ",
    }.items()
]


def _words(text: str) -> list[str | Decimal]:
    text = regex.sub("[⁰¹²³⁴-⁹]+", r"^\g<0>", text)  # NFKC alone would make 22 of 2²
    text = regex.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text)  # and 31/2 of 3½
    text = unicodedata.normalize("NFKC", text).casefold()
    for pattern, plain in _SPELLINGS:
        text = pattern.sub(plain, text)
    return [Decimal(word.replace(",", "")) if _DECIMAL.fullmatch(word) else word for word in _WORD.findall(text)]


def gives(response: str, answer: str) -> bool:
    """The response must end with the answer's words. Merely containing them would reward a list of every guess."""
    if not _TAG.search(answer):
        response = _TAG.sub(" ", response)
    wanted = _words(answer)
    if not wanted:  # an answer of punctuation alone
        return response.strip() == answer.strip()
    words = _words(response)
    before, ending = words[: -len(wanted)], words[-len(wanted) :]
    ends_an_expression = bool(before) and isinstance(before[-1], str) and bool(_IS_OPERATOR.fullmatch(before[-1]))
    return ending == wanted and not ends_an_expression


class Match(Reward):
    def __init__(self, settings: reward_schema.MatchReward, context: RewardContext) -> None:
        self.column = settings.column
        self.renderer = context.renderer

    def __call__(self, groups: Sequence[RewardInput]) -> list[bool]:
        scores = []
        for group in groups:
            accepted = accepted_answers(group.row, self.column)
            texts = final_answers(group, self.renderer)
            scores += [any(gives(text, str(answer)) for answer in accepted) for text in texts]
        return scores
