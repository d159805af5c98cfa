"""Which of a prompt's sampled answers `sample` keeps, and in which columns."""

import statistics
from collections import Counter
from typing import Any, Literal, TypedDict

from forktune.data.formats.writing import as_cell
from forktune.engine.config import Config

Keep = Literal["all", "best", "pairs"]


class SampledAnswer(TypedDict):
    answer: str
    score: float  # the total of the scaled rewards
    rewards: dict[str, float | None]
    finished: bool


class Keeper:
    """It counts all that it leaves out."""

    def __init__(self, keep: Keep, config: Config) -> None:
        self._keep = keep
        self._has_scores = bool(config.rewards)
        self._leaves_out_cut = config.rollout.mask_truncated
        self._scores: list[float] = []
        self._notes: Counter[str] = Counter()
        self.rows_written = 0

    def columns_for(self, sampled: list[SampledAnswer]) -> list[dict[str, Any]]:
        """Return the answers' columns of each row that is to be written for this prompt."""
        self._scores += [one["score"] for one in sampled]
        # From the best. Of equal scores, a finished answer comes before a cut one.
        ranked = sorted(filter(self._is_usable, sampled), key=lambda one: (-one["score"], not one["finished"]))
        if not ranked:
            self._notes["prompt(s) have no answer left, and are left out"] += 1
            return []
        if self._has_scores and ranked[0]["score"] == ranked[-1]["score"] and len(sampled) > 1:
            fate = ", and are left out" if self._keep == "pairs" else ", so their best is no better than the others"
            self._notes[f"prompt(s) have answers that all score alike{fate}"] += 1
            if self._keep == "pairs":
                return []

        learned = ranked if self._keep == "all" else ranked[:1]
        cut = sum(not one["finished"] for one in learned)
        self._notes["kept answer(s) are cut, which teaches stopping there; see rollout.mask_truncated"] += cut
        rows = self._rows(ranked)
        self.rows_written += len(rows)
        return rows

    def summary(self) -> list[str]:
        lines = [f"  {count} {note}" for note, count in self._notes.items() if count]
        if self._has_scores:
            lines.insert(0, f"  The {len(self._scores)} answers' mean score is {statistics.fmean(self._scores):.3g}.")
        return lines

    def _is_usable(self, answer: SampledAnswer) -> bool:
        if not answer["answer"].strip():
            self._notes["answer(s) are empty, and are left out"] += 1
            return False
        if self._leaves_out_cut and not answer["finished"]:
            self._notes["answer(s) are cut, and are left out by rollout.mask_truncated"] += 1
            return False
        return True

    def _rows(self, ranked: list[SampledAnswer]) -> list[dict[str, Any]]:
        def text(one: SampledAnswer) -> Any:
            return as_cell(one["answer"], "assistant")

        best, worst = ranked[0], ranked[-1]
        if not self._has_scores:
            return [{"completion": text(one)} for one in ranked]
        if self._keep == "best":
            return [{"completion": text(best), "score": best["score"]}]
        if self._keep == "pairs":
            scores = {"chosen_score": best["score"], "rejected_score": worst["score"]}
            return [{"chosen": text(best), "rejected": text(worst), **scores}]
        # The pair methods and KTO read the list, and SFT the completion.
        return [{"completion": text(best), "answers": [{**one, "answer": text(one)} for one in ranked]}]
