"""The one way from rows to rewarded trajectories, for training, evaluation, `generate`, `sample` and a sweep."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from forktune.data.loader import Cursor, DataLoader, RowBatch, StepBatches
from forktune.data.log import WarnOnce
from forktune.data.randomness import derive_seed
from forktune.data.row import Row
from forktune.data.rows import Rows
from forktune.engine.config import schema
from forktune.engine.distributed.process_group import ProcessGroup
from forktune.engine.distributed.run_models import Models
from forktune.engine.errors import RunFailure
from forktune.engine.rewards import Rewards
from forktune.engine.rewards.base import PlayedEpisode, RewardInput
from forktune.engine.rewards.combined import NO_REWARDS, total_rewards
from forktune.engine.rollouts.environments import Harness
from forktune.engine.rollouts.episode import Episode, EpisodeRules
from forktune.engine.rollouts.episode_queue import EpisodeQueue
from forktune.engine.rollouts.trajectory import Group, Prompt, Trajectory, Turn, grouped, trajectories_of
from forktune.models import families
from forktune.models.loaded_model import LoadedModel
from forktune.models.sampling.interface import Completion, Completions, OnToken, Request, Sampler, SamplingParams
from forktune.models.scoring.plan import Distribution

_SAMPLES_A_CALL = {"cpu": 256, "cuda": 4096}  # on each rank
_EPISODES_A_CALL = 256  # each has an environment and a thread
_MEDIA_PROMPTS_A_CALL = 32  # their processed images and audio are in memory at once, and so are the next call's
_STEPS_BETWEEN_FRESH = 32  # under a lag. Only fresh samples can show that a server has other weights.


@dataclass(frozen=True)
class Sampling:
    seed: int
    max_new_tokens: int
    temperature: float | None = None  # None takes the likeliest tokens
    samples_per_prompt: int = 1
    stop: Sequence[str] = ()
    # Such samples end at `data.max_length`, and each step draws others. Otherwise they may fill the model's context.
    as_in_training: bool = False
    banned_ids: tuple[int, ...] = ()  # those that a teacher lacks
    on_token: OnToken | None = None

    @classmethod
    def of(cls, rollout: schema.Rollout, seed: int) -> Self:
        return cls(seed, rollout.max_new_tokens, rollout.temperature, rollout.samples_per_prompt, rollout.stop, True)

    def distribution(self, policy: LoadedModel) -> Distribution:
        banned_ids = dict.fromkeys((*families.unsampled_ids(policy.scorer.model), *self.banned_ids))
        return Distribution(self.temperature or 1.0, tuple(banned_ids))


@dataclass(frozen=True)
class _Loaded:
    prompts: list[Prompt]
    requests: dict[int, Request]  # for those that this rank samples, by their index
    step: int


class _Begun(NamedTuple):
    loaded: _Loaded
    end: Cursor
    finish: Callable[[], list[Group]]  # waits for this rank's groups, and rewards them
    is_stale: bool


@dataclass
class RolloutSource(DataLoader):
    """Gives a group for each row of a batch, on every rank. Each rank samples and rewards its share of them.

    Only the prompts are loaded ahead, and `next` samples from the weights as they are then. With a `lag`, it also
    begins the following batch, which a server samples while the caller trains on this one.
    """

    batches: Iterable[RowBatch]
    models: Models
    sampler: Sampler
    sampling: Sampling
    rewards: Rewards = NO_REWARDS
    harness: Harness | None = None  # with one, each sample is an episode
    refill: int = 0  # rounds of further rows in place of tied groups. It needs `StepBatches`.
    row_for_rewards: Callable[[Row], Row] = lambda row: row  # from the one that the model was shown
    lag: int = 0

    def __post_init__(self) -> None:
        super().__init__(self.batches, self._load, ahead=not self.refill)  # a refill moves the next batch's start
        self._rules = None if self.harness is None else EpisodeRules(self.harness, self.models.renderer)
        self._last: list[Group] = []
        self._failing_rows = 0  # in the batches since the last that mostly worked
        self._warn_once = WarnOnce()
        self._sampling = contextlib.ExitStack()  # of the one batch that has begun
        self._ahead: _Begun | None = None

    def __next__(self) -> list[Group]:
        for trajectory in trajectories_of(self._last):  # a caller may keep the last batch's groups
            trajectory.release_media()
        begun, self._ahead = self._ahead or self._begin(super().__next__()), None
        loaded, end = begun.loaded, begun.end
        groups = self._last = self._finish(begun)
        for attempt in range(1, self.refill + 1):
            missing = len(loaded.prompts) - sum(not group.succeeded.is_tied for group in groups)
            if missing:
                assert isinstance(self.batches, StepBatches)
                batch = self.batches.more(missing, loaded.step)
                end = batch.end
                groups += self._finish(self._begin(self._load(batch, attempt)))
        self._check_failures(groups)
        if self.lag and (loaded.step + 1) % _STEPS_BETWEEN_FRESH:
            with contextlib.suppress(StopIteration):
                self._ahead = self._begin(super().__next__(), is_stale=True)
        self.cursor = end  # and not that of the batch ahead, which a resumed run samples anew
        return groups

    def close(self) -> None:
        self._sampling.close()
        super().close()

    def _load(self, batch: RowBatch, *attempt: int) -> _Loaded:
        """This decodes media. A row may come twice in a step that refills, so the attempt is a part of its seed."""
        local = set(self.models.processes.indices_for_rank([len(row.prompt_ids) for row in batch.rows]))
        prompts = [Prompt(row, self.models.renderer, index in local) for index, row in enumerate(batch.rows)]
        requests = {index: self._request(prompts[index], batch.step, *attempt) for index in sorted(local)}
        return _Loaded(prompts, requests, batch.step)

    def _request(self, prompt: Prompt, step: int, *attempt: int) -> Request:
        sampling, row = self.sampling, prompt.row
        if sampling.as_in_training:
            seed = derive_seed(sampling.seed, "sample", step, row.index, *attempt)
            room = self.models.renderer.room_after(row)
        else:
            seed = derive_seed(sampling.seed, "answer", row.index)
            room = max(1, self._context_length - len(row.prompt_ids))
        # An episode's prompt is known only after its reset.
        fork = row.forks[0] if self.harness else prompt.fork
        return Request(fork, sampling.samples_per_prompt, seed, room, unprocessed=prompt.unprocessed)

    def _begin(self, loaded: _Loaded, is_stale: bool = False) -> _Begun:
        sampling = self._answers(loaded) if self._rules is None else self._episodes(loaded, self._rules)
        return _Begun(loaded, self.cursor, self._sampling.enter_context(sampling), is_stale)

    def _finish(self, begun: _Begun) -> list[Group]:
        loaded = begun.loaded
        with self._sampling:
            local = begun.finish()
        for one in trajectories_of(local) if self.lag else ():
            one.is_stale = begun.is_stale
            one.turns = [dataclasses.replace(turn, version=loaded.step - 1 - begun.is_stale) for turn in one.turns]
        groups = self._on_all_ranks(loaded.prompts, dict(zip(loaded.requests, local, strict=True)))
        scores = torch.stack([torch.stack([one.rewards for one in group]) for group in groups])
        totals = total_rewards(scores, self.rewards.scales).flatten().tolist()
        for trajectory, total in zip(trajectories_of(groups), totals, strict=True):
            trajectory.total_reward = total
        return groups

    @contextlib.contextmanager
    def _answers(self, loaded: _Loaded) -> Iterator[Callable[[], list[Group]]]:
        with self.sampler.sampling(list(loaded.requests.values()), self._params()) as sampled:
            yield lambda: self._rewarded_answers(loaded, sampled())

    def _rewarded_answers(self, loaded: _Loaded, sampled: Completions) -> list[Group]:
        self.sampler.release_memory()
        groups = [
            Group(self._trajectory(loaded.prompts[index], [Turn(**vars(one))], self._text(one)) for one in completions)
            for index, completions in zip(loaded.requests, sampled, strict=True)
        ]
        self._add_rewards(groups, [_for_rewards(group) for group in groups])
        return groups

    @contextlib.contextmanager
    def _episodes(self, loaded: _Loaded, rules: EpisodeRules) -> Iterator[Callable[[], list[Group]]]:
        queue = EpisodeQueue(rules, self._text, self._warn_once)
        starts = [(loaded.prompts[at], one, _reset_seed(one)) for at, one in loaded.requests.items()]
        params = self._params(stop_ids=(rules.calls.stop_id,) if rules.calls else ())
        self.sampler.wait_until_idle()  # a reset seeds the global generators, from which a lagged batch may be drawing
        with queue.playing(len(starts) * self.sampling.samples_per_prompt):
            played = queue.begin(starts)
            with self.sampler.playing(queue, params) as play_to_the_end:

                def finish() -> list[Group]:
                    play_to_the_end()
                    return self._rewarded_episodes(played)

                yield finish

    def _rewarded_episodes(self, played: list[list[Episode]]) -> list[Group]:
        """The environments are still open, since a reward may read them."""
        self.sampler.release_memory()
        episodes = {self._trajectory(one.prompt, one.turns, one.text): one for one in itertools.chain(*played)}
        for trajectory, episode in episodes.items():
            trajectory.episode = episode.log
        succeeded = grouped(Group(episodes).succeeded)
        self._add_rewards(succeeded, [_for_rewards(group, [episodes[one] for one in group]) for group in succeeded])
        remaining = iter(episodes)
        return [Group(itertools.islice(remaining, len(group))) for group in played]

    def _trajectory(self, prompt: Prompt, turns: list[Turn], text: str) -> Trajectory:
        entropies = [turn.entropies for turn in turns if turn.entropies is not None]
        entropy = torch.tensor(list(itertools.chain(*entropies))) if entropies else None
        return Trajectory(prompt, turns, text, torch.full([len(self.rewards.labels)], torch.nan), entropy=entropy)

    def _add_rewards(self, groups: list[Group], inputs: list[RewardInput]) -> None:
        inputs = [one._replace(row=self.row_for_rewards(one.row)) for one in inputs]
        scored = self.rewards.score_with_parts(inputs)
        for trajectory, scores, parts in zip(trajectories_of(groups), *scored, strict=True):
            trajectory.rewards = scores.clone()  # a view would take all the others' to each rank
            trajectory.reward_parts = parts

    def _on_all_ranks(self, prompts: list[Prompt], local: dict[int, Group]) -> list[Group]:
        """Every rank has the batch's rows, so a prompt is sent only where an episode's reset has changed it."""

        def sent(index: int, trajectory: Trajectory) -> tuple[int, Any, dict[str, Any]]:
            row = None if trajectory.prompt is prompts[index] else trajectory.prompt.row
            return index, row, {name: value for name, value in vars(trajectory).items() if name != "prompt"}

        groups = {index: Group() for index in range(len(prompts))} | local
        changed: dict[int, Prompt] = {}  # by the id of the row, which the trajectories of one rank share
        outgoing = [sent(index, trajectory) for index, group in local.items() for trajectory in group]
        gathered = self.models.processes.all_gather(outgoing)
        for index, row, fields in gathered:
            if index not in local:
                own = row and changed.setdefault(id(row), Prompt(row, self.models.renderer, is_local=False))
                groups[index].append(Trajectory(own or prompts[index], **fields))
        return list(groups.values())

    def _check_failures(self, groups: list[Group]) -> None:
        failures = [(one.prompt.row.place, one.failure) for one in trajectories_of(groups) if one.failure]
        are_most = len(failures) > sum(map(len, groups)) / 2
        self._failing_rows = self._failing_rows + len(dict(failures)) if are_most else 0
        if not failures:
            return
        place, failure = failures[0]
        # One row that always fails may be alone in its step, and would stop the run there on every resumption.
        if self._failing_rows > 1:
            raise RunFailure(
                f"The environment failed in {len(failures)} of {sum(map(len, groups))} episodes. The first was at "
                f"{place}: {failure}. Fix it, or what it depends on."
            )
        self._warn_once("failed", f"{place}: the environment failed, so such episodes are left out: {failure}.")

    def _params(self, stop_ids: tuple[int, ...] = ()) -> SamplingParams:
        sampling = self.sampling
        limit = sampling.max_new_tokens
        return SamplingParams(
            limit if sampling.as_in_training else min(limit, self._context_length),
            sampling.distribution(self.models.policy),
            greedy=sampling.temperature is None,
            stop_strings=tuple(sampling.stop),
            stop_ids=stop_ids,
            on_token=sampling.on_token,
        )

    @property
    def _context_length(self) -> int:
        return families.context_length(self.models.policy.scorer.model.config)

    def _text(self, completion: Completion) -> str:
        """Return what the model wrote, less a stop token, or through a stop string, which may end within a token."""
        text = self.models.renderer.response_text(completion.content_ids)
        ends = [text.index(string) + len(string) for string in self.sampling.stop if string in text]
        return text[: min(ends, default=None)]


def _reset_seed(request: Request) -> int:
    return int(np.random.default_rng([1, *request.seed]).integers(2**31))


def _for_rewards(group: Group, episodes: list[Episode] | None = None) -> RewardInput:
    sampled = [[token for turn in one.turns for token in turn.ids] for one in group]
    played = [
        PlayedEpisode(
            episode.log.messages,
            episode.log.files,
            [(turn.context_ids, turn.ids) for turn in episode.turns],
            episode.log.tool_calls,
            episode.environment.instance,
            episode.reward,
        )
        for episode in episodes or ()
    ]
    return RewardInput(group.prompt.row, [one.text for one in group], sampled, episodes=played or None)


def prompts_per_batch(rows: Rows, processes: ProcessGroup, samples_per_prompt: int = 1, episodes: bool = False) -> int:
    """Return how many prompts keep the sampler's batch full."""
    samples = _EPISODES_A_CALL if episodes else _SAMPLES_A_CALL[processes.device.type]
    prompts = max(1, samples // samples_per_prompt)
    if episodes or rows.index["has_media"].any():
        prompts = min(prompts, _MEDIA_PROMPTS_A_CALL)
    return prompts * processes.size


def pacing(batches: Iterable[RowBatch], settings: schema.Rollout) -> dict[str, Any]:
    """Return a source's `refill` and `lag`, which are for steps, and not for an evaluation."""
    return {"refill": settings.refill, "lag": settings.lag} if isinstance(batches, StepBatches) else {}
