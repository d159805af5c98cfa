"""What the methods ask of a sampler. A serving engine can stand behind the same call."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from forktune.data.fork import Fork
from forktune.data.randomness import Seed
from forktune.models.scoring.plan import Distribution

FinishReason = Literal["stop", "stop_string", "length"]  # "stop" is for a stop token


@dataclass(frozen=True)
class Request:
    prompt: Fork  # its ids and media; any answers are ignored
    count: int  # how many completions
    seed: Seed  # all the randomness there is, so the completions do not depend on the other requests
    room: int | None = None  # the tokens that the context leaves, which may be fewer than `max_new_tokens`


@dataclass(frozen=True)
class SamplingParams:
    max_new_tokens: int
    distribution: Distribution
    greedy: bool = False  # take the likeliest tokens
    stop_strings: tuple[str, ...] = ()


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
        if ids[-1] in self.ids:
            return "stop"
        if params.stop_strings:
            # Only the end can be new. A token has at least one byte, and the first may lose a space in decoding.
            most_tokens = max(len(string.encode()) for string in params.stop_strings) + 1
            ending = self.text_of(ids[-most_tokens:])
            if any(string in ending for string in params.stop_strings):
                return "stop_string"
        return "length" if len(ids) in (params.max_new_tokens, request.room) else None


class Sampler(ABC):
    @abstractmethod
    def sample(self, requests: Sequence[Request], params: SamplingParams) -> list[list[Completion]]:
        """Return each request's completions, batched however the sampler likes.

        Every rank calls this at the same time with its own requests, even a rank that has none.
        """

    def note_new_weights(self) -> None:
        """The policy has been updated. A sampler that has a copy of its weights, or their keys, must renew those."""
        return

    def release_memory(self) -> None:
        """No prompt that comes later will go on from those so far, and the device's memory is needed for other work."""
        return

    def close(self) -> None:
        """The run has ended, in whatever way."""
        return
