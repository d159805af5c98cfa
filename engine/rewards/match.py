"""1 when the response gives the answer in a column, and otherwise 0."""

import re
from collections.abc import Sequence

from data.columns import lookup
from engine.config import schema
from engine.rewards.base import Responses, Reward
from engine.training.session import Session

_WORD = re.compile(r"(?:(?<!\w)-)?\d+(?:[.,/]\d+)+|(?<!\w)-\d+|\w+")  # a number stays whole, with its sign


def gives(response: str, answer: str) -> bool:
    """The response must end with the answer's words. Merely containing them would reward a list of every guess."""
    said, wanted = _WORD.findall(response.casefold()), _WORD.findall(answer.casefold())
    return said[-len(wanted) :] == wanted if wanted else response.strip() == answer.strip()


class Match(Reward):
    def __init__(self, settings: schema.MatchReward, session: Session) -> None:
        self.column = settings.column

    def __call__(self, groups: Sequence[Responses]) -> list[bool]:
        scores = []
        for row, texts, _ in groups:
            value = lookup(row.example.columns, self.column)
            accepted = value if isinstance(value, list) else [value]
            scores += [any(gives(text, str(answer)) for answer in accepted) for text in texts]
        return scores
