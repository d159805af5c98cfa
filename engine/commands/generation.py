"""What `generate` does: a model's answers to new prompts, or a run's before and after tuning."""

from typing import Any

from forktune.data.formats import prompt_template
from forktune.data.loader import in_order
from forktune.data.log import log
from forktune.data.rows import Rows
from forktune.data.sources import opening
from forktune.engine.commands.model_or_run import ModelOrRun, Stage
from forktune.engine.config.plugins import Plugins
from forktune.engine.config.schema import Data, DataSource
from forktune.engine.evaluation.generated import rewards_of_texts
from forktune.engine.inputs.reading import Reading, read_options
from forktune.engine.loading.user_code import load_harness
from forktune.engine.reports.samples import written_out
from forktune.engine.rollouts.environments import Harness
from forktune.engine.rollouts.source import RolloutSource, Sampling, prompts_per_batch


def read_prompts(run: ModelOrRun, source: str | dict[str, Any]) -> Rows:
    """Read a file with the run's own data settings. A single prompt fills the one column of `data.prompt`."""
    data = run.config.data
    if isinstance(source, dict):
        columns_read = prompt_template.columns_in(data.prompt or "")
        template = data.prompt if len(columns_read) == 1 else None
        source |= dict.fromkeys(columns_read if template else (), source["prompt"])
        data = Data(prompt=template, system=data.system, max_pixels=data.max_pixels, video=data.video)
    options = read_options(data, run.renderer, "prompt", has_environment=run.config.environment is not None)
    reading = Reading(data, run.renderer, options)
    if isinstance(source, dict):
        return reading.rows([opening.from_rows([source], "--prompt")], None)
    columns = {role: name for role, name in data.columns.items() if not role.startswith("corrupted_")}
    rows = reading.rows([DataSource(path=source)], None, columns=columns, prefer_by=None)
    log.info("\n".join(rows.report.lines()))
    return rows


def compare_answers(
    run: ModelOrRun, rows: Rows, max_new_tokens: int, temperature: float | None, tuned_only: bool
) -> list[dict[str, Any]]:
    """Return a record for each row. A reward model does not answer, so it scores the starting model's answers."""
    harness = load_harness(run.config, Plugins())
    columns: dict[str, list[Any]] = {}
    if run.folder is not None and not tuned_only:
        columns["start"] = _answers(run, "start", rows, max_new_tokens, temperature, harness)
    if run.config.spec.head == "reward":
        texts = [[answer] for answer in columns["start"]]
        scores = rewards_of_texts(run.load("tuned", rows), rows, texts, run.config.train.batch_size)
        columns["reward"] = [score for (score,) in scores]
    else:
        columns["answer" if run.folder is None else "tuned"] = _answers(
            run, "tuned", rows, max_new_tokens, temperature, harness
        )
    return [
        row.description() | {name: values[number] for name, values in columns.items()}
        for number, row in enumerate(rows)
    ]


def _answers(
    run: ModelOrRun, stage: Stage, rows: Rows, max_new_tokens: int, temperature: float | None, harness: Harness | None
) -> list[str]:
    """An episode is given as a transcript of all its turns."""
    models = run.load(stage, rows)
    batches = in_order(rows, prompts_per_batch(rows, run.processes, episodes=harness is not None))
    sampling = Sampling(run.config.seed, max_new_tokens, temperature, stop=run.config.rollout.stop)
    source = RolloutSource(batches, models, run.sampler(models), sampling, harness=harness)
    whose = "model" if run.folder is None else f"{stage} model"
    answers = []
    cut = 0
    for groups in models.each_batch(source, f"answering with the {whose}", len(rows)):
        answers += [written_out(trajectory.description()) for (trajectory,) in groups]
        cut += sum(trajectory.is_truncated for (trajectory,) in groups)
    if cut:
        log.info(f"{cut} of the {whose}'s answers were cut at --max-new-tokens={max_new_tokens}.")
    return answers
