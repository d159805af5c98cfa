"""What a reward is given and must return."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from forktune.data.errors import BadRow, InputError, SkipRow
from forktune.data.example import Row, text_of
from forktune.data.fork import Fork
from forktune.data.log import WarnOnce
from forktune.data.rendering.renderer import Renderer
from forktune.engine.training.frozen_model import FrozenModel, FrozenRequest
from forktune.models.options import Runtime


class ResponseGroup(NamedTuple):
    """The responses to one prompt."""

    row: Row
    texts: list[str]
    lengths: list[int]  # in the policy's tokens, end-of-turn included

    @classmethod
    def given_in(cls, row: Row) -> "ResponseGroup":
        """Return the answers that the data has for the row."""
        texts = [text_of(answer) for answer in row.example.answers]
        return cls(row, texts, [len(answer) for answer in row.answers])


@dataclass(frozen=True)
class RewardContext:
    """What a reward may use when it is built, beside its own settings."""

    renderer: Renderer  # the policy's
    runtime: Runtime
    trust_remote_code: bool
    frozen_models: dict[FrozenRequest, FrozenModel]  # those that the rewards asked for in `combined.frozen_requests`
    functions: dict[str, Callable[..., Any]]  # the user's, by their `file.py:name`
    warn_once: WarnOnce = field(default_factory=WarnOnce)


class Reward(ABC):
    fingerprint: str | None = None  # set where it determines the scores, so that they may be cached on disk

    @abstractmethod
    def __call__(self, groups: Sequence[ResponseGroup]) -> Sequence[Any]:
        """Return one number for each response, in order. Every rank is called, even one that has no groups."""


def render_for(name: str, renderer: Renderer, groups: Sequence[ResponseGroup], warn_once: WarnOnce) -> list[Fork]:
    """Turn prompts and responses into forks with the processor of the reward model `name`."""
    forks = []
    for row, texts, _ in groups:
        example = row.example.with_answers(texts).with_media_of(renderer.placeholders)
        if example.media != row.example.media:
            warn_once(f"media {name}", f"The reward {name} cannot take this data's media, and scores its text alone.")
        try:
            fork = renderer.whole_fork(example)
        except (BadRow, SkipRow) as problem:
            raise InputError(f"{row.place}: the reward {name} cannot score this row: {problem}") from None
        room = renderer.max_length - len(fork.prompt)
        if room < 1:
            raise InputError(f"{row.place}: the prompt is too long for the reward {name}. Lower data.max_length.")
        if any(len(answer) > room for answer in fork.answers):
            warn_once(
                f"cut {name}", f"The reward {name} sees only the first {renderer.max_length} tokens of long rows."
            )
        forks.append(fork.with_answers(answer.truncated(room) for answer in fork.answers))
    return forks
