"""What `evaluate` does: the run's own held-out metrics, for its starting and its tuned model."""

import contextlib
from pathlib import Path

from forktune.data.log import log
from forktune.engine import console
from forktune.engine.commands.model_or_run import ModelOrRun, Stage
from forktune.engine.config import Config
from forktune.engine.evaluation.evaluator import AtStart, Evaluator
from forktune.engine.inputs import choosing_rows
from forktune.engine.inputs.splits import left_out_lines, rows_to_evaluate
from forktune.engine.loading.components import dependencies_of
from forktune.engine.loading.user_code import load_user_code
from forktune.engine.methods.base import Result, build_method
from forktune.engine.methods.likelihood import Likelihood
from forktune.engine.methods.loss_binding import needs_reference
from forktune.engine.metrics import changes
from forktune.engine.metrics.changes import RowRecord
from forktune.engine.metrics.findings import Finding, findings
from forktune.engine.store import evaluation_files
from forktune.engine.store.saved_step import SavedStep

_OF_ONE_MODEL = ("response", "messages", "failure", "disagreement")


def evaluate_run(saved: SavedStep, config: Config, include_trained: bool = False, out: Path | None = None) -> None:
    folder = saved.folder
    out = out or folder.path / evaluation_files.FIRST
    run = ModelOrRun(saved, config, config.data.max_length)
    user_code = load_user_code(config)
    rows, trained = rows_to_evaluate(folder, config, run.renderer, include_trained)
    if rows.with_prompts:
        user_code.check_columns(config.rewards + config.eval_rewards, rows)
    lines = [line for report in rows.reports for line in report.lines()]
    if not isinstance(config.data.eval, float):
        lines += left_out_lines(rows)
    if include_trained:
        chose = int(choosing_rows.among(folder, run.renderer, rows).sum())
    else:
        count = len(rows)
        rows, chose = choosing_rows.without_choosing_rows(folder, run.renderer, rows)
        if len(rows) < count:
            lines.append(f"{count - len(rows)} row(s) are left out of the metrics, as they chose the best step.")
    scored = f"{len(rows)} rows, of which {trained} were trained on" if trained else f"{len(rows)} held-out rows"
    log.info("\n".join([*lines, f"Scoring {scored}."]))
    out.parent.mkdir(parents=True, exist_ok=True)  # now, so that a bad place costs no work

    def measure(stage: Stage, at_start: AtStart | None = None) -> Result:
        models = run.load(
            stage,
            rows,
            needs_reference(config, user_code.loss),
            list(config.all_rewards.values()),
            with_teacher=bool(rows.with_prompts),
        )
        rewards, eval_rewards = run.rewards(models, user_code)
        rewards.state.move_to(0 if stage == "start" else saved.step, folder.record.steps)
        in_use = dependencies_of(models, rewards, eval_rewards)
        if stage == "start" and (changed := in_use.changed_since(folder.record.content)):
            log.warning(f"Not as they were in the run, so its own metrics may differ: {', '.join(changed)}.")
        build = build_method if rows.with_prompts else Likelihood  # documents need nothing of the method's
        with contextlib.closing(run.sampler(models)) as sampler:
            method = build(config, models, sampler, rewards, user_code.loss, user_code.harness)
            return Evaluator(method, eval_rewards).run(rows, at_start)

    start = measure("start")
    tuned = measure("tuned", lambda: start.row_records)
    if trained or chose:  # a change on such rows says nothing of other rows
        seen = f"{trained} of the rows were trained on" if trained else f"{chose} of the rows chose the best step"
        changed = {}
        found = [Finding("note", f"There is no verdict, as {seen}. For one, give other rows with data.eval=FILE.")]
    else:
        changed = changes.paired_changes(config, start.row_records, tuned.row_records)
        found = findings(config, changed)
    console.print_comparison(start.metrics, tuned.metrics, "with trained rows" if trained else "held out")
    console.print_findings(found)
    if run.processes.is_main:
        described = {"step": saved.step, "data": rows.name, "rows": len(rows), "trained_rows": trained}
        results = {"start": start.metrics, "tuned": tuned.metrics, "changes": changes.to_json(changed)}
        content = described | results | {"findings": [one._asdict() for one in found]}
        evaluation_files.write(out, content, map(_side_by_side, start.row_records, tuned.row_records))


def _side_by_side(start: RowRecord, tuned: RowRecord) -> RowRecord:
    def own(record: RowRecord) -> RowRecord:
        return {key: record[key] for key in _OF_ONE_MODEL if key in record} | record["figures"]

    of_row = {key: value for key, value in start.items() if key not in (*_OF_ONE_MODEL, "figures", "prompt_id")}
    return of_row | {"start": own(start), "tuned": own(tuned)}
