"""What `generate` does: a finished run's answers to new prompts, before and after tuning."""

from typing import Any

from forktune.data import progress
from forktune.data.formats import prompt_template
from forktune.data.log import log
from forktune.data.response_parser import ResponseParser
from forktune.data.rows import Rows
from forktune.data.sources import opening
from forktune.engine.commands.finished_run import FinishedRun, Stage
from forktune.engine.config.schema import Data, Location
from forktune.engine.distributed.micro_batches import score_forks
from forktune.engine.inputs.reading import Reading


def read_prompts(run: FinishedRun, source: str | dict[str, Any]) -> Rows:
    """Read a file with the run's own data settings. A single prompt fills the one column of `data.prompt`."""
    data = run.config.data
    config = run.config.model_copy(update={"rewards": [], "eval_rewards": []})
    as_prompts: dict[str, Any] = {"need": "prompt", "use_corrupted": False, "last_turn_only": False}
    reading = Reading(run.renderer)
    if isinstance(source, dict):
        columns_read = prompt_template.columns_in(data.prompt or "")
        template = data.prompt if len(columns_read) == 1 else None
        source |= dict.fromkeys(columns_read if template else (), source["prompt"])
        config = config.model_copy(
            update={"data": Data(prompt=template, system=data.system, max_pixels=data.max_pixels)}
        )
        return reading.rows(config, [opening.from_rows([source], "--prompt")], None, **as_prompts)
    columns = {role: name for role, name in data.columns.items() if not role.startswith("corrupted_")}
    config = config.updated("data", columns=columns, prefer_by=None)
    rows = reading.rows(config, [Location(path=source)], None, **as_prompts)
    log.info("\n".join(rows.report.lines()))
    return rows


def compare_answers(
    run: FinishedRun, rows: Rows, max_new_tokens: int, temperature: float | None, tuned_only: bool
) -> list[dict[str, Any]]:
    """Return a record for each row. A reward model does not answer, so it scores the starting model's answers."""
    columns: dict[str, list[Any]] = {}
    if not tuned_only:
        columns["start"] = _answers(run, "start", rows, max_new_tokens, temperature)
    if run.config.spec.head == "reward":
        columns["reward"] = _rewards(run, rows, columns["start"])
    else:
        columns["tuned"] = _answers(run, "tuned", rows, max_new_tokens, temperature)
    return [
        row.description() | {name: values[number] for name, values in columns.items()}
        for number, row in enumerate(rows)
    ]


def _answers(run: FinishedRun, stage: Stage, rows: Rows, max_new_tokens: int, temperature: float | None) -> list[str]:
    generator = run.load(stage, rows).generator
    completions = []
    with progress.task(f"answering with the {stage} model", len(rows)) as task:
        for batch in rows.batches(generator.prompts_per_batch(rows)):
            completions += generator.answer(batch, max_new_tokens, temperature)
            task.done += len(batch)
    cut = sum(completion.finish_reason == "length" for completion in completions)
    if cut:
        log.info(f"{cut} of the {stage} model's answers were cut at --max-new-tokens={max_new_tokens}.")
    return [generator.text(completion) for completion in completions]


def _rewards(run: FinishedRun, rows: Rows, answers: list[str]) -> list[float]:
    models = run.load("tuned", rows)
    parser = ResponseParser(run.renderer)
    rewards = []
    with progress.task("scoring the answers", len(rows)) as task:
        for row, answer in zip(rows, answers, strict=True):
            example = row.example.with_responses([parser.parse_or_quote(answer)])
            forks, _ = run.renderer.render(example, is_sampled=True)
            (scores,) = score_forks(models.batcher, models.policy, forks)
            rewards.append(float(scores.rewards))
            models.end_batch()
            task.done += 1
    return rewards
