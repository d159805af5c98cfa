"""Which of a prompt's sampled answers `sample` keeps, and in which columns."""

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

from forktune.data.example import Message, text_with_calls
from forktune.data.formats.writing import as_answer_cell
from forktune.data.rendering.renderer import Renderer
from forktune.data.response_parser import ResponseParser
from forktune.engine.config import RewardSettings
from forktune.engine.config.reward_schema import labels_of
from forktune.engine.rewards.reasoning import after_leading_reasoning

Keep = Literal["all", "best", "pairs"]

_CHECKERS = ("math", "match", "tool_call")  # they give a right answer 1
_GRADERS = ("python", "judge", "coverage")  # their scale is not known, but 0 is what a wrong answer gets


class Played(TypedDict):
    chat: list[Message]  # the turns after the prompt
    has_failed: bool
    is_well_formed: bool


class SampledAnswer(TypedDict):
    answer: str  # of an episode, its last turn
    episode: NotRequired[Played]
    score: float  # the total of the scaled rewards
    rewards: dict[str, float | None]
    finished: bool


class _Usable(NamedTuple):
    sampled: SampledAnswer
    cell: str | list[Message]  # its text, as the file has it

    @property
    def score(self) -> float:
        return self.sampled["score"]


class SampleFilter:
    """It counts all that it leaves out."""

    def __init__(
        self,
        keep: Keep,
        rewards: list[RewardSettings],
        renderer: Renderer,
        include_cut: bool = False,
        more_graders: Sequence[str] = (),
    ) -> None:
        """`more_graders` has the label of the environment's reward, if there is one."""
        self._keep = keep
        self._include_cut = include_cut
        self._parser = ResponseParser(renderer)
        self._has_scores = bool(rewards or more_graders)
        labelled = zip(labels_of(rewards), rewards, strict=True)
        paying = {label: reward.type for label, reward in labelled if reward.scale > 0}
        self._checkers = [label for label, kind in paying.items() if kind in _CHECKERS]
        self._graders = [label for label, kind in paying.items() if kind in _GRADERS] + [*more_graders]
        self._scores: list[float] = []
        self._notes: Counter[str] = Counter()
        self.rows_written = 0

    def columns_for(self, sampled: list[SampledAnswer]) -> list[dict[str, Any]]:
        """Return the answers' columns of each row that is to be written for this prompt."""
        self._scores += [one["score"] for one in sampled if _is_scored(one)]
        ranked = sorted(filter(None, map(self._usable, sampled)), key=lambda one: -one.score)
        if not ranked:
            self._notes["prompt(s) have no answer left, and are left out"] += 1
            return []
        right = self._right_ones(ranked)
        if self._keep == "best":
            if not right:
                self._notes["prompt(s) have no right answer, and are left out"] += 1
                return []
            ranked = right
        elif self._keep == "pairs" and ranked[0].score == ranked[-1].score:
            self._notes["prompt(s) have answers that all score alike, and are left out"] += 1
            return []
        elif self._keep == "all" and not right:
            self._notes["prompt(s) have no right answer; for SFT, use --keep best, which leaves them out"] += 1

        rows = self._rows(ranked)
        self.rows_written += len(rows)
        return rows

    def summary(self) -> list[str]:
        lines = [f"  {count} {note}" for note, count in self._notes.items()]
        if self._scores:
            lines.insert(0, f"  The {len(self._scores)} answers' mean score is {statistics.fmean(self._scores):.3g}.")
        return lines

    def _usable(self, answer: SampledAnswer) -> _Usable | None:
        text = answer["answer"]
        message = self._parser.parse(text)
        episode = answer.get("episode")
        if episode is not None and episode["has_failed"]:
            fault = "are of an environment that failed"
        elif not (answer["finished"] or self._include_cut):  # training would put an end-of-turn after it
            fault = "are cut at rollout.max_new_tokens"
        elif (message is None) if episode is None else not episode["is_well_formed"]:  # training would spell them out
            fault = "have special tokens where the chat template writes none"
        elif _is_empty(message, episode):
            fault = "are empty"
        elif self._has_scores and not _is_scored(answer):
            fault = "have no score"
        elif episode is not None:
            return _Usable(answer, episode["chat"])
        else:
            assert message is not None
            return _Usable(answer, as_answer_cell(message))
        self._notes[f"answer(s) {fault}, and are left out"] += 1
        return None

    def _right_ones(self, answers: list[_Usable]) -> list[_Usable]:
        """Those that a checker accepts. Without one, all of them, unless the graders paid nothing for any."""
        if self._checkers:
            return [one for one in answers if any(one.sampled["rewards"][label] for label in self._checkers)]
        grades = {one.sampled["rewards"][label] for one in answers for label in self._graders}
        return [] if grades - {None} == {0} else answers

    def _rows(self, ranked: list[_Usable]) -> list[dict[str, Any]]:
        best, worst = ranked[0], ranked[-1]
        if not self._has_scores:
            return [{"completion": one.cell} for one in ranked]
        if self._keep == "best":
            return [{"completion": best.cell, "score": best.score}]
        if self._keep == "pairs":
            scores = {"chosen_score": best.score, "rejected_score": worst.score}
            return [{"chosen": best.cell, "rejected": worst.cell, **scores}]
        # The pair methods and KTO read the list, and SFT the completion.
        listed = [
            {key: value for key, value in one.sampled.items() if key != "episode"} | {"answer": one.cell}
            for one in ranked
        ]
        return [{"completion": best.cell, "answers": listed}]


def _is_empty(message: Message | None, episode: Played | None) -> bool:
    if episode is not None:
        return not any(one["content"] or "tool_calls" in one for one in episode["chat"] if one["role"] == "assistant")
    return message is None or not after_leading_reasoning(text_with_calls(message)).strip()


def _is_scored(answer: SampledAnswer) -> bool:
    return any(score is not None for score in answer["rewards"].values())
