"""The one way from rows to rewarded trajectories, for training, evaluation, `generate`, `sample` and a sweep."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from forktune.data.loader import DataLoader, RowBatch
from forktune.data.randomness import derive_seed
from forktune.data.rows import Rows
from forktune.engine.config import schema
from forktune.engine.distributed.process_group import ProcessGroup
from forktune.engine.distributed.run_models import Models
from forktune.engine.rewards import Rewards
from forktune.engine.rewards.base import RewardInput
from forktune.engine.rewards.combined import NO_REWARDS, total_rewards
from forktune.engine.rollouts.trajectory import Group, Prompt, Trajectory, Turn
from forktune.models import families
from forktune.models.loaded_model import LoadedModel
from forktune.models.sampling.interface import Completion, Request, Sampler, SamplingParams
from forktune.models.scoring.plan import Distribution

_SAMPLES_A_CALL = {"cpu": 256, "cuda": 4096}  # on each rank
_MEDIA_PROMPTS_A_CALL = 32  # their processed images and audio are in memory at once, and so are the next call's


@dataclass(frozen=True)
class Sampling:
    seed: int
    max_new_tokens: int
    temperature: float | None = None  # None takes the likeliest tokens
    samples_per_prompt: int = 1
    stop: Sequence[str] = ()
    # Such samples end at `data.max_length`, and each step draws others. Otherwise they may fill the model's context.
    as_in_training: bool = False

    @classmethod
    def of(cls, rollout: schema.Rollout, seed: int) -> Self:
        return cls(seed, rollout.max_new_tokens, rollout.temperature, rollout.samples_per_prompt, rollout.stop, True)

    def distribution(self, policy: LoadedModel) -> Distribution:
        """Media placeholders are banned: one that was sampled would ask for media that are not there."""
        return Distribution(self.temperature or 1.0, banned_ids=policy.scorer.media_ids)


@dataclass
class RolloutSource(DataLoader):
    """Gives a group for each row of a batch, on every rank. Each rank samples and rewards its share of them.

    Only the prompts are loaded ahead. `next` samples from the weights as they are then.
    """

    batches: Iterable[RowBatch]
    models: Models
    sampler: Sampler
    sampling: Sampling
    rewards: Rewards = NO_REWARDS

    def __post_init__(self) -> None:
        super().__init__(self.batches, self._load)
        self._prompts: list[Prompt] = []

    def __next__(self) -> list[Group]:
        for prompt in self._prompts:  # a caller may keep the last batch's groups
            prompt.release_media()
        prompts, requests = super().__next__()
        self._prompts = prompts
        sampled = self.sampler.sample(list(requests.values()), self._params())
        self.sampler.release_memory()
        inputs = [self._for_rewards(prompts[index], own) for index, own in zip(requests, sampled, strict=True)]
        scores = self.rewards.score(inputs).split([len(own) for own in sampled])  # each [samples, rewards]

        local = zip(requests, sampled, (one.texts for one in inputs), (own.clone() for own in scores), strict=True)
        gathered = sorted(self.models.processes.all_gather(list(local)), key=lambda part: part[0])
        totals = total_rewards(torch.stack([own for *_, own in gathered]), self.rewards.scales).tolist()
        return [
            Group(
                _one_turn(prompts[index], *parts) for parts in zip(completions, texts, own, totals[index], strict=True)
            )
            for index, completions, texts, own in gathered
        ]

    def _load(self, batch: RowBatch) -> tuple[list[Prompt], dict[int, Request]]:
        """Return all the prompts, and by its index a request for each that this rank samples. This decodes media."""
        local = set(self.models.processes.indices_for_rank([len(row.prompt_ids) for row in batch.rows]))
        prompts = [Prompt(row, self.models.renderer, index in local) for index, row in enumerate(batch.rows)]
        return prompts, {index: self._request(prompts[index], batch.step) for index in sorted(local)}

    def _request(self, prompt: Prompt, step: int) -> Request:
        sampling, row = self.sampling, prompt.row
        if sampling.as_in_training:
            seed = derive_seed(sampling.seed, "sample", step, row.index)
            room = self.models.renderer.room_after(row)
        else:
            seed = derive_seed(sampling.seed, "answer", row.index)
            room = max(1, self._context_length - len(row.prompt_ids))
        return Request(prompt.fork, sampling.samples_per_prompt, seed, room)

    def _params(self) -> SamplingParams:
        sampling = self.sampling
        limit = sampling.max_new_tokens
        return SamplingParams(
            limit if sampling.as_in_training else min(limit, self._context_length),
            sampling.distribution(self.models.policy),
            greedy=sampling.temperature is None,
            stop_strings=tuple(sampling.stop),
        )

    @property
    def _context_length(self) -> int:
        return families.context_length(self.models.policy.scorer.model.config)

    def _for_rewards(self, prompt: Prompt, completions: list[Completion]) -> RewardInput:
        return RewardInput(prompt.row, [self._text(one) for one in completions], [one.ids for one in completions])

    def _text(self, completion: Completion) -> str:
        """Return what the model wrote, less a stop token, or through a stop string, which may end within a token."""
        text = self.models.renderer.response_text(completion.content_ids)
        ends = [text.index(string) + len(string) for string in self.sampling.stop if string in text]
        return text[: min(ends, default=None)]


def _one_turn(prompt: Prompt, completion: Completion, text: str, rewards: Tensor, total: float) -> Trajectory:
    entropy = None if completion.entropies is None else torch.tensor(completion.entropies)
    return Trajectory(prompt, [Turn(**vars(completion))], text, rewards, total, entropy)


def prompts_per_batch(rows: Rows, processes: ProcessGroup, samples_per_prompt: int = 1) -> int:
    """Return how many prompts keep the sampler's batch full."""
    prompts = max(1, _SAMPLES_A_CALL[processes.device.type] // samples_per_prompt)
    if rows.index["has_media"].any():
        prompts = min(prompts, _MEDIA_PROMPTS_A_CALL)
    return prompts * processes.size
