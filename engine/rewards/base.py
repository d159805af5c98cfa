"""What a reward is given and must return."""

import contextlib
import dataclasses
import functools
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from forktune.data.cache import Dependencies
from forktune.data.column_names import lookup
from forktune.data.errors import BadRow, InputError, SkipRow
from forktune.data.example import Candidate, Example, MediaFile, Message
from forktune.data.fork import Fork
from forktune.data.log import WarnOnce
from forktune.data.rendering.renderer import Renderer
from forktune.data.response_parser import ResponseParser
from forktune.data.row import Row
from forktune.engine.distributed.micro_batches import WEIGHTS_ADVICE
from forktune.engine.distributed.run_models import FrozenModel, FrozenRequest
from forktune.engine.errors import RunFailure
from forktune.engine.interruptions import retrying
from forktune.models.options import Runtime

Input = TypeVar("Input")

LARGEST_SCORE = 1e15  # advantages and value losses sum its squares, in float32


class PlayedEpisode(NamedTuple):
    messages: list[Message]  # those after the prompt
    files: dict[str, list[MediaFile]]  # their media
    turns: list[tuple[list[int], list[int]]]  # the ids that the model was shown, and those that it then sampled
    calls: int  # with those that could not be read, and so are in no message
    environment: Any  # the user's object, if there is one
    reward: float | None  # the sum of that one's


class RewardInput(NamedTuple):
    """The responses to one prompt. An episode's text is that of its last turn, and its ids are all that it sampled."""

    row: Row
    texts: list[str]
    ids: list[list[int]]  # the policy's tokens, end-of-turn included
    is_sampled: bool = True  # or else they are the row's own answers
    episodes: list[PlayedEpisode] | None = None

    @classmethod
    def given_in(cls, row: Row) -> "RewardInput":
        """Return the answers that the data has for the row."""
        candidates = row.example.candidates
        ids: list[list[int]] = [[] for _ in candidates]
        for answer in row.answers:
            ids[answer.candidate] += answer.scored_ids
        return cls(row, [candidate.text for candidate in candidates], ids, is_sampled=False)

    @property
    def example(self) -> Example:
        """The row's example, with these responses as its answers."""
        if self.episodes is not None:
            candidates = [Candidate(one.messages, scored=[]) for one in self.episodes]
            return dataclasses.replace(self.row.example, candidates=candidates)
        return self.row.example.with_responses(self.texts) if self.is_sampled else self.row.example

    @property
    def turns(self) -> list[list[tuple[list[int], list[int]]]]:
        """Each response's, as `PlayedEpisode` has them."""
        return [[([], ids)] for ids in self.ids] if self.episodes is None else [one.turns for one in self.episodes]

    def parsed(self, policy: ResponseParser, scorer: ResponseParser | None = None) -> Example:
        """As `example`, with the responses' reasoning and tool calls as fields, which `scorer`'s template can write."""
        if not self.is_sampled:
            return self.row.example
        messages = [policy.parse_or_quote(text) for text in self.texts]
        return self.row.example.with_responses([scorer.adopt(one) for one in messages] if scorer else messages)


@dataclass
class TrainerState:
    """How far the run has come, under the names that a reward for TRL reads."""

    global_step: int = 0  # the steps that are finished
    max_steps: int = 0

    def move_to(self, step: int, steps: int) -> None:
        self.global_step = step
        self.max_steps = steps


@dataclass(frozen=True)
class RewardContext:
    """What a reward may use when it is built, beside its own settings."""

    renderer: Renderer  # the policy's
    runtime: Runtime
    trust_remote_code: bool
    frozen_models: dict[FrozenRequest, FrozenModel]  # those that the rewards asked for in `combined.frozen_requests`
    max_new_tokens: int
    response_template: dict[str, Any] | None = None  # the user's
    is_trained_on: bool = True  # or else it only measures
    state: TrainerState = field(default_factory=TrainerState)
    warn_once: WarnOnce = field(default_factory=WarnOnce)

    @functools.cached_property
    def parser(self) -> ResponseParser:
        """The policy's."""
        return ResponseParser(self.renderer)


class Reward(ABC):
    # Set where they determine the scores. Those are then cached on disk, and resuming compares the content.
    dependencies: Dependencies | None = None

    @abstractmethod
    def __call__(self, groups: Sequence[RewardInput]) -> Sequence[Any] | Future[Any]:
        """Return a number, None or named parts for each response, in order, or a future of them.

        Every rank is called, even one that has no groups.
        """


def accepted_answers(row: Row, column: str) -> list[Any]:
    value = lookup(row.example.columns, column)
    value = value.tolist() if hasattr(value, "tolist") else value
    # A CSV cell holds a list as JSON. Only one of strings is taken for that, since [1, 2] may be an interval.
    if isinstance(value, str) and value.lstrip().startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            listed = json.loads(value)
            if listed and all(isinstance(one, str) for one in listed):
                return listed
    return value if isinstance(value, list) else [value]


def are_sampled(groups: Sequence[RewardInput]) -> bool:
    return all(group.is_sampled for group in groups)


def in_batches(name: str, compute: Callable[[Sequence[Input]], Tensor], inputs: Sequence[Input], size: int) -> Tensor:
    """Run the reward model `name` on `size` inputs at a time, or on fewer if memory runs out, and join the results."""

    def halve(cause: str) -> None:
        nonlocal size
        size = min(size, len(inputs)) // 2
        if size == 0:
            raise RunFailure(f"Out of memory on a single input of the reward {name}. {WEIGHTS_ADVICE}")

    return retrying(lambda: torch.cat([compute(inputs[at : at + size]) for at in range(0, len(inputs), size)]), halve)


def render_for(name: str, renderer: Renderer, group: RewardInput, example: Example, warn_once: WarnOnce) -> list[Fork]:
    """Turn a group's `example` into forks with the processor of the reward model `name`."""
    readable = example.with_media_of(renderer.placeholders)
    if readable.media != example.media:
        warn_once(f"media {name}", f"The reward {name} cannot take this data's media, and scores its text alone.")
    try:
        forks, was_cut = renderer.render(readable, group.is_sampled)
    except (BadRow, SkipRow) as problem:
        message = f"the reward {name} cannot score this row: {problem}"
        if isinstance(problem, SkipRow) and problem.needed_length:
            message = f"the prompt is too long for the reward {name}. Lower data.max_length."
        raise InputError(f"{group.row.place}: {message}") from None
    if was_cut:
        warn_once(f"cut {name}", f"The reward {name} sees only the first {renderer.max_length} tokens of long rows.")
    return forks


def sum_by_response(forks_by_group: list[list[Fork]], per_fork: list[Tensor]) -> list[float]:
    """Add up the values of each response's answers. `per_fork` has an [answers] tensor for each fork, in order."""
    values = iter(per_fork)
    totals: list[float] = []
    for forks in forks_by_group:
        by_candidate: dict[int, float] = {}
        for fork in forks:
            for answer, value in zip(fork.answers, next(values).tolist(), strict=True):
                by_candidate[answer.candidate] = by_candidate.get(answer.candidate, 0.0) + value
        totals += [by_candidate[candidate] for candidate in sorted(by_candidate)]
    return totals
