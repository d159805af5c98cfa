"""The settings of a scoring pass. They are arguments, so a scorer's result depends on nothing but its call."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from forktune.models.device import to_device

# A linear layer on the last hidden state: PPO's value before each token, or a reward at an answer's last token.
Head = Literal["value", "reward"]

# The tokens over which a mixture of experts' balance loss is taken: each fork's, or each answer's with its prompt.
Balance = Literal["fork", "answer"]


@dataclass(frozen=True)
class ScoringPlan:
    """How a model is run. The start-up check chooses one for each model, and it never changes."""

    shared: bool = False  # the layout: each prompt once, in a packed row; or else a padded row for each answer
    common_prefix: bool = True  # in the shared layout, compute the start that all the prompts have in common once
    # chunked: we apply the output embeddings to the scored positions, a chunk at a time.
    # scored:  the model does, at once, because it changes its logits in a way that we do not know.
    # all:     the model does, at every position. This is the benchmarks' baseline.
    logits: Literal["chunked", "scored", "all"] = "chunked"
    head: Head | None = None
    slices_rows: bool = False  # the ranks of a `SequenceGroup` compute each packed row together
    # These are tried only where they would be used.
    reuses_prefix_kv: bool = False  # a prompt is computed once, even if its samples take several passes
    continuous_batching: bool = False  # sampling replaces the model's attention, and has a paged KV cache
    flash_decoding: bool = False  # which FlashAttention reads
    prepares_blocks: bool = False  # it may use our own code for a whole block
    cuda_graphs: bool = False  # and its step has a few fixed shapes, each of which is captured

    @property
    def layout(self) -> str:
        return "shared" if self.shared else "padded"


@dataclass(frozen=True)
class Distribution:
    """What is done to the logits. Sampling and scoring take the same one, so that they agree exactly."""

    temperature: float = 1.0
    banned_ids: tuple[int, ...] = ()

    def apply(self, logits: Tensor) -> Tensor:
        """Return float32 logits of the same shape, [..., V]."""
        logits = logits.float()
        if self.temperature != 1:
            logits = logits / self.temperature
        if self.banned_ids:
            banned = to_device(torch.tensor(self.banned_ids), logits.device)
            logits = logits.index_fill(-1, banned, -torch.inf)
        return logits


UNMODIFIED = Distribution()  # the model's own logits
