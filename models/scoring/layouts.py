"""The two ways to lay forks out for a forward pass.

padded   [prompt | chosen   ]      shared   [prompt | chosen | rejected][prompt | chosen | rejected]
         [prompt | rejected ]

Where all the prompts of a packed row have a common prefix, such as a system prompt, that too appears only once. So does
the context that an answer has in common with an earlier one, as the turns of a chat do when history is rewritten.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from forktune.data.fork import Answer, Fork, stack_media
from forktune.models.attention.packing import Packing, Segment

SHORTEST_COMMON_PREFIX = 8  # tokens; a shorter one saves less than its masks cost


@dataclass(frozen=True)
class ModelInputs:
    ids: Tensor  # [rows, T]
    mask: Tensor  # [rows, T], false on padding
    is_answer: Tensor  # [rows, T]
    media: dict[str, Tensor]
    lengths: Tensor  # of the longest sequence that a token is part of: [rows, 1] if padded, and [1, T] if packed
    # The next four index the flattened [rows × T] positions.
    predicting: Tensor  # [N]: for each scored token, the position before it
    last: Tensor  # [answers]: each answer's last token
    fork_tokens: list[Tensor]  # each fork's tokens, its prompt counted once
    answer_tokens: list[Tensor]  # each answer's tokens, with its prompt's
    packing: Packing | None = None
    rows_per_audio: list[int] | None = None  # for Whisper


def padded(forks: Sequence[Fork], pad_id: int) -> ModelInputs:
    """One row for each answer, padded on the right, with the fork's media repeated."""
    rows = [(fork, answer) for fork in forks for answer in fork.answers]
    sequences = [fork.prompt + answer.ids for fork, answer in rows]
    lengths = torch.tensor([len(sequence) for sequence in sequences])
    prompt_lengths = torch.tensor([len(fork.prompt) for fork, _ in rows])
    width = int(lengths.max())
    ids = torch.tensor([sequence + [pad_id] * (width - len(sequence)) for sequence in sequences])
    mask = torch.arange(width) < lengths[:, None]
    is_answer = torch.arange(width) >= prompt_lengths[:, None]

    predicting = []
    for row, (fork, answer) in enumerate(rows):
        before_answer = row * width + len(fork.prompt) - 1
        predicting += [before_answer + position for position in answer.scored_positions]

    positions = torch.arange(ids.numel()).view_as(ids)
    first_own_columns = []  # a row's tokens before this column are in an earlier row too
    for fork in forks:
        first_own_columns += [0, *(len(fork.prompt) + start.length for start in fork.shared_starts[1:])]
    counted_once = mask & (torch.arange(width) >= torch.tensor(first_own_columns)[:, None])
    return ModelInputs(
        ids=ids,
        mask=mask,
        is_answer=is_answer,
        media=stack_media([media for fork, answer in rows for media in (fork.media, answer.media)]),
        lengths=lengths[:, None],
        predicting=torch.tensor(predicting),
        last=positions[:, 0] + lengths - 1,
        fork_tokens=list(positions[counted_once].split([fork.tokens for fork in forks])),
        answer_tokens=list(positions[mask].split(lengths.tolist())),
    )


def common_prefix_length(forks: Sequence[Fork], media_ids: Collection[int]) -> int:
    """Return how many leading tokens the forks can share. Each keeps its media and its prompt's last token."""
    length = 0
    for tokens in zip(*(fork.prompt[:-1] for fork in forks), strict=False):
        if len(set(tokens)) > 1 or tokens[0] in media_ids:
            break
        length += 1
    return length if len(forks) > 1 and length >= SHORTEST_COMMON_PREFIX else 0


def shared(forks: Sequence[Fork], common_prefix: int = 0) -> ModelInputs:
    """One row without padding, in which each prompt appears once. Only the first fork has the common prefix."""
    # One entry for each token of the row.
    ids: list[int] = []
    is_answer: list[bool] = []
    unpacked_positions: list[int] = []
    fork_starts: list[int] = []
    prompt_ends: list[int] = []
    answer_starts: list[int] = []
    prefix_offsets: list[int] = []
    lengths: list[int] = []

    predicting = []
    last = []
    segments = []
    fork_tokens = []
    answer_tokens = []
    for fork in forks:
        start = len(ids)
        left_out = common_prefix if start > 0 else 0
        ids += fork.prompt[left_out:]
        prompt_end = len(ids)
        prompt_positions = [*range(left_out), *range(start, prompt_end)]
        prompt_runs = [run for run in (range(left_out), range(start, prompt_end)) if run]
        is_answer += [False] * (prompt_end - start)
        unpacked_positions += range(start, prompt_end)
        answer_starts += [prompt_end] * (prompt_end - start)
        prefix_offsets += [left_out] * (prompt_end - start)

        answer_positions: list[list[int]] = []  # where each answer's tokens are, those that it shares included
        for answer, (earlier, shared_length) in zip(fork.answers, fork.shared_starts, strict=True):
            shared_positions = answer_positions[earlier][:shared_length] if shared_length else []
            own_ids = answer.ids[shared_length:]
            tokens = range(len(ids), len(ids) + len(own_ids))
            ids += own_ids
            is_answer += [True] * len(own_ids)
            unpacked_positions += range(prompt_end + shared_length, prompt_end + len(answer))
            answer_starts += [tokens.start] * len(own_ids)
            prefix_offsets += [left_out + shared_length] * len(own_ids)
            before_each_token = [prompt_positions[-1], *shared_positions, *tokens]
            predicting += [before_each_token[position] for position in answer.scored_positions]
            last.append(tokens[-1])
            if not answer_positions:  # the first follows its prompt directly, so the two are one causal sequence
                segments.append(Segment(range(start, tokens.stop), prefix=prompt_runs[:-1]))
            else:
                segments.append(Segment(tokens, prefix=prompt_runs + _as_runs(shared_positions)))
            answer_positions.append([*shared_positions, *tokens])

        fork_starts += [start] * (len(ids) - start)
        prompt_ends += [prompt_end] * (len(ids) - start)
        lengths += [len(fork.prompt) + max(len(answer) for answer in fork.answers)] * (len(ids) - start)
        fork_tokens.append(torch.tensor([*range(left_out), *range(start, len(ids))]))
        answer_tokens += [torch.tensor(prompt_positions + positions) for positions in answer_positions]

    packing = Packing(
        unpacked_positions=torch.tensor(unpacked_positions),
        fork_starts=torch.tensor(fork_starts),
        prompt_ends=torch.tensor(prompt_ends),
        answer_starts=torch.tensor(answer_starts),
        prefix_offsets=torch.tensor(prefix_offsets),
        segments=segments,
    )
    return ModelInputs(
        ids=torch.tensor([ids]),
        mask=torch.ones(1, len(ids), dtype=torch.bool),
        is_answer=torch.tensor([is_answer]),
        media=stack_media([media for fork in forks for media in fork.all_media]),
        lengths=torch.tensor([lengths]),
        predicting=torch.tensor(predicting),
        last=torch.tensor(last),
        fork_tokens=fork_tokens,
        answer_tokens=answer_tokens,
        packing=packing,
    )


def _as_runs(positions: list[int]) -> list[range]:
    starts = [index for index, position in enumerate(positions) if not index or position != positions[index - 1] + 1]
    edges = itertools.pairwise([*starts, len(positions)])
    return [range(positions[start], positions[stop - 1] + 1) for start, stop in edges]


def after_cached_prefix(forks: Sequence[Fork], lengths: Sequence[int]) -> ModelInputs:
    """The shared layout, less so many leading tokens of each prompt, which an earlier pass computed.

    Each fork has only the media of the tokens that are left.
    """
    inputs = shared([Fork(one.prompt[at:], one.answers, one.media) for one, at in zip(forks, lengths, strict=True)])
    assert inputs.packing is not None
    cached = list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(lengths, initial=-sum(lengths)))))
    by_answer = [tokens for fork, tokens in zip(forks, cached, strict=True) for _ in fork.answers]
    segments = [
        Segment(segment.tokens, [tokens, *segment.prefix])
        for segment, tokens in zip(inputs.packing.segments, by_answer, strict=True)
    ]
    return dataclasses.replace(inputs, packing=dataclasses.replace(inputs.packing, segments=segments, cached=cached))


def shared_among_alike(forks: Sequence[Fork], kind: Callable[[Fork, Answer], object]) -> ModelInputs:
    """The shared layout, except that an answer shares its prompt only with neighbours of the same `kind`."""

    def split(fork: Fork) -> list[Fork]:
        return [fork.with_answers(run) for _, run in itertools.groupby(fork.answers, functools.partial(kind, fork))]

    parts_by_fork = [split(fork) for fork in forks]
    inputs = shared([part for parts in parts_by_fork for part in parts])
    tokens = iter(inputs.fork_tokens)
    return dataclasses.replace(
        inputs, fork_tokens=[torch.cat([next(tokens) for _ in parts]) for parts in parts_by_fork]
    )


def positions_in_output(positions: Tensor, inputs: ModelInputs, width: int, mask: Tensor | None) -> Tensor:
    """Move flat positions to where they are in an output that is `width` long, with the 2D `mask` if one is known.

    Some models insert media tokens inside `forward`. Those come before the answer, so each row's tokens keep their
    distance from its end.
    """
    row_count, input_width = inputs.ids.shape
    if width == input_width:
        return positions
    shifts = torch.full((row_count,), width - input_width)
    if mask is not None and mask.shape == (row_count, width):
        output_ends = (mask.cpu().bool() * torch.arange(1, width + 1)).amax(1)  # just past each row's last real token
        shifts = output_ends - inputs.mask.sum(1)
    rows = positions // input_width
    columns = positions % input_width
    return rows * width + columns + shifts[rows]
