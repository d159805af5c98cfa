"""Metrics that stay on the device until a step ends, and that come out the same however the step was split."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from forktune.engine.training.distributed import Cluster

Metrics = dict[str, float]


class _Part(NamedTuple):
    name: str
    total: Tensor
    elements: int  # 0 for a part that is normalized already


class MetricAccumulator:
    def __init__(self) -> None:
        self._parts: list[_Part] = []

    def add(self, values: dict[str, Tensor]) -> None:
        """Each metric is the mean of all the elements that are added under its name."""
        for name, tensor in values.items():
            if tensor.numel():
                self._parts.append(_Part(name, tensor.detach().float().sum(), tensor.numel()))

    def add_normalized(self, values: dict[str, Tensor]) -> None:
        """Each metric is the sum of the scalars added under its name, which were divided by a global count already."""
        for name, scalar in values.items():
            self._parts.append(_Part(name, scalar.detach().float(), 0))

    def all_reduce(self, cluster: Cluster) -> Metrics:
        """Return the metrics over all ranks. This is where the host waits for the device."""
        on_host = torch.stack([part.total for part in self._parts]).tolist() if self._parts else []
        local = [(part.name, total, part.elements) for part, total in zip(self._parts, on_host, strict=True)]
        totals: dict[str, float] = defaultdict(float)
        counts: dict[str, int] = defaultdict(int)
        for name, total, elements in cluster.all_gather(local):
            totals[name] += total
            counts[name] += elements
        return {name: total / max(counts[name], 1) for name, total in totals.items()}


def as_held_out(metrics: Metrics) -> Metrics:
    return {f"eval/{name}": value for name, value in metrics.items()}
