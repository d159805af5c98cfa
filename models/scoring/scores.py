"""What a scoring pass returns."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from forktune.data.fork import Fork
from forktune.models.device import to_device


class Scores(NamedTuple):
    """Float32, with a row for each answer in the forks' order.

    Per-token tensors are [answers, T]. A row holds its answer's scored tokens side by side, and then zeros.
    """

    mask: Tensor
    logprobs: Tensor  # all 0 from a reward model
    values: Tensor  # the value head, before each token; all 0 without one
    entropy: Tensor  # all 0 unless asked for
    rewards: Tensor  # [answers]: the reward head, at the last token; all 0 without one
    router_losses: Tensor  # [forks], or [answers] on request: a mixture of experts' weighted balance loss, or else 0

    @classmethod
    def zeros(cls, forks: Sequence[Fork], device: torch.device) -> "Scores":
        lengths = torch.tensor([answer.scored_count for fork in forks for answer in fork.answers])
        mask = to_device(torch.arange(int(lengths.max())) < lengths[:, None], device)
        zeros = torch.zeros(mask.shape, device=device)
        return cls(mask, zeros, zeros, zeros, zeros.new_zeros(len(lengths)), zeros.new_zeros(len(forks)))

    def by_fork(self, forks: Sequence[Fork]) -> list["Scores"]:
        """Return each fork's scores, on the CPU."""
        *per_answer, router_losses = (tensor.cpu() for tensor in self)
        sizes = [len(fork.answers) for fork in forks]
        return list(map(Scores, *(tensor.split(sizes) for tensor in per_answer), router_losses.split(1)))

    def merged(self, counts: Sequence[int]) -> "Scores":
        """Return one row for each run of so many answers, with their tokens side by side."""
        if len(counts) == len(self.mask):
            return self

        def by_run(values: Tensor, reduce: Callable[[Tensor], Tensor]) -> Tensor:
            return torch.stack([reduce(run) for run in values.split(list(counts))])

        lengths = by_run(self.mask, torch.sum)
        mask = torch.arange(int(lengths.max()), device=lengths.device) < lengths[:, None]
        per_token = (self.logprobs, self.values, self.entropy)
        logprobs, values, entropy = (
            one.new_zeros(mask.shape).masked_scatter(mask, one[self.mask]) for one in per_token
        )
        is_by_answer = len(self.router_losses) == len(self.mask)
        router_losses = by_run(self.router_losses, torch.mean) if is_by_answer else self.router_losses
        return Scores(mask, logprobs, values, entropy, by_run(self.rewards, torch.sum), router_losses)

    @classmethod
    def joined(cls, parts: Sequence["Scores"]) -> "Scores":
        """Return the scores of all the parts' answers, one after another."""
        width = max(part.mask.shape[1] for part in parts)

        def widened(tensor: Tensor) -> Tensor:
            return nn.functional.pad(tensor, (0, width - tensor.shape[1])) if tensor.ndim == 2 else tensor

        return cls(*(torch.cat([widened(tensor) for tensor in field]) for field in zip(*parts, strict=True)))
