"""The fork: one prompt with its media, and the answers that branch from it. Every method scores forks."""

import dataclasses
import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from forktune.data.answer import Answer
from forktune.data.storage import bytes_digest, digest


@dataclass(frozen=True, eq=False)
class Fork:
    prompt: list[int]
    answers: list[Answer]
    media: dict[str, Tensor] = field(default_factory=dict)  # the processor's tensors for this fork alone

    @property
    def tokens(self) -> int:
        """The fork's size with its prompt counted once."""
        return len(self.prompt) + sum(len(answer) for answer in self.answers)

    @functools.cached_property
    def digest(self) -> str:
        """A hash of everything that the model sees."""
        answers = [answer.to_json() for answer in self.answers]
        media = {name: tensor_digest(tensor) for name, tensor in self.media.items()}
        return digest(self.prompt, answers, media)

    def with_answers(self, answers: Iterable[Answer]) -> Self:
        return dataclasses.replace(self, answers=list(answers))


def tensor_digest(tensor: Tensor) -> str:
    raw_bytes = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    return f"{tensor.dtype}{list(tensor.shape)}{bytes_digest(raw_bytes.data)}"
