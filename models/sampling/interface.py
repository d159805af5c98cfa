"""What the methods ask of a sampler. A serving engine can stand behind the same call."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from torch import Tensor

from forktune.data.example import UnprocessedPrompt
from forktune.data.fork import Fork
from forktune.data.randomness import Seed
from forktune.models.scoring.plan import Distribution

FinishReason = Literal["stop", "stop_string", "length"]  # "stop" is for a stop token
OnToken = Callable[[list[int], FinishReason | None], None]  # is given a completion's ids as they grow


class MediaPart(NamedTuple):
    placeholders: int  # the tokens that stand for it
    tensors: dict[str, Tensor]


@dataclass(frozen=True)
class Request:
    prompt: Fork  # its ids and media; any answers are ignored
    count: int  # how many completions
    seed: Seed  # all the randomness there is, so the completions do not depend on the other requests
    room: int | None = None  # the tokens that the context leaves, which may be fewer than `max_new_tokens`
    # The prompt's media again, in the parts in which an episode came by them. A later turn computes only the new ones.
    media_parts: Sequence[MediaPart] = field(default=(), compare=False)
    # The prompt again, for a sampler that processes media itself. It is worked out only for such a one.
    unprocessed: Callable[[], UnprocessedPrompt] | None = field(default=None, compare=False)


@dataclass(frozen=True)
class SamplingParams:
    max_new_tokens: int
    distribution: Distribution
    greedy: bool = False  # take the likeliest tokens
    stop_strings: tuple[str, ...] = ()
    stop_ids: tuple[int, ...] = ()  # beside the model's own
    on_token: OnToken | None = None


@dataclass(frozen=True)
class Completion:
    ids: list[int]  # with the stop token, if there was one
    logprobs: list[float]  # of each id, as the sampler saw it
    finish_reason: FinishReason
    entropies: list[float] | None = None  # at each id, from a sampler that has the whole distribution

    @property
    def content_ids(self) -> list[int]:
        return self.ids[:-1] if self.finish_reason == "stop" else self.ids


@dataclass(frozen=True)
class Stops:
    """Where a model's completions end."""

    ids: Collection[int]
    text_of: Callable[[list[int]], str] = lambda ids: ""  # needed only for stop strings

    def finish_reason(self, ids: list[int], request: Request, params: SamplingParams) -> FinishReason | None:
        """Say why a completion ends with the last of `ids`, given that it did not end before."""
        if ids[-1] in self.ids or ids[-1] in params.stop_ids:
            return "stop"
        if params.stop_strings:
            # Only the end can be new. A token has at least one byte, and the first may lose a space in decoding.
            most_tokens = max(len(string.encode()) for string in params.stop_strings) + 1
            ending = self.text_of(ids[-most_tokens:])
            if any(string in ending for string in params.stop_strings):
                return "stop_string"
        return "length" if len(ids) in (params.max_new_tokens, request.room) else None


class TurnQueue(Protocol):
    """Episodes, as a sampler sees them: a completion may lead to another request, once a tool has answered it."""

    @property
    def is_empty(self) -> bool:
        """Say whether no request is left or being prepared. Those that were taken do not count."""

    def take(self, wait: bool) -> list[Request]:
        """Return the requests that are ready. With `wait` that is at least one, unless the queue ends up empty."""

    def finish(self, request: Request, number: int, completion: Completion) -> None:
        """Take one of the request's completions."""


Completions = list[list[Completion]]  # of each request


class Sampler(ABC):
    @abstractmethod
    def sample(self, requests: Sequence[Request], params: SamplingParams) -> Completions:
        """Return each request's completions, batched however the sampler likes.

        Every rank calls this at the same time with its own requests, even a rank that has none.
        """

    def play(self, queue: TurnQueue, params: SamplingParams) -> None:
        """Sample until every episode has ended. Every rank calls this at the same time."""
        play_in_static_batches(queue, lambda requests: self.sample(requests, params))

    @contextlib.contextmanager
    def sampling(self, requests: Sequence[Request], params: SamplingParams) -> Iterator[Callable[[], Completions]]:
        """Yield what finishes a `sample`. A sampler that works elsewhere begins at once, and gives up on leaving."""
        yield lambda: self.sample(requests, params)

    @contextlib.contextmanager
    def playing(self, queue: TurnQueue, params: SamplingParams) -> Iterator[Callable[[], None]]:
        """The same for `play`."""
        yield lambda: self.play(queue, params)

    def wait_until_idle(self) -> None:
        """Let whatever `sampling` or `playing` has begun come to its end."""
        return

    def note_new_weights(self) -> None:
        """The policy has been updated. A sampler that has a copy of its weights, or their keys, must renew those."""
        return

    def release_memory(self) -> None:
        """No prompt that comes later will go on from those so far, and the device's memory is needed for other work."""
        return

    def close(self) -> None:
        """The run has ended, in whatever way."""
        return


def play_in_static_batches(
    queue: TurnQueue,
    sample: Callable[[list[Request]], Completions],
    any_rank_continues: Callable[[bool], bool] = bool,
) -> None:
    """Finish all the turns that are ready, and then take those that have become so. The first batch may be empty."""
    while True:
        requests = queue.take(wait=True)
        for request, completions in zip(requests, sample(requests), strict=True):
            for number, completion in enumerate(completions):
                queue.finish(request, number, completion)
        if not any_rank_continues(not queue.is_empty):
            return
