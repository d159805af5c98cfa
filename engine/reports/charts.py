"""The numbers behind the report's line charts, which its template draws as SVG."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

Points = Sequence[tuple[float, float]]

WIDTH, HEIGHT = 270, 130
_MAX_POINTS = 300


class Series(NamedTuple):
    name: str
    points: list[tuple[float, float]]  # in the chart's own units, y downward


class Chart(NamedTuple):
    title: str
    series: list[Series]
    low: float
    high: float
    last_step: int
    meaning: str


def chart(title: str, named: Mapping[str, Points], meaning: str) -> Chart | None:
    kept = {name: _averaged([point for point in points if math.isfinite(point[1])]) for name, points in named.items()}
    everything = [point for points in kept.values() for point in points]
    if not everything:
        return None
    low = min(y for _, y in everything)
    high = max(y for _, y in everything)
    last = max(1, *(points[-1][0] for points in named.values() if points))

    def placed(x: float, y: float) -> tuple[float, float]:
        from_top = (high - y) / (high - low) if high > low else 0.5
        return round(WIDTH * x / last, 1), round(HEIGHT * from_top, 1)

    return Chart(
        title,
        [Series(name, [placed(*point) for point in points]) for name, points in kept.items()],
        low,
        high,
        int(last),
        meaning,
    )


def _averaged(points: Points) -> Points:
    """Average neighbouring steps of a long run, so that the page stays small and the trend shows."""
    size = max(1, math.ceil(len(points) / _MAX_POINTS))
    runs = [points[start : start + size] for start in range(0, len(points), size)]
    return [(statistics.fmean(x for x, _ in run), statistics.fmean(y for _, y in run)) for run in runs]
