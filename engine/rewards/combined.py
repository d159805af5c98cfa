"""A run's rewards together: built from the config, checked, scaled, and cached where they are MODPO's margins."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from forktune.data.errors import InputError
from forktune.data.example import Row
from forktune.data.formats.conversations import as_number
from forktune.data.storage import digest
from forktune.engine.config import plugins, schema
from forktune.engine.rewards import classifier, clip, column, implicit, length, match, python
from forktune.engine.rewards.base import Responses, Reward
from forktune.engine.training.model_set import Session
from forktune.engine.training.score_cache import ScoreCache

_BUILDERS: dict[str, Callable[[Any, Session], Reward]] = {
    "python": python.build,
    "classifier": classifier.build,
    "clip": clip.Clip,
    "implicit": implicit.Implicit,
    "length": length.Length,
    "match": match.Match,
    "column": column.Column,
}


class Rewards:
    def __init__(self, session: Session, functions: Sequence[Callable[..., Any]] = ()) -> None:
        settings = session.config.rewards
        self.each = [_BUILDERS[one.type](one, session) for one in settings]
        self.each += [python.Function(function, session.encoder) for function in functions]
        self.scales = torch.tensor([one.scale for one in settings] + [1.0] * len(functions))
        names = [_default_label(one) for one in settings]
        names += [plugins.name_of(function).strip("<>") for function in functions]
        self.labels: list[str] = []
        for number, name in enumerate(names, 1):
            self.labels.append(f"{name}_{number}" if name in (*self.labels, "mean", "preference") else name)

    def score(self, groups: Sequence[Responses]) -> Tensor:
        """Return [responses, rewards], before the scales."""
        return torch.tensor([self.score_one(index, groups) for index in range(len(self.each))]).T

    def total(self, scores: Tensor) -> Tensor:
        return (scores * self.scales).sum(-1)

    def score_one(self, index: int, groups: Sequence[Responses]) -> list[float]:
        label, values = self.labels[index], self.each[index](groups)
        places = [group.row.place for group in groups for _ in group.texts]
        if len(values) != len(places):
            raise InputError(
                f"The reward {label} returned {len(values)} value(s) for {len(places)} responses, in the batch that "
                f"starts at {places[0]}. Return one number for each response."
            )
        for place, value in zip(places, values, strict=True):
            if isinstance(value, str) or as_number(value) is None:
                raise InputError(f"{place}: the reward {label} returned {value!r:.40}. Return a finite number.")
        return [float(value) for value in values]

    def margins(self, rows: Sequence[Row]) -> Tensor:
        """Return the scaled scores of each row's own two answers, [rows, 2, rewards]. Each is computed only once."""
        groups = [Responses.given_in(row) for row in rows]
        keys = [_content(row) for row in rows]
        margins = torch.zeros(len(rows), 2, len(self.each))
        for index, cache in enumerate(self._caches):
            missing = {key: group for key, group in zip(keys, groups, strict=True) if key not in cache.values}
            scores = self.score_one(index, list(missing.values()))
            cache.add({key: scores[2 * at : 2 * at + 2] for at, key in enumerate(missing)})
            margins[:, :, index] = torch.tensor([cache.values[key] for key in keys]).view(-1, 2)
        return margins * self.scales

    @functools.cached_property
    def _caches(self) -> list[ScoreCache]:
        return [ScoreCache(reward.fingerprint) for reward in self.each]


def _content(row: Row) -> str:
    example = row.example
    return digest(
        example.prompt, example.answers, example.tools, example.media_digests, example.columns, row.answer_ids
    )


def _default_label(settings: schema.Reward) -> str:
    return settings.label or (settings.function.rpartition(":")[2] if settings.type == "python" else settings.type)
