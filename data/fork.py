"""The fork: one prompt with its media, and the answers that branch from it. Every method scores forks."""

import dataclasses
import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from forktune.data.storage import bytes_digest, digest


@dataclass(frozen=True, eq=False)
class Fork:
    prompt: list[int]
    answers: list[list[int]]
    media: dict[str, Tensor] = field(default_factory=dict)  # the processor's tensors for this prompt alone

    @property
    def tokens(self) -> int:
        return len(self.prompt) + sum(map(len, self.answers))

    @functools.cached_property
    def digest(self) -> str:
        """A hash of everything that the model sees."""
        return digest(self.prompt, self.answers, {name: tensor_digest(value) for name, value in self.media.items()})

    def with_answers(self, answers: Iterable[list[int]]) -> Self:
        return dataclasses.replace(self, answers=list(answers))


def tensor_digest(tensor: Tensor) -> str:
    content = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    return f"{tensor.dtype}{list(tensor.shape)}{bytes_digest(content.data)}"
