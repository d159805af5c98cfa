"""What the layers that mix tokens must know of a packed row, and what they hand from one pass to another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from forktune.models.mesh import SequenceGroup


class Segment(NamedTuple):
    """Positions of a packed row that attend among themselves and to `prefix`, and to nothing else.

    row        p p p a a b b b        a prompt with two answers
    segments   Segment(range(0, 5), prefix=[]), Segment(range(5, 8), prefix=[range(0, 3)])
    """

    tokens: range
    prefix: list[range]  # the tokens that come before these in their own sequence, in order

    @property
    def depth(self) -> int:
        return sum(map(len, self.prefix))


@dataclass(frozen=True)
class Packing:
    """The tensors are [T]. The segments follow one another, and cover the row."""

    # Where each token would be if its answer came directly after its prompt, with the fork left at its place.
    # The model's own mask function is read there, which keeps sliding windows right.
    unpacked_positions: Tensor
    fork_starts: Tensor  # where each token's fork begins
    prompt_ends: Tensor  # where that fork's first answer begins
    answer_starts: Tensor  # where each token's own answer does. For a prompt's token, that is the first.
    prefix_offsets: Tensor  # how many text tokens before it are left to an earlier fork or answer
    segments: list[Segment]
    # For each fork, the tokens before it that an earlier pass computed. They lie side by side at positions below 0.
    cached: Sequence[range] = ()

    @property
    def cached_length(self) -> int:
        return sum(map(len, self.cached))


class AttentionScale(NamedTuple):
    scale: float
    soft_cap: float | None = None  # Gemma 2's


class AttentionKind(NamedTuple):
    heads: int  # of the query
    scoring: AttentionScale
    window: int | None = None  # how many tokens the layer sees, if not all
    has_sinks: bool = False


class LayerKeys(NamedTuple):
    """What an attention layer keeps of some tokens."""

    keys: Tensor  # [T, key heads, D]
    values: Tensor
    kind: AttentionKind


class LayerState(NamedTuple):
    """What a convolution or recurrent layer carries out of each of some sequences."""

    convolution: Tensor  # [sequences, channels, kernel size − 1]: the last inputs
    recurrent: Tensor | None  # [sequences, ...]


LayerCache = LayerKeys | LayerState


def map_tensors(change: Callable[[Tensor], Tensor], carried: Any) -> Any:
    return type(carried)(*(change(part) if isinstance(part, Tensor) else part for part in carried))


@dataclass
class CacheHooks:
    """What goes into a pass or comes out of it, a layer at a time."""

    cached: Callable[[nn.Module], Any] | None = None  # gives the keys of `Packing.cached`, or the state after each
    record: Callable[[nn.Module, Any], None] | None = None  # takes the row's keys, or the state after each of `ends`
    ends: Sequence[int] = ()  # positions in the row
    ranks: SequenceGroup | None = None  # those that hold the row's other slices
