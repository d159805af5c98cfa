"""A row: an example with its token ids."""

import dataclasses
import statistics
from dataclasses import dataclass
from typing import Any, Self

from forktune.data.example import Example
from forktune.data.fork import CHOSEN, Answer, Fork
from forktune.data.media.locating import path_for_logs


@dataclass(frozen=True)
class Row:
    place: str  # "pairs.jsonl, line 3"
    example: Example
    # Nearly always one. They lack the media, which stay on disk until `Renderer.forks` is asked for them.
    forks: list[Fork]
    index: int = 0  # among the usable rows of all its sources; randomness is drawn from it

    @property
    def answers(self) -> list[Answer]:
        return [answer for fork in self.forks for answer in fork.answers]

    @property
    def prompt_ids(self) -> list[int]:
        """The ids that the model is given before it writes the first scored turn."""
        fork = self.forks[0]
        return fork.prompt + fork.answers[0].leading_context if fork.answers else fork.prompt

    @property
    def tokens(self) -> int:
        return sum(fork.tokens for fork in self.forks)

    def scored_tokens(self, candidate: int) -> int:
        return sum(answer.scored_count for answer in self.answers if answer.candidate == candidate)

    @property
    def chosen_tokens(self) -> float:
        """The scored tokens of the answers that are to become likelier. Of several pairs, it is their mean."""
        example = self.example
        if example.labels is not None:
            return sum(self.scored_tokens(candidate) for candidate, is_good in enumerate(example.labels) if is_good)
        return statistics.fmean(
            [self.scored_tokens(better) for better, _ in example.pairs] or [self.scored_tokens(CHOSEN)]
        )

    def answers_content(self) -> list[dict[str, Any]]:
        """Return the forks' tokens as JSON values."""
        return [{"prompt": fork.prompt, "answers": [vars(answer) for answer in fork.answers]} for fork in self.forks]

    def description(self) -> dict[str, Any]:
        """Return the prompt as the logs show it."""
        media = {f"{kind}s": [*map(path_for_logs, files)] for kind, files in self.example.media.items()}
        return {"place": self.place, "prompt": self.example.prompt_text, **media}

    def sample_record(self, split: str, response: str, **rewards: Any) -> dict[str, Any]:
        """Return a line for samples.jsonl. `split` is "train" or "eval"."""
        return {"split": split, **self.description(), "response": response, **rewards}

    def to_json(self) -> dict[str, Any]:
        return {"place": self.place, "example": self.example.to_json(), "forks": self.answers_content()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        forks = [Fork(fork["prompt"], [Answer(**answer) for answer in fork["answers"]]) for fork in stored["forks"]]
        return cls(stored["place"], Example.from_json(stored["example"]), forks)

    def with_example(self, **changes: Any) -> Self:
        return dataclasses.replace(self, example=dataclasses.replace(self.example, **changes))

    def best_candidates(self, count: int) -> Self:
        """Return the row with only its first candidates, to be rendered again with other media."""
        candidates = self.example.candidates[:count]
        return self.with_example(candidates=candidates, ranked_pairs=None, labels=None, is_media_pair=False)
