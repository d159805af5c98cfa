"""The fork: one prompt with its media, and the answers that branch from it. Every method scores forks."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor

from forktune.data.storage import bytes_digest, digest

# The candidates of a pair. An SFT row has only the first, and a ranked row has more, from the best to the worst.
CHOSEN, REJECTED = range(2)


@dataclass(frozen=True)
class Answer:
    ids: list[int]
    # One flag for each id, or None where all are scored. The others are context, such as a tool's result.
    loss_mask: list[bool] | None = None
    # The candidate whose log-prob this adds to. One has several answers where its template rewrites earlier turns.
    candidate: int = CHOSEN
    # What SFT multiplies each scored token's loss by, or None where that is 1 for all of them.
    weights: list[float] | None = None
    # The processor's tensors for media among its own ids, such as a tool's image. They follow those of its fork.
    media: dict[str, Tensor] = field(default_factory=dict, compare=False)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def scored_positions(self) -> list[int]:
        if self.loss_mask is None:
            return list(range(len(self.ids)))
        return [position for position, is_scored in enumerate(self.loss_mask) if is_scored]

    @property
    def scored_count(self) -> int:
        return len(self.ids) if self.loss_mask is None else sum(self.loss_mask)

    @property
    def scored_ids(self) -> list[int]:
        return [self.ids[position] for position in self.scored_positions]

    @property
    def scored_weights(self) -> list[float]:
        return self.weights or [1.0] * self.scored_count

    @property
    def leading_context(self) -> list[int]:
        """The ids before the first scored one."""
        return [] if self.loss_mask is None else self.ids[: self.loss_mask.index(True)]


class SharedStart(NamedTuple):
    """An answer's first `length` ids are those of an earlier answer of its fork."""

    earlier_answer: int
    length: int


@dataclass(frozen=True, eq=False)
class Fork:
    prompt: list[int]
    answers: list[Answer]
    media: dict[str, Tensor] = field(default_factory=dict)  # the processor's tensors, which all its answers get

    @functools.cached_property
    def shared_starts(self) -> list[SharedStart]:
        """For each answer, the most leading context that it can take from an earlier one. That is computed once."""
        starts = []
        for number, answer in enumerate(self.answers):
            context = [] if answer.media else answer.leading_context  # equal ids may stand for other media
            lengths = [common_length(context, earlier.ids) for earlier in self.answers[:number]] if context else []
            longest = max(lengths, default=0)
            starts.append(SharedStart(lengths.index(longest) if lengths else 0, longest))
        return starts

    @functools.cached_property
    def tokens(self) -> int:
        """The fork's size, with its prompt and its answers' shared starts counted once."""
        has_context = any(answer.loss_mask is not None for answer in self.answers)
        shared = sum(start.length for start in self.shared_starts) if has_context else 0
        return len(self.prompt) + sum(len(answer) for answer in self.answers) - shared

    @functools.cached_property
    def digest(self) -> str:
        """A hash of everything that the model sees."""
        answers = [(answer.ids, answer.loss_mask) for answer in self.answers]
        media = {name: tensor_digest(tensor) for name, tensor in stack_media(self.all_media).items()}
        return digest(self.prompt, answers, media)

    @property
    def all_media(self) -> list[dict[str, Tensor]]:
        return [self.media, *(answer.media for answer in self.answers)]

    def with_answers(self, answers: Iterable[Answer]) -> Self:
        return dataclasses.replace(self, answers=list(answers))


def common_length(one: list[int], other: list[int]) -> int:
    """Return how many leading ids the two have in common."""
    shorter = min(len(one), len(other))
    if one[:shorter] == other[:shorter]:  # the usual case, and much faster than the search
        return shorter
    return next(length for length in range(shorter) if one[length] != other[length])


def tensor_digest(tensor: Tensor) -> str:
    raw_bytes = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    return f"{tensor.dtype}{list(tensor.shape)}{bytes_digest(raw_bytes.data)}"


def stack_media(media: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Join media tensors along their first axis, padding the others with zeros as processors do."""
    stacked = {}
    for name in dict.fromkeys(name for own in media for name in own):
        tensors = [own[name] for own in media if name in own]
        shapes = [tensor.shape[1:] for tensor in tensors]
        largest = [max(sizes) for sizes in zip(*shapes, strict=True)]
        stacked[name] = torch.cat([_pad_to(tensor, largest) for tensor in tensors])
    return stacked


def _pad_to(tensor: Tensor, sizes: list[int]) -> Tensor:
    before_and_after = [(0, wanted - size) for wanted, size in zip(sizes, tensor.shape[1:], strict=True)]
    last_axis_first = itertools.chain(*reversed(before_and_after))
    return torch.nn.functional.pad(tensor, list(last_axis_first))
