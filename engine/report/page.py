"""Filling in and writing report.html. The template escapes all text, and the page runs and fetches nothing."""

import collections
from pathlib import Path
from typing import Any

import jinja2

from forktune.data.storage import atomic
from forktune.engine.report import charts
from forktune.engine.report.samples import embedded, side_by_side
from forktune.engine.runs.folder import RunFolder

_PAIR_CURVES = ("loss", "rewards/accuracies", "rewards/margins", "logps/chosen", "logps/rejected")
_MEDIA_CURVES = ("rewards/corrupted_margins", "loss/media", "loss/anchor", "media_reliance")
_ROLLOUT_CURVES = ("kl/mean", "response/length", "entropy", "ppo/value_loss", "ppo/clip_fraction")
_SHOWN_ANSWERS = 12


def curve(folder: RunFolder, key: str) -> list[tuple[float, float]]:
    return [(record["step"], record[key]) for record in folder.records("metrics.jsonl") if key in record]


def write_run_report(folder: RunFolder, summary: dict[str, Any]) -> Path:
    """`summary` is empty, or left from an earlier finish, for a run that is still going."""
    config, records = folder.config(), list(folder.records("metrics.jsonl"))
    step = records[-1]["step"] if records else 0
    before = folder.read("run.json").get("eval_before", {})
    evaluated = [record for record in records if any(key.startswith("eval/") for key in record)]
    after = {key: value for key, value in evaluated[-1].items() if key.startswith("eval/")} if evaluated else {}
    keys = [*_PAIR_CURVES, *_MEDIA_CURVES]
    if config.samples_responses:
        rewards = [key for key in (records[0] if records else ()) if key.startswith("reward/")]
        keys = [*(rewards if len(rewards) > 2 else rewards[:1]), *_ROLLOUT_CURVES]
    points = collections.defaultdict(list)
    for record in [{"step": 0, **before}, *records]:
        for key, value in record.items():
            points[key].append((record["step"], value))
    drawn = [
        charts.chart(key, {"training": points[key], "held out": points[f"eval/{key}"]}) for key in [*keys, "grad_norm"]
    ]
    finished = summary.get("steps") == step
    state = f"{step} steps in {summary['train_seconds']:.0f} s" if finished else f"in progress, at step {step}"
    return render(
        folder.path,
        subtitle=f"{config.method} on {config.model.name}; {state}",
        table=(["held out", "start", "tuned"], [[key, before.get(key), after.get(key)] for key in before | after]),
        charts=[one for one in drawn if one],
        answers=side_by_side(folder, _SHOWN_ANSWERS),
        data=folder.read("run.json").get("data", []),
        config=(folder.path / "config.yaml").read_text(encoding="utf-8"),
    )


def render(folder: Path, **content: Any) -> Path:
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    page = templates.get_template("page.html.jinja").render(
        title=folder.resolve().name, embedded=embedded, width=charts.WIDTH, height=charts.HEIGHT, **content
    )
    with atomic(folder / "report.html") as draft:
        draft.write_text(page, encoding="utf-8")
    return folder / "report.html"
