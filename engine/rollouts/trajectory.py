"""What a rollout gives: for each prompt a group of trajectories, each of them one or more sampled turns."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from forktune.data.fork import Answer, Fork, stack_media
from forktune.data.rendering.renderer import Renderer
from forktune.data.row import Row
from forktune.models.sampling.interface import Completion


@dataclass(frozen=True)
class Turn(Completion):
    """What the model was shown since its last turn, and what it then sampled. A first turn follows the prompt.

    context_ids   \\n<|im_start|>user\\nColder.<|im_end|>\\n<|im_start|>assistant\\n     no loss
    ids           Seven.<|im_end|>                                                  loss
    """

    context_ids: list[int] = field(default_factory=list)
    media: dict[str, Tensor] = field(default_factory=dict)  # the processor's tensors for the media in `context_ids`


@dataclass(eq=False)
class Prompt:
    row: Row
    renderer: Renderer
    is_local: bool  # this rank samples it

    @functools.cached_property
    def fork(self) -> Fork:
        """Its ids and media tensors. A rank decodes the media only if it needs them."""
        return self.renderer.prompt_fork(self.row)

    def release_media(self) -> None:
        vars(self).pop("fork", None)


@dataclass(eq=False)
class Trajectory:
    """One sample of a prompt, from its first turn to its reward. Every rank has all of a step's.

    The tensors are on the CPU. Unless noted they are [T], with a value for each sampled token of all the turns.
    """

    prompt: Prompt
    turns: list[Turn]
    text: str  # what the rewards read
    rewards: Tensor  # [rewards], before their scales; NaN where one gave no score
    total_reward: float = 0.0
    entropy: Tensor | None = None  # from the sampler, or else from the pass for `old_logprobs`
    # A method adds those of these that it needs.
    old_logprobs: Tensor | None = None  # under the policy that sampled it, as the trainer computes them
    ref_logprobs: Tensor | None = None
    old_values: Tensor | None = None
    advantages: Tensor | None = None
    returns: Tensor | None = None  # the value head's targets

    def __len__(self) -> int:
        return sum(len(turn.ids) for turn in self.turns)

    @property
    def answer(self) -> Answer:
        """All that follows the prompt, with a loss mask that is true on the sampled tokens."""
        ids = [token for turn in self.turns for token in turn.context_ids + turn.ids]
        mask = [flag for turn in self.turns for flag in [False] * len(turn.context_ids) + [True] * len(turn.ids)]
        return Answer(ids, None if all(mask) else mask, media=stack_media([turn.media for turn in self.turns]))

    @property
    def sampler_logprobs(self) -> Tensor:
        return torch.tensor([logprob for turn in self.turns for logprob in turn.logprobs])

    @property
    def sampler_log_ratio(self) -> Tensor:
        assert self.old_logprobs is not None
        return self.old_logprobs - self.sampler_logprobs

    @property
    def is_truncated(self) -> bool:
        return self.turns[-1].finish_reason == "length"

    @property
    def has_reward(self) -> bool:
        """False if every reward gave None. Its `total_reward` then only stands in, and it is not learned from."""
        return not self.rewards.isnan().all()

    @property
    def has_advantage(self) -> bool:
        return self.advantages is not None and bool(self.advantages.any())

    def rewards_by(self, labels: Sequence[str]) -> dict[str, float | None]:
        scores = [None if math.isnan(score) else score for score in self.rewards.tolist()]
        return dict(zip(labels, scores, strict=True))


class Group(list[Trajectory]):
    """Trajectories of one prompt."""

    @property
    def prompt(self) -> Prompt:
        return self[0].prompt

    @property
    def fork(self) -> Fork:
        return self.prompt.fork.with_answers(trajectory.answer for trajectory in self)

    @property
    def is_tied(self) -> bool:
        """Such a group has zero variance, so comparing its trajectories teaches nothing."""
        return len({trajectory.total_reward for trajectory in self}) == 1


def trajectories_of(groups: Iterable[Group]) -> list[Trajectory]:
    return [trajectory for group in groups for trajectory in group]


def grouped(trajectories: Iterable[Trajectory]) -> list[Group]:
    """Those of a prompt must be neighbours."""
    return [Group(own) for _, own in itertools.groupby(trajectories, key=lambda trajectory: trajectory.prompt)]
