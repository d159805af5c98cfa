"""Metrics that stay on the device until a step ends, and that come out the same however the step was split."""

import torch
from torch import Tensor

from forktune.engine.training.distributed import Cluster


class Means:
    def __init__(self) -> None:
        self._parts: list[tuple[str, Tensor, int]] = []

    def add(self, values: dict[str, Tensor]) -> None:
        """Each metric is the mean of all the elements that are added under its name."""
        self._parts += [
            (name, part.detach().float().sum(), part.numel()) for name, part in values.items() if part.numel()
        ]

    def add_shares(self, shares: dict[str, Tensor]) -> None:
        """Each metric is the sum of its shares, which were divided by a global count already."""
        self._parts += [(name, share.detach().float(), 0) for name, share in shares.items()]

    def result(self, cluster: Cluster) -> dict[str, float]:
        sums = torch.stack([total for _, total, _ in self._parts]).tolist() if self._parts else []
        totals: dict[str, tuple[float, int]] = {}
        mine = [(name, total, count) for (name, _, count), total in zip(self._parts, sums, strict=True)]
        for name, total, count in cluster.gather(mine):
            so_far = totals.get(name, (0.0, 0))
            totals[name] = so_far[0] + total, so_far[1] + count
        return {name: total / max(count, 1) for name, (total, count) in totals.items()}
