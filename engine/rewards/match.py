"""1 when the response gives the answer in a column, and otherwise 0."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal

from forktune.data.formats.columns import lookup
from forktune.engine.config import reward_schema
from forktune.engine.rewards.base import ResponseGroup, Reward

_NUMBER = r"(?:(?<!\w)-)?(?:\d+(?:[.,/]\d+)*|(?<![\w.])\.\d+)"  # whole, with its sign
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # in Chinese and Japanese, each character counts as a word
_WORD = re.compile(rf"{_NUMBER}(?![^\W{_UNSPACED}])|[{_UNSPACED}]|[^\W{_UNSPACED}]+[+#]*")
_DECIMAL = re.compile(r"-?(\d{1,3}(,\d{3})+|\d*)(\.\d+)?")


def _words(text: str) -> list[str | Decimal]:
    words = _WORD.findall(unicodedata.normalize("NFKC", text).casefold().replace("−", "-"))
    return [Decimal(word.replace(",", "")) if _DECIMAL.fullmatch(word) else word for word in words]


def gives(response: str, answer: str) -> bool:
    """The response must end with the answer's words. Merely containing them would reward a list of every guess."""
    wanted = _words(answer)
    if not wanted:  # an answer of punctuation alone
        return response.strip() == answer.strip()
    return _words(response)[-len(wanted) :] == wanted


class Match(Reward):
    def __init__(self, settings: reward_schema.MatchReward) -> None:
        self.column = settings.column

    def __call__(self, groups: Sequence[ResponseGroup]) -> list[bool]:
        scores = []
        for group in groups:
            row, texts = group.row, group.texts
            value = lookup(row.example.columns, self.column)
            value = value.tolist() if hasattr(value, "tolist") else value
            accepted = value if isinstance(value, list) else [value]
            scores += [any(gives(text, str(answer)) for answer in accepted) for text in texts]
        return scores
