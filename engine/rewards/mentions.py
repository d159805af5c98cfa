"""Made-up and missed objects, counted as CHAIR does (Rohrbach et al., 2018): by the words that name them."""

import json
from collections.abc import Sequence
from typing import Any

import regex

from forktune.data.errors import InputError
from forktune.data.row import Row
from forktune.engine.config import reward_schema
from forktune.engine.rewards.base import Reward, RewardContext, RewardInput, accepted_answers
from forktune.engine.rewards.reasoning import final_answers
from forktune.engine.rewards.scripts import UNSPACED

_LETTER = rf"[^\W{UNSPACED}]"


def _plain(text: str) -> str:
    return " ".join(regex.sub(r"[_-]", " ", text.casefold()).split())


class Vocabulary:
    def __init__(self, given: reward_schema.Vocabulary) -> None:
        other_names = given if isinstance(given, dict) else {name: [] for name in given}
        named = {_plain(word): _plain(name) for name, words in other_names.items() for word in (*words, name)}
        plurals = {plural: name for word, name in named.items() for plural in _plurals(word)}
        self._objects = plurals | named  # so that "glasses" can be an object beside "glass"
        # The longest comes first, so that a hot dog is no dog.
        words = "|".join(map(regex.escape, sorted(self._objects, key=len, reverse=True)))
        self._pattern = regex.compile(rf"(?:(?<!{_LETTER})|(?!{_LETTER}))(?:{words})(?:(?!{_LETTER})|(?<!{_LETTER}))")

    def object_called(self, name: str) -> str | None:
        return self._objects.get(_plain(name))

    def named_in(self, text: str) -> set[str]:
        return {self._objects[word] for word in self._pattern.findall(_plain(text))}


def _plurals(word: str) -> list[str]:
    if word.endswith(("s", "x", "z", "ch", "sh")):
        return [f"{word}es"]
    if regex.search("[^aeiou]y$", word):
        return [f"{word[:-1]}ies"]
    return [f"{word}s", f"{word}es"] if word.endswith("o") else [f"{word}s"]


class _Mentions(Reward):
    def __init__(
        self, settings: reward_schema.HallucinationReward | reward_schema.CoverageReward, context: RewardContext
    ) -> None:
        self.column = settings.column
        self.vocabulary = Vocabulary(settings.vocabulary)
        self.context = context

    def named_in(self, group: RewardInput) -> list[set[str]]:
        return [self.vocabulary.named_in(text) for text in final_answers(group, self.context.renderer)]

    def present_in(self, row: Row) -> set[str]:
        present = set()
        for name in _listed(row, self.column):
            found = self.vocabulary.object_called(name)
            if found is None:
                message = f'{row.place}: "{name}" is not in the vocabulary, so neither it nor any such object counts.'
                self.context.warn_once("vocabulary", message)
            else:
                present.add(found)
        return present


def _listed(row: Row, column: str) -> list[str]:
    """A table's cell has the list as JSON, or with commas between the names."""
    names: list[Any] = []
    for value in accepted_answers(row, column):
        if isinstance(value, str) and value.lstrip().startswith("["):
            try:
                names += json.loads(value)
            except ValueError:
                raise InputError(f'{row.place}: write "{column}" as dog, cat or as ["dog", "cat"].') from None
        else:
            names += regex.split("[,;]", value) if isinstance(value, str) else [value]
    if not all(isinstance(name, str | int) for name in names):
        raise InputError(f'{row.place}: "{column}" must be a list of names, such as ["dog", "cat"].')
    return [str(name).strip() for name in names if str(name).strip()]


class Hallucination(_Mentions):
    def __call__(self, groups: Sequence[RewardInput]) -> list[bool]:
        scores = []
        for group in groups:
            present = self.present_in(group.row)
            scores += [bool(named - present) for named in self.named_in(group)]
        return scores


class Coverage(_Mentions):
    def __call__(self, groups: Sequence[RewardInput]) -> list[float | None]:
        scores: list[float | None] = []
        for group in groups:
            present = self.present_in(group.row)
            scores += [len(named & present) / len(present) if present else None for named in self.named_in(group)]
        return scores
