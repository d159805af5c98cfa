"""Metrics that stay on the device until a step ends, and that come out the same however the step was split."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from forktune.engine.distributed.process_group import ProcessGroup
from forktune.engine.metrics.definitions import Metrics


class _Part(NamedTuple):
    name: str
    total: Tensor
    elements: int  # 0 for a part that is normalized already


class MetricAccumulator:
    def __init__(self, keeps_rows: bool = False) -> None:
        self._parts: list[_Part] = []
        self._keeps_rows = keeps_rows
        self._of_rows: list[tuple[str, Sequence[int], Tensor]] = []

    def add(self, values: dict[str, Tensor], rows: Sequence[int] | None = None) -> None:
        """Each metric is the mean of all the elements that are added under its name. `rows` has each one's row."""
        for name, tensor in values.items():
            if tensor.numel():
                self._parts.append(_Part(name, tensor.detach().float().sum(), tensor.numel()))
        if rows is not None:
            self.note_rows(values, rows)

    def note_rows(self, values: dict[str, Tensor], rows: Sequence[int]) -> None:
        """Keep values for `by_row`, without adding to a metric."""
        if self._keeps_rows:
            self._of_rows += [(name, rows, tensor.detach().float()) for name, tensor in values.items()]

    def by_row(self, processes: ProcessGroup) -> dict[int, Metrics]:
        """Return each row's own means, over all ranks."""
        local = [(name, rows, tensor.tolist()) for name, rows, tensor in self._of_rows]
        found: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for name, rows, values in processes.all_gather(local):
            for row, value in zip(rows, values, strict=True):
                found[row][name].append(value)
        return {row: {name: statistics.fmean(values) for name, values in own.items()} for row, own in found.items()}

    def add_normalized(self, values: dict[str, Tensor]) -> None:
        """Each metric is the sum of the scalars added under its name, which were divided by a global count already."""
        for name, scalar in values.items():
            self._parts.append(_Part(name, scalar.detach().float(), 0))

    def all_reduce(self, processes: ProcessGroup) -> Metrics:
        """Return the metrics over all ranks. This is where the host waits for the device."""
        on_host = torch.stack([part.total for part in self._parts]).tolist() if self._parts else []
        local = [(part.name, total, part.elements) for part, total in zip(self._parts, on_host, strict=True)]
        totals: dict[str, float] = defaultdict(float)
        counts: dict[str, int] = defaultdict(int)
        for name, total, elements in processes.all_gather(local):
            totals[name] += total
            counts[name] += elements
        return {name: total / max(counts[name], 1) for name, total in totals.items()}
