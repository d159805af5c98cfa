"""A sweep's report: its runs in one table, their comparison, and the front where there are several objectives."""

import io
import itertools
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from forktune.data.log import printable
from forktune.data.storage import atomic
from forktune.engine import console
from forktune.engine.config import Config
from forktune.engine.metrics.comparison import Comparison, Entry, compare
from forktune.engine.metrics.definitions import describe
from forktune.engine.reports import comparison as reports
from forktune.engine.reports.embedding import data_url
from forktune.engine.reports.page import curve
from forktune.engine.store import outcome
from forktune.engine.store.folder import RunFolder

# These mean the same whatever the loss's settings.
_COMPARABLE = (
    "eval/rewards/accuracies", "eval/logps/chosen", "eval/logps/rejected", "eval/text/loss", "eval/media_reliance",
    "eval/kl/mean", "eval/response/", "eval/generation/", "eval/episode/", "eval/corpus/",
)  # fmt: skip
_HELD_OUT = ("eval/loss", "eval/rewards/accuracies", "eval/media_reliance", "eval/reward/mean", "eval/kl/mean")


def _table(root: RunFolder, sweep: dict[str, Any]) -> tuple[list[str], list[list[Any]]]:
    rows = []
    for run in sweep["runs"]:
        row: dict[str, Any] = dict(_settings(sweep, run))
        row["last loss"] = curve(RunFolder(root.path / run["folder"]), "loss")[-1][1]
        row |= {key: run["eval"][key] for key in _HELD_OUT if key in run["eval"]}
        row |= {key: value for key, value in run["eval"].items() if key.startswith("eval/generated/")}
        row |= {f"{key} from the start": verdict for key, verdict in run.get("verdicts", {}).items()}
        if "objectives" in run:
            row |= {f"objective/{name}": value for name, value in run["objectives"].items()}
            row["non-dominated"] = "yes" if run["non_dominated"] else "no"
        rows.append(row)
    header = list(dict.fromkeys(key for row in rows for key in row))
    return header, [[row.get(key, "") for key in header] for row in rows]


def _settings(sweep: dict[str, Any], run: dict[str, Any]) -> dict[str, str]:
    keys, values = (sweep["key"], run["value"]) if isinstance(sweep["key"], list) else ([sweep["key"]], [run["value"]])
    return {key: json.dumps(value) for key, value in zip(keys, values, strict=True)}


def _comparison(folders: dict[str, RunFolder]) -> tuple[Config, Comparison]:
    """It is made of the runs' own evaluations, and so loads no model."""
    first, *others = configs = [folder.config() for folder in folders.values()]

    def all_share(*sections: str) -> bool:
        return all(getattr(one, section) == getattr(first, section) for one in others for section in sections)

    comparable = list(_COMPARABLE)
    comparable += ["eval/generated/"] if all_share("eval_rewards") else []
    comparable += ["eval/reward/"] if all_share("rewards", "environment") else []
    comparable += ["eval/distill/kl"] if all_share("teacher") else []
    comparable += ["eval/loss"] if all(config.method == "sft" for config in configs) else []
    same_tokens = len({(one.model.name, one.data.train_on, one.data.max_length) for one in configs}) == 1
    same_model = len({one.model.name for one in configs}) == 1  # or else the tokenizers may differ

    def is_comparable(key: str) -> bool:
        if key.endswith("/loss") and not same_tokens:
            return False
        if key.endswith("/length") and not same_model:
            return False
        return key.startswith(tuple(comparable))

    entries = [Entry(name, _records(folder)) for name, folder in folders.items()]
    return first, compare(first, entries, is_comparable)


def _records(folder: RunFolder) -> list[dict[str, Any]]:
    """Return those of its kept step, with each row's text, which only the first evaluation has, and any sample."""
    step = folder.summary.get("best_step", folder.summary["steps"])
    samples = (one for one in folder.records("samples.jsonl") if (one["step"], one["split"]) == (step, "eval"))
    answers = {one.get("place"): {"response": one["response"]} for one in samples}
    start, tuned = outcome.records(folder, 0), outcome.records(folder, step)
    pairs = zip(start, tuned, strict=True) if len(start) == len(tuned) else ()
    return [before | answers.get(before["place"], {}) | after for before, after in pairs]


def _folders(root: RunFolder, sweep: dict[str, Any]) -> dict[str, RunFolder]:
    return {run["folder"]: RunFolder(root.path / run["folder"]) for run in sweep["runs"]}


def print_sweep(root: RunFolder) -> None:
    sweep = root.read("sweep.json")
    console.print_table(*_table(root, sweep))
    if len(sweep["runs"]) > 1:
        reports.print_comparison(*_comparison(_folders(root, sweep)))


def write_sweep_report(root: RunFolder) -> Path:
    sweep = root.read("sweep.json")
    folders = _folders(root, sweep)
    config, comparison = _comparison(folders)
    root.write(reports.FILE, comparison.to_json())
    header, rows = _table(root, sweep)
    keys = ", ".join(_settings(sweep, sweep["runs"][0]))
    plot = _front([run for run in sweep["runs"] if "objectives" in run])
    if plot is not None:
        with atomic(root.path / "front.png") as draft:
            draft.write_bytes(plot)
    return reports.write_report(
        root.path,
        config,
        comparison,
        folders,
        subtitle=f"a sweep over {keys}; {len(sweep['runs'])} of {len(sweep['values'])} runs finished",
        table=(header, rows),
        meanings={key: describe(key, config).meaning for key in header if key in sweep["runs"][0]["eval"]},
        plot=plot and data_url(plot, "image/png"),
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
