"""Filling in and writing report.html. The template escapes all text, and the page may run only its own script."""

import base64
import collections
import hashlib
from pathlib import Path
from typing import Any

import jinja2

from forktune.data.storage import atomic
from forktune.engine.config import Config
from forktune.engine.config.reward_schema import RESERVED_LABELS
from forktune.engine.metrics.changes import Change, interval, is_from_chance
from forktune.engine.metrics.definitions import GENERATED, Metrics, as_choice, describe, format_value
from forktune.engine.metrics.findings import Finding
from forktune.engine.reports import charts, embedding, rollouts, rows
from forktune.engine.reports.samples import media_of, side_by_side, turns_of
from forktune.engine.store import evaluation_files, outcome
from forktune.engine.store.best_step import BestStep, reported
from forktune.engine.store.folder import RunFolder
from forktune.engine.store.state import Summary

_SHOWN_ANSWERS = 12
_TEMPLATES = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
_TEMPLATES.filters |= {
    "shortened": embedding.shortened,
    "shortened_turns": embedding.shortened_turns,
    "media_of": media_of,
    "turns_of": turns_of,
}


def curve(folder: RunFolder, key: str) -> list[tuple[float, float]]:
    return [(record["step"], record[key]) for record in folder.records("metrics.jsonl") if key in record]


def held_out_metrics(folder: RunFolder, summary: Summary, step: int) -> tuple[Metrics, Metrics]:
    """Return those of the starting model, and those of `step`, which has none unless it was evaluated."""
    if summary and summary.get("best_step", summary["steps"]) == step:
        return summary["eval_before"], summary["eval_after"]
    record = next((record for record in folder.records("metrics.jsonl") if record["step"] == step), {})
    return folder.record.eval_before, reported(record)


def write_run_report(folder: RunFolder, summary: Summary) -> Path:
    """`summary` is empty, or left from an earlier finish, for a run that is still going."""
    config = folder.config()
    records = list(folder.records("metrics.jsonl"))
    last_step = records[-1]["step"] if records else 0
    is_finished = summary.get("steps") == last_step
    evaluated = [record["step"] for record in records if any(key.startswith("eval/") for key in record)]
    step = summary.get("best_step", last_step) if is_finished else max(evaluated, default=last_step)

    before, after = held_out_metrics(folder, summary, step)
    start, tuned, changes, found = outcome.of_step(folder, config, step)
    are_paired = len(start) == len(tuned) > 0
    if are_paired and config.eval_rewards:
        answers = rows.evenly_spaced(start, tuned, _SHOWN_ANSWERS)
    else:
        answers = rows.from_samples(side_by_side(folder, _SHOWN_ANSWERS, step), start)

    metrics = [_metric_row(config, key, before, after, changes.get(key)) for key in before | after]
    return render(
        folder.path,
        subtitle=f"{config.method} on {config.model.name}; {_state(summary if is_finished else {}, last_step, step)}",
        findings=_opening(folder, found, records, step, has_held_out=bool(before)),
        metrics=[row for row in metrics if not row["key"].startswith("eval/sources/")],
        metrics_by_source=[row for row in metrics if row["key"].startswith("eval/sources/")],
        charts=_curves(config, [{"step": 0, **before}, *records]),
        most_changed=rows.most_changed(config, start, tuned) if are_paired else None,
        disagreements=rows.disagreements(start, tuned) if are_paired else [],
        answers=answers,
        are_sampled=config.spec.samples_responses and not (are_paired and config.eval_rewards),
        rollouts=rollouts.choose(folder, last_step),
        embedded=embedding.Embedder(config.data),
        data=folder.record.data,
        config=(folder.path / "config.yaml").read_text(encoding="utf-8"),
    )


def _state(summary: Summary, last_step: int, shown_step: int) -> str:
    if not summary:
        shown = f", with the metrics of step {shown_step}" if shown_step < last_step else ""
        return f"in progress, at step {last_step}{shown}"
    state = f"{last_step} steps in {summary['train_seconds']:.0f} s"
    if "ended_early" in summary:
        state += f", ended early by {summary['ended_early']['by']}"
    if "best_step" in summary:
        state += f"; the best, which is kept and shown here, was step {shown_step}"
    return state


def _opening(
    folder: RunFolder, found: list[Finding], records: list[dict[str, Any]], step: int, has_held_out: bool
) -> list[Finding]:
    for later in evaluation_files.newest_first(folder):
        if later.get("step") == step and any(key.startswith(GENERATED) for key in later.get("changes", ())):
            source = f"That is what evaluate found on {later['data']}. The metrics below are the run's own."
            found = [*(Finding(**one) for one in later["findings"]), Finding("note", source)]
            break
    if not has_held_out:
        found = found or [Finding("note", "There are no held-out metrics to say whether it worked. Set data.eval.")]
    elif not found:
        found = [Finding("note", "There is no evaluation of each row yet, so no change can be told from noise.")]
    if records and not any(record["grad_norm"] for record in records):
        found = [Finding("warning", "No step had a gradient, so the model has learned nothing."), *found]
    return found


def _metric_row(config: Config, key: str, before: Metrics, after: Metrics, change: Change | None) -> dict[str, str]:
    metric = describe(key, config)
    row = {"key": key, "meaning": metric.meaning}
    for name, values in (("start", before), ("tuned", after)):
        if key in values:
            row[name] = format_value(values[key], metric)
    if change is not None:
        from_chance = ", from chance" if is_from_chance(key, change) else ""
        row |= {"interval": interval(config, key, change) + from_chance, "verdict": change.verdict}
    return row


def _curves(config: Config, records: list[dict[str, Any]]) -> list[charts.Chart]:
    points = collections.defaultdict(list)
    for record in records:
        for key, value in record.items():
            points[key].append((record["step"], value))
    generated = [key.removeprefix("eval/") for key in points if key.startswith("eval/generated/")]
    drawn = []
    for key in [*generated, *_reward_curves(records), *config.spec.curves, "text/loss", "grad_norm"]:
        training, held_out = points[key], points[f"eval/{key}"]
        is_a_curve = training or len(held_out) > 2  # the table has the start and the end
        never_clips = key == "ppo/clip_fraction" and not any(value for _, value in training)
        if is_a_curve and not never_clips:
            drawn.append(charts.chart(key, {"training": training, "held out": held_out}, describe(key, config).meaning))
    if config.train.keep_best:
        key = as_choice(BestStep(config).key)
        meaning = "What train.keep_best goes by, on the half of the held-out rows that chooses the step."
        drawn.append(charts.chart(key, {"choosing rows": points[key]}, meaning))
    return [one for one in drawn if one]


def _reward_curves(records: list[dict[str, Any]]) -> list[str]:
    """Return the total reward's key, and each reward's own where there are several."""
    keys = dict.fromkeys(key for record in records for key in record if key.startswith("reward/"))
    own = [key for key in keys if key.removeprefix("reward/") not in RESERVED_LABELS]
    return ["reward/mean", *own] if len(own) > 1 else ["reward/mean"]


def render(folder: Path, **content: Any) -> Path:
    script = Path(__file__).with_name("rollouts.js").read_text(encoding="utf-8")
    content |= {"script": script, "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}
    page = _TEMPLATES.get_template("page.html.jinja").render(
        {"title": folder.resolve().name, "width": charts.WIDTH, "height": charts.HEIGHT} | content
    )
    with atomic(folder / "report.html") as draft:
        draft.write_text(page, encoding="utf-8")
    return folder / "report.html"
