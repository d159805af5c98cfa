"""A finished run's answers to new prompts, before and after tuning."""

from typing import Any

from forktune.data.formats.reader import ReadOptions
from forktune.data.prepared import Rows, prepare
from forktune.data.sources import opening
from forktune.engine.commands.finished_run import FinishedRun, Stage
from forktune.engine.console import log
from forktune.engine.training.model_set import Session


def read_prompts(run: FinishedRun, source: str | dict[str, Any]) -> Rows:
    """Read a file with the run's own data settings, or a single row as it is."""
    data, placeholders = run.config.data, run.encoder.placeholders
    if isinstance(source, dict):
        return prepare(
            opening.from_rows([source], "--prompt"), ReadOptions("prompt", placeholders=placeholders), run.encoder
        )
    columns = {str(role): name for role, name in data.columns.items() if not role.startswith("corrupted_")}
    options = ReadOptions("prompt", columns, media_root=data.media_root, placeholders=placeholders)
    rows = prepare(opening.open_source(source), options, run.encoder, skip_bad=data.on_bad_row == "skip")
    log.info("\n".join(rows.report.lines()))
    return rows


def compare_answers(
    run: FinishedRun, rows: Rows, max_new_tokens: int, temperature: float | None
) -> list[dict[str, Any]]:
    """A reward model does not answer, so it scores the starting model's answers instead."""
    records = [row.description() for row in rows]

    def answer(stage: Stage) -> None:
        session, size = _ready(run, stage), run.config.train.batch_size
        answers = [ids for batch in rows.batches(size) for ids in session.answer(batch, max_new_tokens, temperature)]
        for record, ids in zip(records, answers, strict=True):
            record[stage] = session.response_text(ids)
        if cut := sum(ids[-1] not in session.stops for ids in answers):
            log.info(f"{cut} of the {stage} model's answers were cut at --max-new-tokens={max_new_tokens}.")

    answer("start")
    if run.config.method != "reward":
        answer("tuned")
        return records
    session = _ready(run, "tuned")
    for record, row in zip(records, rows, strict=True):
        fork = run.encoder.whole_fork(row.example.with_answers([record["start"]]))
        record["reward"] = float(session.passes.score(session.policy.scorer, [fork])[0].rewards)
        session.end_batch()
    return records


def _ready(run: FinishedRun, stage: Stage) -> Session:
    session = run.session(stage)
    session.ready()
    return session
