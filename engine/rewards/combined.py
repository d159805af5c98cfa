"""A run's rewards together: built from the config, checked, scaled, and cached where they are MODPO's margins."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from forktune.data import column_values, progress
from forktune.data.cache import Dependencies
from forktune.data.errors import InputError
from forktune.data.row import Row
from forktune.data.storage import digest
from forktune.engine.config import reward_schema
from forktune.engine.distributed.process_group import ProcessGroup
from forktune.engine.distributed.run_models import FrozenRequest
from forktune.engine.distributed.score_cache import ScoreCache
from forktune.engine.errors import RunFailure
from forktune.engine.rewards import (
    classifier,
    clip,
    column,
    environment,
    error_rate,
    implicit,
    iou,
    judge,
    length,
    match,
    math,
    mentions,
    overlong,
    python,
    returned,
    tool_call,
)
from forktune.engine.rewards.base import Reward, RewardContext, RewardInput, TrainerState
from forktune.engine.rewards.signatures import RewardFunction

# Each type's builder takes its section of the config and the context. A Python reward's takes its function too.
_BUILDERS: dict[str, Callable[[Any, RewardContext], Reward]] = {
    "classifier": classifier.build,
    "clip": clip.Clip,
    "implicit": implicit.Implicit,
    "length": lambda settings, context: length.Length(),
    "match": match.Match,
    "math": math.Math,
    "wer": error_rate.ErrorRate,
    "cer": error_rate.ErrorRate,
    "iou": iou.Iou,
    "hallucination": mentions.Hallucination,
    "coverage": mentions.Coverage,
    "overlong": overlong.Overlong,
    "judge": judge.Judge,
    "tool_call": tool_call.ToolCall,
    "column": lambda settings, context: column.Column(settings),
}


def frozen_requests(rewards: Sequence[reward_schema.RewardSettings], trust_remote_code: bool) -> list[FrozenRequest]:
    """Return the language models that the rewards score forks with. They are loaded together with the policy."""
    requests = []
    for settings in rewards:
        if settings.type == "classifier":
            requests += classifier.frozen_requests(settings, trust_remote_code)
        elif settings.type == "implicit":
            requests += implicit.frozen_requests(settings, trust_remote_code)
    return requests


def build_rewards(
    listed: Sequence[reward_schema.RewardSettings],
    context: RewardContext,
    functions: dict[str, RewardFunction],
    more: Sequence[RewardFunction] = (),
    with_environment: bool = False,
) -> "Rewards":
    """`functions` are those of the config, by their `call`, and `more` those that were passed to `run`."""
    each = [
        python.build(settings, functions[settings.call], context)
        if settings.type == "python"
        else _BUILDERS[settings.type](settings, context)
        for settings in listed
    ]
    each += [python.Function(function, context) for function in more]
    names = [function.name.strip("<>") for function in more]  # as in <lambda>
    if with_environment:
        each.append(environment.FromEnvironment())
        names.append(reward_schema.ENVIRONMENT_LABEL)
    labels = reward_schema.labels_of(listed, names)
    scales = [settings.scale for settings in listed] + [1.0] * len(names)
    return Rewards(each, labels, torch.tensor(scales), context.state)


def scaled_scores(scores: Tensor, scales: Tensor) -> Tensor:
    """Return what each score adds to its response's total. Both are [prompts, responses, rewards].

    A missing score (NaN) must neither raise nor lower a response against those that it is compared with. So it counts
    as that reward's mean over the prompt's other responses, or failing that over all the prompts. Scores of
    None, -2, -3 and -4 count as -3, -2, -3 and -4.
    """
    # In float32, the mean of equal scores may not equal them, and would break their tie.
    of_prompt = scores.double().nanmean(1, keepdim=True)
    neutral = torch.where(of_prompt.isnan(), scores.double().nanmean((0, 1)), of_prompt).float()
    return torch.where(scores.isnan(), neutral, scores).nan_to_num() * scales


def total_rewards(scores: Tensor, scales: Tensor) -> Tensor:
    """Return [prompts, responses]. Totals that only rounding parts, as 0.1 + 0.6 and 0.7 + 0, are made a tie.

    A standardised advantage would scale that rounding up, and learn from it.
    """
    parts = scaled_scores(scores, scales)
    totals = parts.sum(-1)
    # Each addition rounds, and so did each of its terms, in being stored and scaled. One reward alone is left exact.
    additions, roundings_for_each = len(scales) - 1, 4
    rounding = additions * roundings_for_each * torch.finfo(parts.dtype).eps * parts.abs().sum(-1).amax(1)  # [prompts]
    is_tied = totals.amax(1) - totals.amin(1) <= rounding
    return torch.where(is_tied[:, None], totals[:, :1], totals)


class Rewards:
    def __init__(self, each: list[Reward], labels: list[str], scales: Tensor, state: TrainerState) -> None:
        self.each = each
        self.labels = labels
        self.scales = scales  # [rewards]
        self.state = state  # which the `Monitor` keeps up to date

    @property
    def dependencies(self) -> Dependencies:
        together = Dependencies()
        for reward, label in zip(self.each, self.labels, strict=True):
            together |= (reward.dependencies or Dependencies()).owned_by(f"reward {label}")
        return together

    def only(self, indices: Sequence[int]) -> "Rewards":
        each, labels = [self.each[index] for index in indices], [self.labels[index] for index in indices]
        return Rewards(each, labels, self.scales[list(indices)], self.state)

    def score(self, groups: Sequence[RewardInput]) -> Tensor:
        """Return [responses, rewards], before the scales, with NaN where a reward gave None."""
        return self.score_with_parts(groups)[0]

    def score_with_parts(self, groups: Sequence[RewardInput]) -> tuple[Tensor, list[dict[str, float]]]:
        """Also return each response's named parts, as "<label>/<part>"."""
        by_reward = self._scores(range(len(self.each)), groups)
        parts: list[dict[str, float]] = [{} for group in groups for _ in group.texts]
        for label, scores in zip(self.labels, by_reward, strict=True):
            for own, score in zip(parts, scores, strict=True):
                own |= {f"{label}/{name}": part for name, part in score.parts.items()}
        values = torch.tensor([[score.value for score in scores] for scores in by_reward])
        return values.view(len(self.each), len(parts)).T, parts

    def score_one(self, index: int, groups: Sequence[RewardInput]) -> list[float]:
        return [score.value for score in self._scores([index], groups)[0]]

    def _scores(self, indices: Sequence[int], groups: Sequence[RewardInput]) -> list[list[returned.Score]]:
        """Start all the rewards before waiting for any, so that the async ones overlap."""
        results: dict[int, Any] = {}
        try:
            for index in indices:
                with self._waiting_for(index):
                    results[index] = self.each[index](groups)
            return [self._checked(index, result, groups) for index, result in results.items()]
        finally:
            for result in results.values():
                if isinstance(result, Future):
                    result.cancel()  # if another has failed, no more calls are paid for

    def _waiting_for(self, index: int) -> AbstractContextManager[Any]:
        return progress.task(f"Waiting for the reward {self.labels[index]}", on_every_rank=True)

    def _checked(self, index: int, values: Any, groups: Sequence[RewardInput]) -> list[returned.Score]:
        label = self.labels[index]
        places = [group.row.place for group in groups for _ in group.texts]
        if isinstance(values, Future):
            try:
                with self._waiting_for(index):
                    values = values.result()
            except CancelledError:
                raise RunFailure(
                    f"The reward {label} raised CancelledError, in the batch that starts at {places[0]}. "
                    "Catch that where it awaits a task that may be cancelled."
                ) from None
        if len(values) != len(places):
            raise InputError(
                f"The reward {label} returned {len(values)} value(s) for {len(places)} responses, in the batch that "
                f"starts at {places[0]}. Return one number for each response."
            )
        scale = float(self.scales[index])
        with_places = zip(values, places, strict=True)
        return [returned.checked(value, scale, f"{place}: the reward {label}") for value, place in with_places]

    def margins(self, rows: Sequence[Row], processes: ProcessGroup) -> list[Tensor]:
        """Return the scaled scores of each row's own answers, [candidates, rewards]. Each is computed only once."""
        keys = [_content_digest(row) for row in rows]
        groups = {key: RewardInput.given_in(row) for key, row in zip(keys, rows, strict=True)}
        margins = [torch.zeros(len(groups[key].texts), len(self.each)) for key in keys]
        for index, cache in enumerate(self._caches):
            missing = [key for key in groups if key not in cache.values]
            scores = iter(self.score_one(index, [groups[key] for key in missing]))
            cache.add_on_all_ranks({key: [next(scores) for _ in groups[key].texts] for key in missing}, processes)
            for key, of_row in zip(keys, margins, strict=True):
                of_row[:, index] = torch.tensor(cache.values[key])
        return [scaled_scores(of_row[None], self.scales)[0] for of_row in margins]

    @functools.cached_property
    def _caches(self) -> list[ScoreCache]:
        return [ScoreCache(reward.dependencies) for reward in self.each]


NO_REWARDS = Rewards([], [], torch.zeros(0), TrainerState())


def _content_digest(row: Row) -> str:
    example = row.example
    answers = row.answers_content()
    columns = column_values.to_json(example.columns)
    media = {kind: [file.decoded_key for file in files] for kind, files in example.media.items()}
    return digest(example.prompt, example.candidates, example.tools, media, columns, answers)
