"""An answer: the tokens that follow a prompt, and which of them are scored."""

from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Answer:
    ids: list[int]
    # One flag for each id, or None where all are scored. The others are context, such as a tool's result.
    scored: list[bool] | None = None

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def scored_positions(self) -> list[int]:
        if self.scored is None:
            return list(range(len(self.ids)))
        return [position for position, is_scored in enumerate(self.scored) if is_scored]

    @property
    def scored_ids(self) -> list[int]:
        return [self.ids[position] for position in self.scored_positions]

    def truncated(self, length: int) -> "Answer":
        scored = None if self.scored is None else self.scored[:length]
        return Answer(self.ids[:length], scored)

    def to_json(self) -> Any:
        """An answer without a mask is its bare ids, as in the digests that stored runs hold of their data."""
        return self.ids if self.scored is None else {"ids": self.ids, "scored": self.scored}

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        return cls(stored) if isinstance(stored, list) else cls(**stored)
