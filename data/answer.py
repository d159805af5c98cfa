"""An answer: the tokens that follow a fork's prompt, and which of them are scored."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

# The sides of a pair. An SFT row has only the first, and a row of ranked answers has more, from the best to the worst.
CHOSEN, REJECTED = range(2)


@dataclass(frozen=True)
class Answer:
    ids: list[int]
    # One flag for each id, or None where all are scored. The others are context, such as a tool's result.
    scored: list[bool] | None = None
    # The side whose log-prob this adds to. A side has several answers where its template rewrites earlier turns.
    side: int = CHOSEN
    # What SFT multiplies each scored token's loss by, or None where that is 1 for all of them.
    weights: list[float] | None = None
    # The processor's tensors for media among its own ids, such as a tool's picture. They follow those of its fork.
    media: "dict[str, Tensor]" = field(default_factory=dict, compare=False)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def scored_positions(self) -> list[int]:
        if self.scored is None:
            return list(range(len(self.ids)))
        return [position for position, is_scored in enumerate(self.scored) if is_scored]

    @property
    def scored_count(self) -> int:
        return len(self.ids) if self.scored is None else sum(self.scored)

    @property
    def scored_ids(self) -> list[int]:
        return [self.ids[position] for position in self.scored_positions]

    @property
    def scored_weights(self) -> list[float]:
        return self.weights or [1.0] * self.scored_count

    @property
    def leading_context(self) -> list[int]:
        """The ids before the first scored one."""
        return [] if self.scored is None else self.ids[: self.scored.index(True)]
