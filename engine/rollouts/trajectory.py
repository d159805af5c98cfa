"""What a rollout gives: for each prompt a group of trajectories, each of them one or more sampled turns."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from forktune.data.example import Example, MediaFile, Message, UnprocessedPrompt, with_media
from forktune.data.fork import Answer, Fork, common_length, stack_media
from forktune.data.media.locating import path_for_logs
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
    media: dict[str, Tensor] = field(default_factory=dict)  # the processor's tensors for the observation's media
    # Where the template has rewritten history: `context_ids` follow only so many of the earlier ids, the prompt's too.
    kept: int | None = None
    version: int | None = None  # under `rollout.lag`, how many steps the weights that sampled it had taken

    def after(self, before: list[int], context: list[int], media: dict[str, Tensor]) -> "Turn":
        """Return it as sampled in `context`, where `before` was the last turn's context and its ids."""
        kept = common_length(before, context)
        return dataclasses.replace(
            self, context_ids=context[kept:], media=media, kept=None if kept == len(before) else kept
        )


@dataclass
class EpisodeLog:
    """An episode as a chat, for rewards, logs and people. Training goes by the turns' ids alone."""

    messages: list[Message] = field(default_factory=list)  # those after the prompt
    files: dict[str, list[MediaFile]] = field(default_factory=dict)  # their media, by kind
    tool_calls: int = 0
    tool_errors: list[str] = field(default_factory=list)
    failure: str | None = None  # the environment's
    ran_out_of_room: bool = False
    is_well_formed: bool = True  # the chat template can write all of its turns


@dataclass(eq=False)
class Prompt:
    row: Row
    renderer: Renderer
    is_local: bool  # this rank samples it

    @classmethod
    def rewritten(cls, row: Row, example: Example, fork: Fork, renderer: Renderer) -> "Prompt":
        """Return a row's prompt as an environment or a teacher has it, which `fork` is the rendering of."""
        prompt = cls(dataclasses.replace(row, example=example, forks=[Fork(fork.prompt, [])]), renderer, is_local=True)
        prompt.fork = fork
        return prompt

    @functools.cached_property
    def fork(self) -> Fork:
        """Its ids and media tensors. A rank decodes the media only if it needs them."""
        return self.renderer.prompt_fork(self.row)

    def unprocessed(self) -> UnprocessedPrompt:
        return self.renderer.unprocessed_prompt(self.row.example)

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
    teacher_logprobs: Tensor | None = None
    old_values: Tensor | None = None
    advantages: Tensor | None = None
    returns: Tensor | None = None  # the value head's targets
    episode: EpisodeLog | None = None
    reward_parts: dict[str, float] = field(default_factory=dict)  # by "<label>/<part>"; they are only logged
    is_stale: bool = False  # the weights have taken a step since they sampled it

    def __len__(self) -> int:
        return sum(len(turn.ids) for turn in self.turns)

    @property
    def answer_count(self) -> int:
        """The number of its answers. A turn after a rewriting of history begins another."""
        return 1 + sum(turn.kept is not None for turn in self.turns)

    def answers(self, start: int, prompt_media: dict[str, Tensor]) -> list[Answer]:
        """Return its ids from `start` on, with each turn in the context that it was sampled in, and scored only there.

        `prompt_media` are for the prompt's own ids from `start` on.
        """
        answers = []
        ids = list(self.prompt.row.prompt_ids)
        mask = [False] * len(ids)
        media = [prompt_media]
        for turn, following in itertools.pairwise([*self.turns, None]):
            assert turn is not None
            ids += turn.context_ids + turn.ids
            mask += [False] * len(turn.context_ids) + [True] * len(turn.ids)
            media.append(turn.media)
            if following is None or following.kept is not None:
                answers.append(
                    Answer(ids[start:], None if all(mask[start:]) else mask[start:], media=stack_media(media))
                )
            if following is not None and following.kept is not None:
                ids, mask = ids[: following.kept], [False] * following.kept
        return answers

    @property
    def sampler_logprobs(self) -> Tensor:
        return torch.tensor([logprob for turn in self.turns for logprob in turn.logprobs])

    @property
    def sampler_log_ratio(self) -> Tensor:
        assert self.old_logprobs is not None
        return self.old_logprobs - self.sampler_logprobs

    @property
    def is_truncated(self) -> bool:
        ran_out_of_room = self.episode is not None and self.episode.ran_out_of_room
        return ran_out_of_room or any(turn.finish_reason == "length" for turn in self.turns)

    @property
    def failure(self) -> str | None:
        """What went wrong in its environment. Such a trajectory has no rewards, and may have no turns."""
        return None if self.episode is None else self.episode.failure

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

    def description(self) -> dict[str, Any]:
        """Return what the logs show of it. An episode's prompt is its own, since a reset may have added to it."""
        if self.episode is None:
            return {"response": self.text}
        paths = {kind: map(path_for_logs, files) for kind, files in self.episode.files.items()}
        record = {"response": self.text, "messages": with_media(self.episode.messages, paths)}
        return self.prompt.row.description() | record | ({"failure": self.failure} if self.failure else {})

    def release_media(self) -> None:
        self.prompt.release_media()
        self.turns = [dataclasses.replace(turn, media={}) if turn.media else turn for turn in self.turns]


class Group(list[Trajectory]):
    """Trajectories of one row. They have one prompt, unless an environment began them differently."""

    @property
    def prompt(self) -> Prompt:
        return self[0].prompt

    @property
    def fork(self) -> Fork:
        """Of trajectories that have one prompt. It has each one's `answer_count` answers, in order."""
        prompt = self.prompt.fork
        start = min([len(prompt.prompt), *(turn.kept for one in self for turn in one.turns if turn.kept is not None)])
        placeholders = [at for at, token in enumerate(prompt.prompt) if token in self.prompt.renderer.media_ids]
        if placeholders and start <= placeholders[-1]:  # history was rewritten before the prompt's last medium
            start, shared_media, own_media = min(start, placeholders[0]), {}, prompt.media
        else:
            shared_media, own_media = prompt.media, {}
        return Fork(prompt.prompt[:start], [own for one in self for own in one.answers(start, own_media)], shared_media)

    @property
    def answer_counts(self) -> list[int]:
        return [trajectory.answer_count for trajectory in self]

    @property
    def succeeded(self) -> "Group":
        """Those whose environment did not fail."""
        return Group(trajectory for trajectory in self if trajectory.failure is None)

    @property
    def is_tied(self) -> bool:
        """Such a group has zero variance, so comparing its trajectories teaches nothing."""
        return len({trajectory.total_reward for trajectory in self}) <= 1


def trajectories_of(groups: Iterable[Group]) -> list[Trajectory]:
    return [trajectory for group in groups for trajectory in group]


def grouped(trajectories: Iterable[Trajectory]) -> list[Group]:
    """Those of a prompt must be neighbours."""
    return [Group(own) for _, own in itertools.groupby(trajectories, key=lambda trajectory: trajectory.prompt)]


def without_failures(groups: Iterable[Group]) -> list[Group]:
    return [succeeded for group in groups if (succeeded := group.succeeded)]
