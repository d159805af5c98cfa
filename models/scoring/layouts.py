"""The two ways to lay forks out for a forward pass.

padded   [prompt | chosen   ]      shared   [prompt | chosen | rejected][prompt | chosen | rejected]
         [prompt | rejected ]

Where all the prompts of a shared pack begin alike, as with a system prompt, that stem too appears only once.
"""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from forktune.data.fork import Fork

SHORTEST_STEM = 8  # tokens; a shorter one saves less than its masks cost


class Segment(NamedTuple):
    """Tokens of a pack that attend among themselves and to `prefix`, and to nothing else."""

    tokens: range
    prefix: list[int]  # in order, they stand for the columns just before the first of `tokens`


class Pack(NamedTuple):
    # [T]. Where each token would be if it followed its prompt directly, with the fork left at its place in the pack.
    # The model's own mask function and position ids are read there, which keeps sliding windows and M-RoPE right.
    columns: Tensor
    fork_starts: Tensor  # [T]
    skipped: Tensor  # [T]: the stem's length, in the forks that borrow it
    segments: list[Segment]


@dataclass(frozen=True)
class Batch:
    ids: Tensor  # [rows, T]
    mask: Tensor  # [rows, T], false on padding
    is_answer: Tensor  # [rows, T]
    media: dict[str, Tensor]
    # The next three index the flattened [rows × T] positions.
    predicting: Tensor  # [N]: for each scored token, the position before it
    last: Tensor  # [answers]: each answer's last token
    fork_tokens: list[Tensor]  # each fork's tokens, its prompt counted once
    pack: Pack | None = None


def padded(forks: Sequence[Fork], filler: int) -> Batch:
    """One row for each answer, padded on the right, with the prompt's media repeated."""
    rows = [(fork, answer) for fork in forks for answer in fork.answers]
    lengths = torch.tensor([len(fork.prompt) + len(answer) for fork, answer in rows])
    width = int(lengths.max())
    ids = torch.tensor([(fork.prompt + answer + [filler] * width)[:width] for fork, answer in rows])
    mask = torch.arange(width) < lengths[:, None]
    is_answer = torch.arange(width) >= torch.tensor([len(fork.prompt) for fork, _ in rows])[:, None]
    positions = torch.arange(ids.numel()).view_as(ids)
    counted = mask & (is_answer | torch.tensor([i == 0 for fork in forks for i in range(len(fork.answers))])[:, None])
    return Batch(
        ids,
        mask,
        is_answer,
        stack_media([fork for fork, _ in rows]),
        predicting=positions[mask & is_answer] - 1,
        last=positions[:, 0] + lengths - 1,
        fork_tokens=list(positions[counted].split([fork.tokens for fork in forks])),
    )


def stem_length(forks: Sequence[Fork], media_ids: Collection[int]) -> int:
    """Return how many leading tokens the forks can share. Each keeps its media and its prompt's last token."""
    columns = zip(*(fork.prompt[:-1] for fork in forks), strict=False)
    length = sum(1 for _ in itertools.takewhile(lambda ids: len(set(ids)) == 1 and ids[0] not in media_ids, columns))
    return length if length >= SHORTEST_STEM and len(forks) > 1 else 0


def shared(forks: Sequence[Fork], stem: int = 0) -> Batch:
    """One row without padding, in which each prompt appears once. Later forks borrow the first one's `stem`."""
    ids: list[int] = []
    columns, starts, skipped, is_answer = [], [], [], []  # type: ignore[var-annotated]
    predicting, last, segments, fork_tokens = [], [], [], []
    for fork in forks:
        start, borrowed = len(ids), list(range(stem if ids else 0))
        ids += fork.prompt[len(borrowed) :]
        prompt = range(start, len(ids))
        columns += prompt
        for answer in fork.answers:
            tokens = range(len(ids), len(ids) + len(answer))
            ids += answer
            columns += range(prompt.stop, prompt.stop + len(answer))
            predicting += [prompt[-1], *tokens[:-1]]
            last.append(tokens[-1])
            if tokens.start == prompt.stop:
                segments.append(Segment(range(start, tokens.stop), borrowed))
            else:
                segments.append(Segment(tokens, [*borrowed, *prompt]))
        starts += [start] * (len(ids) - start)
        skipped += [len(borrowed)] * (len(ids) - start)
        is_answer += [False] * len(prompt) + [True] * (len(ids) - prompt.stop)
        fork_tokens.append(torch.tensor([*borrowed, *range(start, len(ids))]))
    return Batch(
        torch.tensor([ids]),
        torch.ones(1, len(ids), dtype=torch.bool),
        torch.tensor([is_answer]),
        stack_media(forks),
        torch.tensor(predicting),
        torch.tensor(last),
        fork_tokens,
        Pack(torch.tensor(columns), torch.tensor(starts), torch.tensor(skipped), segments),
    )


def stack_media(forks: Sequence[Fork]) -> dict[str, Tensor]:
    """Join the forks' media tensors along their first axis, padding the others with zeros as processors do."""
    stacked = {}
    for name in dict.fromkeys(name for fork in forks for name in fork.media):
        tensors = [fork.media[name] for fork in forks if name in fork.media]
        largest = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
        stacked[name] = torch.cat([_pad_to(tensor, largest) for tensor in tensors])
    return stacked


def _pad_to(tensor: Tensor, sizes: list[int]) -> Tensor:
    missing = [(0, size - own) for size, own in zip(sizes, tensor.shape[1:], strict=True)]
    return torch.nn.functional.pad(tensor, list(itertools.chain(*reversed(missing))))


def trim(positions: Tensor, batch: Batch, width: int, mask: Tensor | None) -> Tensor:
    """Move flat positions to where they are in an output that is `width` long, with the 2D `mask` if one is known.

    Some models insert media tokens inside `forward`. Those come before the answer, so each row's tokens keep their
    distance from its end.
    """
    given = batch.ids.shape[1]
    if width == given:
        return positions
    shifts = torch.full((len(batch.ids),), width - given)
    if mask is not None and mask.shape == (len(batch.ids), width):
        shifts = (mask.cpu().bool() * torch.arange(1, width + 1)).amax(1) - batch.mask.sum(1)
    rows = positions // given
    return rows * width + positions % given + shifts[rows]


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy from pinned memory, so that the host can go on queueing work during the transfer."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
