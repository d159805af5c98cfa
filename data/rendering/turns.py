"""From tokenised turns to forks, so that each turn has the context of inference and little is computed twice.

Where a turn's context begins with all of the turn before it, the two are one answer with a mask. Where the template has
rewritten that history, the turn starts another answer, which the shared layout joins to the others where they part.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from forktune.data.fork import Answer, Fork, common_length


class RenderedTurn(NamedTuple):
    candidate: int
    context: list[int]  # through the generation prompt, from `start` on
    ids: list[int]  # the scored ones
    media: dict[str, Tensor]  # of the whole context
    weight: float = 1.0  # of each scored token, in SFT's loss
    start: int = 0  # the length of the turn before, where this one's context begins with all of it

    @property
    def length(self) -> int:
        return self.start + len(self.context) + len(self.ids)

    def after(self, earlier: list[int]) -> "RenderedTurn":
        """Take all the ids of the turn before out of the context, if it begins with them."""
        if self.context[: len(earlier)] != earlier:
            return self
        return self._replace(context=self.context[len(earlier) :], start=len(earlier))

    def cut_to(self, scored: int) -> "RenderedTurn":
        """It loses its stop token with the rest, so the model never learns to stop where we cut."""
        return self if scored >= len(self.ids) else self._replace(ids=self.ids[:scored])


def within_length(turns: list[RenderedTurn], max_length: int) -> list[RenderedTurn]:
    """Keep a candidate's turns up to the first that does not fit, and as much of it as does. No context is cut."""
    kept = []
    for turn in turns:
        room = max_length - turn.start - len(turn.context)
        if room > 0:
            kept.append(turn.cut_to(room))
        if turn.length > max_length:
            break
    return kept


def first_scored(turns: list[RenderedTurn], count: int) -> list[RenderedTurn]:
    """Keep the first `count` scored tokens of one candidate's turns."""
    kept = []
    for turn in turns:
        if count > 0:
            kept.append(turn.cut_to(count))
        count -= len(turn.ids)
    return kept


@dataclass
class _Sequence:
    """Turns that one causal pass can score."""

    candidate: int
    ids: list[int]
    scored: list[bool]
    weights: list[float]  # one for each scored id
    media: dict[str, Tensor]

    @property
    def prompt_length(self) -> int:
        return self.scored.index(True)


def to_forks(turns: list[RenderedTurn], media_ids: set[int], bidirectional_prompt: bool) -> list[Fork]:
    """`turns` has each candidate's in order. The result is one fork wherever the model can take them as one."""
    sequences = _joined(turns)

    def has_media_from(start: int, sequence: _Sequence) -> bool:
        return bool(media_ids) and not media_ids.isdisjoint(sequence.ids[start:])

    first = sequences[0]
    shared = min(common_length(first.ids, other.ids[: other.prompt_length]) for other in sequences)
    # A fork's answers all get the same media, so media after the prompt need a fork with one answer.
    media_in_answers = any(has_media_from(shared, sequence) for sequence in sequences)
    if shared > 0 and not bidirectional_prompt and not media_in_answers:
        return [_fork(sequences, shared)]

    groups: dict[object, list[_Sequence]] = {}
    for number, sequence in enumerate(sequences):
        prompt = tuple(sequence.ids[: sequence.prompt_length])
        key = number if has_media_from(len(prompt), sequence) else prompt
        groups.setdefault(key, []).append(sequence)
    return [_fork(group, group[0].prompt_length) for group in groups.values()]


def _joined(turns: list[RenderedTurn]) -> list[_Sequence]:
    sequences: list[_Sequence] = []
    for turn in turns:
        if turn.start == 0:
            sequences.append(_Sequence(turn.candidate, [], [], [], {}))
        sequence = sequences[-1]
        sequence.ids += turn.context + turn.ids
        sequence.scored += [False] * len(turn.context) + [True] * len(turn.ids)
        sequence.weights += [turn.weight] * len(turn.ids)
        sequence.media = turn.media
    return sequences


def _fork(sequences: list[_Sequence], prompt_length: int) -> Fork:
    answers = []
    for sequence in sequences:
        scored = sequence.scored[prompt_length:]
        weights = None if set(sequence.weights) == {1.0} else sequence.weights
        answers.append(
            Answer(sequence.ids[prompt_length:], None if all(scored) else scored, sequence.candidate, weights)
        )
    return Fork(sequences[0].ids[:prompt_length], answers, sequences[0].media)
