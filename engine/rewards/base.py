"""What a reward is given and must return."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from forktune.data.encoding import Encoder
from forktune.data.errors import BadRow, InputError, SkipRow
from forktune.data.example import Row, text_of
from forktune.data.fork import Fork
from forktune.engine.training.model_set import Session


class Responses(NamedTuple):
    """The answers to one prompt."""

    row: Row
    texts: list[str]
    lengths: list[int]  # in the policy's tokens, end-of-turn included

    @classmethod
    def given_in(cls, row: Row) -> "Responses":
        return cls(row, list(map(text_of, row.example.answers)), list(map(len, row.answer_ids)))


class Reward(ABC):
    fingerprint: str | None = None  # set where it determines the scores, so that they may be cached on disk

    @abstractmethod
    def __call__(self, groups: Sequence[Responses]) -> Sequence[Any]:
        """Return one number for each response, in order. Every rank is called, even one that has no groups."""


def encode_for(session: Session, name: str, encoder: Encoder, groups: Sequence[Responses]) -> list[Fork]:
    """Encode prompts and responses with a reward model's own processor."""
    forks = []
    for row, texts, _ in groups:
        example = row.example.with_answers(texts).with_media_of(encoder.placeholders)
        if example.media != row.example.media:
            session.warn_once(
                f"media {name}", f"The reward {name} cannot take this data's media, and scores its text alone."
            )
        try:
            fork = encoder.whole_fork(example)
        except (BadRow, SkipRow) as problem:
            raise InputError(f"{row.place}: the reward {name} cannot score this row: {problem}") from None
        room = encoder.max_length - len(fork.prompt)
        if room < 1:
            raise InputError(f"{row.place}: the prompt is too long for the reward {name}. Lower data.max_length.")
        if any(len(answer) > room for answer in fork.answers):
            session.warn_once(
                f"cut {name}", f"The reward {name} sees only the first {encoder.max_length} tokens of long rows."
            )
        forks.append(fork.with_answers(answer[:room] for answer in fork.answers))
    return forks
