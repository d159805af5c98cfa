"""One evaluation: the method's own metrics and those of `eval_rewards`, over all the held-out rows and for each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from forktune.data import column_values
from forktune.data.column_names import ROLES, TRANSCRIPTS, lookup
from forktune.data.media.locating import path_for_logs
from forktune.data.row import Row
from forktune.data.rows import Rows
from forktune.data.storage import digest
from forktune.engine.config import Config
from forktune.engine.evaluation import generated, media_check
from forktune.engine.inputs.splits import question_of
from forktune.engine.methods.base import Method, Result, RowResult
from forktune.engine.methods.likelihood import Likelihood
from forktune.engine.metrics.changes import CHOOSES, RowRecord
from forktune.engine.metrics.corpus import with_corpus_rates
from forktune.engine.metrics.definitions import Metrics, as_choice
from forktune.engine.rewards import Rewards

AtStart = Callable[[], list[RowRecord]]  # gives the records of the starting model's evaluation


@dataclass(frozen=True)
class Evaluator:
    method: Method
    eval_rewards: Rewards
    answers_all: bool = False  # even without `eval_rewards`

    def run(self, rows: Rows, at_start: AtStart | None = None, samples: int = 0) -> Result:
        """Without `at_start`, this is the starting model's evaluation. `samples` rows are answered for the report."""
        prompts, documents = rows.with_prompts, rows.documents
        of_prompts = self._on_prompts(prompts, at_start, samples) if prompts else Result({})
        of_text = self._on_documents(documents, with_text=at_start is None) if documents else Result({})
        records = of_prompts.row_records + of_text.row_records
        return Result(of_prompts.metrics | of_text.metrics, of_prompts.samples, row_records=records)

    def _on_documents(self, rows: Rows, with_text: bool) -> Result:
        method = self.method
        result = Likelihood(method.config, method.models, method.sampler, method.rewards, None).evaluate(rows)

        def named(metrics: Metrics) -> Metrics:
            return as_held_out({name.removesuffix("loss") + "text/loss": value for name, value in metrics.items()})

        records = [
            {"prompt_id": f"{prompt_hash:x}", **(row.description() | {"answers": []} if with_text else _places(row))}
            | {"figures": named(result.by_row[row.index].metrics)}
            for row, prompt_hash in zip(rows, rows.index["prompt_hash"], strict=True)
        ]
        return Result(named(result.metrics), row_records=records)

    def _on_prompts(self, rows: Rows, at_start: AtStart | None, samples: int) -> Result:
        method, config = self.method, self.method.config
        own = method.evaluate(rows, samples) if rows.have_answers or config.spec.samples_responses else Result({})
        answers = config.eval_rewards or self.answers_all
        written = generated.evaluate(method, self.eval_rewards, rows, at_start) if answers else Result({})
        measured = (own, written, media_check.evaluate(method, self.eval_rewards, rows, (own, written)))

        records = []
        for row, prompt_hash in zip(rows, rows.index["prompt_hash"], strict=True):
            results = [result.by_row.get(row.index, RowResult({})) for result in measured]
            asked, prompt_id = question_of(config, method.models.renderer, row, prompt_hash)
            if method.harness is not None and method.harness.has_environment:  # its reset may make any row a new task
                prompt_id = digest(prompt_id, column_values.to_json(row.example.columns))
            record = {"prompt_id": prompt_id, **(_description(config, asked) if at_start is None else _places(row))}
            values: Metrics = {}
            for result, of_all_rows in zip(results, measured, strict=True):
                record |= result.details
                values |= with_corpus_rates(result.metrics, of_all_rows.metrics)
            records.append(record | {"figures": as_held_out(values)})
        metrics = {name: value for result in measured for name, value in with_corpus_rates(result.metrics).items()}
        return Result(as_held_out(metrics), own.samples, row_records=records)

    def run_for_choice(self, rows: Rows, at_start: AtStart | None) -> Result:
        """As `run`, on the rows that choose the best step. Their metrics and records are marked as such."""
        result = self.run(rows, at_start)
        metrics = {as_choice(key): value for key, value in result.metrics.items()}
        return Result(metrics, row_records=[record | {CHOOSES: True} for record in result.row_records])


def as_held_out(metrics: Metrics) -> Metrics:
    return {f"eval/{name}": value for name, value in metrics.items()}


def _description(config: Config, row: Row) -> RowRecord:
    example = row.example
    record = row.description() | {"answers": [candidate.text for candidate in example.candidates]}
    if example.labels is not None:
        record["labels"] = example.labels
    expected = _expected(config, row)
    return record if expected is None else record | {"expected": expected}


def _places(row: Row) -> RowRecord:
    """The row's text is in the first evaluation's record. Its files may have moved since."""
    on_disk = {kind: files for kind, files in row.example.media.items() if all(file.path for file in files)}
    return {"place": row.place} | {f"{kind}s": [*map(path_for_logs, files)] for kind, files in on_disk.items()}


def _expected(config: Config, row: Row) -> str | None:
    """Return what a reward compares answers with, or else the row's own best answer."""
    example = row.example
    for reward in config.eval_rewards + config.rewards:
        value: Any = lookup(example.columns, reward.column) if hasattr(reward, "column") else None
        if value is not None:
            return ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    for column in (*ROLES["completion"], *TRANSCRIPTS) if not example.candidates else ():  # an online method's rows
        if isinstance(value := lookup(example.columns, column), str):
            return value
    is_good = example.labels is None or example.labels[0]
    return example.candidates[0].text if example.candidates and is_good else None
