"""The record that follows a response from sampling to the loss, and the views of a step's responses."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from forktune.data.answer import Answer
from forktune.data.fork import Fork
from forktune.data.rendering.renderer import Renderer
from forktune.data.row import Row
from forktune.engine.distributed.process_group import Cluster
from forktune.engine.rewards import Rewards, scaled_scores
from forktune.models.sampling.interface import Completion
from forktune.models.scoring.scorer import Scores


@dataclass(frozen=True, eq=False)
class Response:
    """Every rank has all of a step's responses. The tensors are on the CPU, and [tokens] unless noted."""

    prompt_index: int  # among the step's rows
    completion: Completion
    text: str
    rewards: Tensor  # [rewards], before their scales; NaN where one gave no score
    entropy: Tensor | None  # from the sampler, or else from the pass for `old_logps`
    total_reward: float = 0.0
    # These are added where the run needs them.
    old_logps: Tensor | None = None  # under the policy that sampled it
    ref_logps: Tensor | None = None
    old_values: Tensor | None = None
    advantages: Tensor | None = None
    returns: Tensor | None = None  # the value head's targets

    def __len__(self) -> int:
        return len(self.completion.ids)

    @property
    def is_truncated(self) -> bool:
        return self.completion.finish_reason == "length"

    @property
    def is_scored(self) -> bool:
        """False if every reward gave None. Its `total_reward` then only stands in, and it is not learned from."""
        return not self.rewards.isnan().all()

    @property
    def has_advantage(self) -> bool:
        return self.advantages is not None and bool(self.advantages.any())

    @property
    def sampler_log_ratio(self) -> Tensor:
        """Each token's log-prob as the trainer has it, minus that with which it was sampled."""
        assert self.old_logps is not None
        return self.old_logps - torch.tensor(self.completion.logps)


class Prompts:
    """A step's rows. A prompt's media are decoded when this rank first needs them, and then kept for the step."""

    def __init__(self, rows: list[Row], renderer: Renderer, cluster: Cluster) -> None:
        self.rows = rows
        self.local_indices = cluster.indices_for_rank([len(row.prompt_ids) for row in rows])  # those sampled here
        self._renderer = renderer
        self._forks = {index: renderer.prompt_fork(rows[index]) for index in self.local_indices}

    def fork(self, index: int) -> Fork:
        if index not in self._forks:
            self._forks[index] = self._renderer.prompt_fork(self.rows[index])
        return self._forks[index]


class PaddedResponses(NamedTuple):
    """Responses side by side, as `losses` takes them. Each tensor is [responses, T], and 0 where they have none."""

    mask: Tensor
    old_logps: Tensor
    ref_logps: Tensor
    old_values: Tensor
    advantages: Tensor
    returns: Tensor


def pad_responses(responses: Sequence[Response]) -> PaddedResponses:
    lengths = torch.tensor([len(response) for response in responses])
    mask = torch.arange(int(lengths.max())) < lengths[:, None]

    def padded(name: str) -> Tensor:
        rows = [getattr(response, name) for response in responses]
        filled = [torch.zeros(len(one)) if row is None else row for one, row in zip(responses, rows, strict=True)]
        return pad_sequence(filled, batch_first=True)

    return PaddedResponses(mask, *(padded(name) for name in PaddedResponses._fields[1:]))


def with_total_rewards(responses: list[Response], rewards: Rewards) -> list[Response]:
    """`responses` are a whole rollout's, in the order of their prompts."""
    scores = torch.stack([response.rewards for response in responses])
    by_group = scores.unflatten(0, (len(by_prompt(responses)), -1))  # [prompts, samples, rewards]
    totals = scaled_scores(by_group, rewards.scales).sum(-1).flatten().tolist()
    return [dataclasses.replace(one, total_reward=total) for one, total in zip(responses, totals, strict=True)]


def is_tied(responses: Sequence[Response]) -> bool:
    return len({response.total_reward for response in responses}) == 1


def by_prompt(responses: Sequence[Response]) -> dict[int, list[Response]]:
    groups: dict[int, list[Response]] = {}
    for response in responses:
        groups.setdefault(response.prompt_index, []).append(response)
    return groups


def with_completions(prompt: Fork, completions: Sequence[Completion]) -> Fork:
    return prompt.with_answers(Answer(completion.ids) for completion in completions)


class TokenScores(NamedTuple):
    """One answer's scores, [tokens] each."""

    logps: Tensor
    values: Tensor
    entropy: Tensor


def by_answer(per_fork: Sequence[Scores]) -> list[TokenScores]:
    return [
        TokenScores(scores.logps[row][mask], scores.values[row][mask], scores.entropy[row][mask])
        for scores in per_fork
        for row, mask in enumerate(scores.mask)
    ]
