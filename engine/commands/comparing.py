"""What `compare` does, and `evaluate` for a plain model: each model in turn on the same rows, with no reference."""

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from forktune.data.errors import InputError
from forktune.data.example import Need
from forktune.data.log import log
from forktune.data.rows import Rows
from forktune.data.storage import atomic_new
from forktune.engine import console
from forktune.engine.commands.entrants import ComparedModel
from forktune.engine.commands.model_or_run import ModelOrRun
from forktune.engine.config import Config
from forktune.engine.evaluation.evaluator import Evaluator
from forktune.engine.evaluation.win_rate import add_win_rate
from forktune.engine.inputs import choosing_rows, trained_rows
from forktune.engine.inputs.compared_rows import untrained_rows
from forktune.engine.loading.components import for_evaluation, reward_context
from forktune.engine.loading.user_code import UserCode, load_user_code
from forktune.engine.methods.base import Result, build_method
from forktune.engine.methods.likelihood import Likelihood
from forktune.engine.metrics.changes import RowRecord
from forktune.engine.metrics.comparison import Entry, compare
from forktune.engine.metrics.findings import Finding
from forktune.engine.reports import comparison as reports
from forktune.engine.rewards import build_rewards
from forktune.engine.rewards.combined import NO_REWARDS
from forktune.engine.rewards.judge import Judge
from forktune.engine.store import evaluation_files, provenance
from forktune.engine.store.folder import RunFolder
from forktune.engine.store.opening import explaining_damage

_ANSWERED_WITHOUT_REWARDS = 24  # rows, for the report
_FOR_EACH_TOKEN = ("eval/loss", "eval/text/loss", "eval/generation/length")
_OTHER_TOKENIZERS = "Their tokenizers differ, so the losses and lengths, which go by tokens, are left out."


def compare_models(entrants: Sequence[ComparedModel], config: Config, out: Path) -> None:
    models = [_opened(entrant, config) for entrant in entrants]
    rows = _same_rows(entrants, models, config)
    user_code = load_user_code(models[0].config)
    out.parent.mkdir(parents=True, exist_ok=True)  # now, so that a bad place costs no work
    entries: list[Entry] = []
    for entrant, model, own_rows in zip(entrants, models, rows, strict=True):
        result = _scored(entrant, model, own_rows, user_code, entries[0].records if entries else None)
        entries.append(Entry(entrant.name, result.row_records))

    share_tokens = all(one.renderer.tokenizer.get_vocab() == models[0].renderer.tokenizer.get_vocab() for one in models)

    def is_comparable(key: str) -> bool:
        if models[0].config.spec.head == "reward":  # each has a scale of its own
            return key == "eval/rewards/accuracies"
        return share_tokens or key not in _FOR_EACH_TOKEN

    comparison = compare(config, entries, is_comparable)
    comparison.findings.extend([] if share_tokens else [Finding("note", _OTHER_TOKENIZERS)])
    for entrant in entrants:
        if entrant.saved is None and provenance.is_export(Path(entrant.name)):
            note = (
                f"{entrant.name} is an export, so rows that it trained on may be among these. Name its run to be sure."
            )
            comparison.findings.append(Finding("warning", note))
    reports.print_comparison(config, comparison)
    if not models[0].processes.is_main:
        return
    runs = {one.name: one.saved.folder for one in entrants if one.saved is not None and not one.is_start}
    with atomic_new(out) as draft:
        draft.mkdir(exist_ok=True)
        folder = RunFolder(draft)
        folder.write(reports.FILE, {"data": rows[0].name} | comparison.to_json())
        folder.write_records("comparison.jsonl", ({"model": name} | one for name, own in entries for one in own))
        subtitle = f"{len(entries)} models on {len(comparison.rows)} held-out rows of {rows[0].name}"
        reports.write_report(draft, config, comparison, runs, title=out.resolve().name, subtitle=subtitle)
    log.info(f"Done. Open {out / 'report.html'} to compare them.")


def evaluate_model(entrant: ComparedModel, config: Config, out: Path) -> None:
    model = _opened(entrant, config)
    (rows,) = _same_rows([entrant], [model], config)
    out.parent.mkdir(parents=True, exist_ok=True)
    result = _scored(entrant, model, rows, load_user_code(model.config))
    console.print_table(("held out", entrant.name), list(result.metrics.items()))
    if model.processes.is_main:
        content = {"model": entrant.name, "data": rows.name, "rows": len(rows), "metrics": result.metrics}
        evaluation_files.write(out, content, result.row_records)


def _opened(entrant: ComparedModel, shared: Config) -> ModelOrRun:
    is_reward_model = entrant.config.spec.head == "reward" and not entrant.is_start
    # SFT's models have no head and no reference, and it reads documents.
    method = {"method": "reward", "eval_rewards": []} if is_reward_model else {"method": "sft"}
    config = shared.model_copy(update={"model": entrant.config.model, "teacher": None} | method)
    with explaining_damage(entrant.saved):
        return ModelOrRun(entrant.saved, config, shared.data.max_length)


def _same_rows(entrants: Sequence[ComparedModel], models: list[ModelOrRun], config: Config) -> list[Rows]:
    """Return, as each model tokenises them, the rows that all can read, and that none trained on or was chosen by."""
    heads = {model.config.spec.head for model in models}
    if len(heads) > 1:
        raise InputError("A reward model writes nothing, so it can be compared only with other reward models.")
    runs = [entrant.saved.folder for entrant in entrants if entrant.saved is not None and not entrant.is_start]
    needs: list[Need] = [config.spec.rows if runs else "pair", "completion", "prompt"]
    needs = ["pair"] if "reward" in heads else ["prompt"] if config.spec.samples_responses else needs
    trained = functools.reduce(np.union1d, map(trained_rows.of_run, runs), trained_rows.NONE)

    by_model = []
    for model in models:
        rows = untrained_rows(model.config, model.renderer, needs, trained, next(iter(runs), None))
        by_model.append(rows.where(~choosing_rows.among(model.folder, model.renderer, rows)) if model.folder else rows)
    places = [[row.place for row in rows] for rows in by_model]
    common = set(places[0]).intersection(*places)
    if not common:
        raise InputError(f"No row of {by_model[0].name} is held out for all of them. Give others with data.eval=FILE.")
    lines = [line for report in by_model[0].reports for line in report.lines()]
    log.info("\n".join([*lines, f"Scoring the {len(common)} rows that are held out, and that each model can read."]))
    return [rows.where(np.array([one in common for one in own])) for rows, own in zip(by_model, places, strict=True)]


def _scored(
    entrant: ComparedModel, model: ModelOrRun, rows: Rows, user_code: UserCode, first: list[RowRecord] | None = None
) -> Result:
    """With the `first` model's records, each judge also gives a win rate."""
    config = model.config
    if rows.with_prompts:
        user_code.check_columns(config.eval_rewards, rows)
        user_code.check_episodes(model.renderer, rows.with_prompts)
    with explaining_damage(entrant.saved):
        models = model.load("start" if entrant.is_start else "tuned", rows, rewards=config.eval_rewards)
    context = for_evaluation(reward_context(models, config.model, config.rollout), config)
    rewards = build_rewards(
        config.eval_rewards, context, user_code.reward_functions, (), user_code.environment_gives_rewards
    )
    answers_all = user_code.harness is not None or not rows.with_prompts.have_answers
    with contextlib.closing(model.sampler(models)) as sampler:
        parts = config, models, sampler, NO_REWARDS, None, user_code.harness
        method = build_method(*parts) if config.spec.head == "reward" else Likelihood(*parts)
        evaluator = Evaluator(method, rewards, answers_all)
        result = evaluator.run(rows, samples=0 if answers_all or rewards.labels else _ANSWERED_WITHOUT_REWARDS)
    by_place = {record["place"]: record for record in result.row_records}
    for sample in result.samples:
        by_place[sample["place"]]["response"] = sample["response"]
    for settings, label in zip(config.eval_rewards, rewards.labels, strict=False):
        if settings.type == "judge" and first is not None and model.processes.is_main:
            add_win_rate(Judge(settings, context), label, {row.place: row for row in rows}, first, result.row_records)
    return result
