"""A packed row as attention sees it: segments, each with the positions that come before it."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Segment(NamedTuple):
    """Positions of a packed row that attend among themselves and to `prefix`, and to nothing else."""

    tokens: range
    prefix: list[int]  # the positions of the tokens that come before these in their own sequence, in order


@dataclass(frozen=True)
class Packing:
    """What attention and position ids need to know of a packed row. The tensors are [T]."""

    # Where each token would be if its answer came directly after its prompt, with the fork left at its place.
    # The model's own mask function and position ids are read there, which keeps sliding windows and M-RoPE right.
    unpacked_positions: Tensor
    fork_starts: Tensor  # where each token's fork begins
    prefix_offsets: Tensor  # the length of the common prefix, in the forks that leave it out, and otherwise 0
    segments: list[Segment]
    prefix_length: int = 0  # the tokens of a reused prefix. They come before the row, at the positions below 0.
