"""A sweep's report: its runs in one table, their curves together, and the front where there are several objectives."""

import io
import itertools
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from forktune.data.log import printable
from forktune.data.storage import atomic
from forktune.engine.metrics.definitions import describe
from forktune.engine.reports import charts
from forktune.engine.reports.page import curve, render
from forktune.engine.reports.samples import data_url
from forktune.engine.store.folder import RunFolder

_CURVES = ("loss", "rewards/accuracies", "rewards/margins", "reward/mean", "kl/mean")
_HELD_OUT = ("eval/loss", "eval/rewards/accuracies", "eval/media_reliance", "eval/reward/mean", "eval/kl/mean")


def comparison_table(root: RunFolder, sweep: dict[str, Any]) -> tuple[list[str], list[list[Any]]]:
    rows = []
    for run in sweep["runs"]:
        row = {
            sweep["key"]: json.dumps(run["value"]),
            "last loss": curve(RunFolder(root.path / run["folder"]), "loss")[-1][1],
        }
        row |= {key: run["eval"][key] for key in _HELD_OUT if key in run["eval"]}
        row |= {key: value for key, value in run["eval"].items() if key.startswith("eval/generated/")}
        row |= {f"{key} from the start": verdict for key, verdict in run.get("verdicts", {}).items()}
        if "objectives" in run:
            row |= {f"objective/{name}": value for name, value in run["objectives"].items()}
            row["non-dominated"] = "yes" if run["non_dominated"] else "no"
        rows.append(row)
    header = list(dict.fromkeys(key for row in rows for key in row))
    return header, [[row.get(key, "") for key in header] for row in rows]


def write_sweep_report(root: RunFolder) -> Path:
    sweep = root.read("sweep.json")
    folders = {json.dumps(run["value"]): RunFolder(root.path / run["folder"]) for run in sweep["runs"]}
    config = next(iter(folders.values())).config()
    drawn = [
        charts.chart(key, {name: curve(folder, key) for name, folder in folders.items()}, describe(key, config).meaning)
        for key in _CURVES
    ]
    header, rows = comparison_table(root, sweep)
    plot = _front([run for run in sweep["runs"] if "objectives" in run])
    if plot is not None:
        with atomic(root.path / "front.png") as draft:
            draft.write_bytes(plot)
    return render(
        root.path,
        subtitle=f"a sweep over {sweep['key']}; {len(sweep['runs'])} of {len(sweep['values'])} runs finished",
        table=(header, rows),
        meanings={key: describe(key, config).meaning for key in header if key in sweep["runs"][0]["eval"]},
        plot=plot and data_url(plot, "image/png"),
        charts=[one for one in drawn if one],
    )


def _front(runs: list[dict[str, Any]]) -> bytes | None:
    """Draw a panel for each pair of objectives."""
    if not runs:
        return None
    names = [name for name in runs[0]["objectives"] if all(name in run["objectives"] for run in runs)]
    pairs = list(itertools.combinations(names, 2))
    if not pairs:
        return None
    figure = Figure(figsize=(5.5 * len(pairs), 4), layout="constrained")
    for axes, pair in zip(figure.subplots(1, len(pairs), squeeze=False)[0], pairs, strict=True):
        for best, label, fill in ((True, "non-dominated", "#2563eb"), (False, "dominated", "none")):
            points = [[run["objectives"][name] for name in pair] for run in runs if run["non_dominated"] == best]
            if points:
                axes.scatter(*zip(*points, strict=True), s=60, facecolors=fill, edgecolors="#2563eb", label=label)
        for run in runs:
            x, y = (run["objectives"][name] for name in pair)
            axes.annotate(json.dumps(run["value"]), (x, y), (6, 6), textcoords="offset points", parse_math=False)
        # matplotlib's warning of a missing glyph would print that character as it is.
        axes.set_xlabel(f"{printable(pair[0])} (higher is better)", parse_math=False)
        axes.set_ylabel(f"{printable(pair[1])} (higher is better)", parse_math=False)
        axes.margins(0.2)
        axes.legend()
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()
