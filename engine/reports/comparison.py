"""The report of `compare` and of a sweep: figures against the first, curves on shared axes, and the answers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from forktune.engine import console
from forktune.engine.config import Config
from forktune.engine.metrics.changes import interval
from forktune.engine.metrics.comparison import Comparison, ModelResult
from forktune.engine.metrics.definitions import describe, format_value
from forktune.engine.reports import charts, rows
from forktune.engine.reports.embedding import Embedder
from forktune.engine.reports.page import render
from forktune.engine.store.folder import RunFolder

FILE = "comparison.json"
_SHOWN_ANSWERS = 24
_OF_LOSS = "SFT's loss on the given answers, or on the chosen ones."
_CURVES = ("loss", "rewards/accuracies", "rewards/margins", "reward/mean", "kl/mean", "distill/kl", "response/length")
_HELD_OUT_CURVES = ("eval/generated/", "eval/text/loss", "eval/loss", "eval/rewards/accuracies", "eval/reward/mean")


class _Cell(NamedTuple):
    figure: str
    interval: str = ""
    verdict: str = ""


def write_report(
    folder: Path, config: Config, comparison: Comparison, runs: Mapping[str, RunFolder], **more: Any
) -> Path:
    """`runs` are those of the models that have curves, by their names."""
    names = [standing.name for standing in comparison.standings]
    table = [
        {"key": key, "meaning": _OF_LOSS if key == "eval/loss" else describe(key, config).meaning, "cells": cells}
        for key, cells in _cells(config, comparison).items()
    ]
    return render(
        folder,
        findings=comparison.findings,
        versus={"names": names, "rows": table} if table and len(names) > 1 else None,
        charts=_curves(config, runs),
        answers=rows.of_several_models(names, comparison.rows, _SHOWN_ANSWERS),
        embedded=Embedder(config.data),
        **more,
    )


def print_comparison(config: Config, comparison: Comparison) -> None:
    def text(cell: _Cell) -> str:
        return f"{cell.figure} ({cell.interval})" if cell.interval else cell.figure

    table = [[key, *map(text, cells)] for key, cells in _cells(config, comparison).items()]
    if table:
        console.print_table(["held out", *(standing.name for standing in comparison.standings)], table)
    console.print_findings(comparison.findings)


def _cells(config: Config, comparison: Comparison) -> dict[str, list[_Cell]]:
    def cell(key: str, standing: ModelResult) -> _Cell:
        figure = format_value(standing.metrics[key], describe(key, config)) if key in standing.metrics else "–"
        change = standing.changes.get(key)
        return _Cell(figure) if change is None else _Cell(figure, interval(config, key, change), change.verdict)

    keys = dict.fromkeys(key for standing in comparison.standings for key in standing.metrics)
    return {key: [cell(key, standing) for standing in comparison.standings] for key in keys}


def _curves(config: Config, runs: Mapping[str, RunFolder]) -> list[charts.Chart]:
    logs = {name: [{"step": 0, **run.record.eval_before}, *run.records("metrics.jsonl")] for name, run in runs.items()}
    logged = dict.fromkeys(key for records in logs.values() for record in records for key in record)
    drawn = []
    for key in (*_CURVES, *(key for key in logged if key.startswith(_HELD_OUT_CURVES))):
        points = {name: [(one["step"], one[key]) for one in records if key in one] for name, records in logs.items()}
        if key in _CURVES or any(len(own) > 2 for own in points.values()):  # the table has the last figure
            drawn.append(charts.chart(key, points, describe(key, config).meaning))
    return [one for one in drawn if one]
