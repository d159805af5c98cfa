"""Filling in and writing report.html. The template escapes all text, and the page runs and fetches nothing."""

import collections
from pathlib import Path
from typing import Any

import jinja2

from forktune.data.storage import atomic
from forktune.engine.config.reward_schema import RESERVED_LABELS
from forktune.engine.report import charts
from forktune.engine.report.samples import embedded, side_by_side
from forktune.engine.runs.folder import RunFolder

Metrics = dict[str, float]

_SHOWN_ANSWERS = 12
_TEMPLATES = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)


def curve(folder: RunFolder, key: str) -> list[tuple[float, float]]:
    return [(record["step"], record[key]) for record in folder.records("metrics.jsonl") if key in record]


def held_out_figures(folder: RunFolder, summary: dict[str, Any], step: int) -> tuple[Metrics, Metrics]:
    """Return those of the starting model, and those of `step`, which has none unless it was evaluated."""
    if summary and summary.get("best_step", summary["steps"]) == step:
        return summary["eval_before"], summary["eval_after"]
    record = next((record for record in folder.records("metrics.jsonl") if record["step"] == step), {})
    after = {key: value for key, value in record.items() if key.startswith("eval/")}
    return folder.read("run.json").get("eval_before", {}), after


def write_run_report(folder: RunFolder, summary: dict[str, Any]) -> Path:
    """`summary` is empty, or left from an earlier finish, for a run that is still going."""
    config = folder.config()
    records = list(folder.records("metrics.jsonl"))
    step = records[-1]["step"] if records else 0
    before, after = held_out_figures(folder, summary, step)

    points = collections.defaultdict(list)
    for record in [{"step": 0, **before}, *records]:
        for key, value in record.items():
            points[key].append((record["step"], value))
    keys = [*_reward_curves(records), *config.spec.curves, "grad_norm"]
    drawn = [charts.chart(key, {"training": points[key], "held out": points[f"eval/{key}"]}) for key in keys]

    finished = summary.get("steps") == step
    state = f"{step} steps in {summary['train_seconds']:.0f} s" if finished else f"in progress, at step {step}"
    return render(
        folder.path,
        subtitle=f"{config.method} on {config.model.name}; {state}",
        table=(["held out", "start", "tuned"], [[key, before.get(key), after.get(key)] for key in before | after]),
        charts=[one for one in drawn if one],
        answers=side_by_side(folder, _SHOWN_ANSWERS, step),
        data=folder.read("run.json").get("data", []),
        config=(folder.path / "config.yaml").read_text(encoding="utf-8"),
    )


def _reward_curves(records: list[dict[str, Any]]) -> list[str]:
    """Return the total reward's key, and each reward's own where there are several."""
    keys = dict.fromkeys(key for record in records for key in record if key.startswith("reward/"))
    own = [key for key in keys if key.removeprefix("reward/") not in RESERVED_LABELS]
    return ["reward/mean", *own] if len(own) > 1 else ["reward/mean"]


def render(folder: Path, **content: Any) -> Path:
    page = _TEMPLATES.get_template("page.html.jinja").render(
        title=folder.resolve().name, embedded=embedded, width=charts.WIDTH, height=charts.HEIGHT, **content
    )
    with atomic(folder / "report.html") as draft:
        draft.write_text(page, encoding="utf-8")
    return folder / "report.html"
