"""The word or character error rate of a response against a transcript, by jiwer."""

import unicodedata
from collections.abc import Callable, Sequence

import jiwer
import regex
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from forktune.engine.config import reward_schema
from forktune.engine.metrics.corpus import EDITS, LENGTH
from forktune.engine.rewards.base import Reward, RewardContext, RewardInput, accepted_answers
from forktune.engine.rewards.reasoning import final_answers

_WITHIN_A_WORD = regex.compile(r"(?<=\w)['’](?=\w)|(?<=\d),(?=\d{3}\b)")  # as in don't and 1,000
# What is spoken is no punctuation: a decimal mark, a minus sign, and signs such as %.
_PUNCTUATION = regex.compile(r"(?!(?<=\d)[.,]\d|(?<!\w)-\d|[%&@#])\p{P}")
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}]"
_SPACE_IN_UNSPACED_TEXT = regex.compile(rf"(?<={_UNSPACED}) | (?={_UNSPACED})")


def without_case_and_punctuation(text: str) -> str:
    return _PUNCTUATION.sub(" ", _WITHIN_A_WORD.sub("", unicodedata.normalize("NFKC", text).lower()))


class ErrorRate(Reward):
    def __init__(self, settings: reward_schema.WerReward | reward_schema.CerReward, context: RewardContext) -> None:
        self.column = settings.column
        self.renderer = context.renderer
        self._align = jiwer.process_words if settings.type == "wer" else jiwer.process_characters
        normalizers: dict[str, Callable[[str], str]] = {
            "basic": without_case_and_punctuation,
            "english": EnglishTextNormalizer({}),
            "none": str,
        }
        self._normalize = normalizers[settings.normalizer]
        # A Chinese transcript may come cut into words, by spaces that no model writes.
        self._joins_words = settings.type == "cer" and settings.normalizer != "none"
        # One response that never stops has a rate in the hundreds, and would drown the differences among the others.
        self._highest = 1.0 if context.is_trained_on else float("inf")

    def __call__(self, groups: Sequence[RewardInput]) -> list[dict[str, float]]:
        scores = []
        for group in groups:
            references = [self._normalized(str(one)) for one in accepted_answers(group.row, self.column)] or [""]
            for text in map(self._normalized, final_answers(group, self.renderer)):
                scores.append(min((self._score(one, text) for one in references), key=lambda score: score[EDITS]))
        return scores

    def _normalized(self, text: str) -> str:
        text = " ".join(self._normalize(text).split())
        return _SPACE_IN_UNSPACED_TEXT.sub("", text) if self._joins_words else text

    def _score(self, reference: str, text: str) -> dict[str, float]:
        counts = self._align(reference, text)
        edits = counts.substitutions + counts.deletions + counts.insertions
        length = counts.substitutions + counts.deletions + counts.hits
        return {"overall": min(edits / max(1, length), self._highest), EDITS: edits, LENGTH: length}
