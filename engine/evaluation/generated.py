"""`eval_rewards`: the scores of what the model writes for the held-out prompts.

A reward model writes nothing. It is judged by the answer that it picks among a few of the starting model's.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypedDict

from forktune.data import progress
from forktune.data.response_parser import ResponseParser
from forktune.data.row import Row
from forktune.data.rows import Rows
from forktune.engine.config import Config
from forktune.engine.distributed.accumulator import Metrics
from forktune.engine.distributed.micro_batches import score_forks
from forktune.engine.loading.models import ModelSet
from forktune.engine.methods.base import Result, RowResult, sources_of, with_sources
from forktune.engine.metrics.changes import RowRecord
from forktune.engine.rewards.base import ResponseGroup, sum_by_response

_CANDIDATES = 4


class ScoredAnswer(TypedDict):
    response: str
    figures: Metrics


def evaluate(config: Config, models: ModelSet, rows: Rows, at_start: Callable[[], list[RowRecord]] | None) -> Result:
    details: list[dict[str, Any]] = [{} for _ in range(len(rows))]
    if config.spec.head != "reward":
        answers = [group[0] for group in _scored_answers(config, models, rows, 1, config.train.eval_temperature)]
    elif at_start is None:
        candidates = list(_scored_answers(config, models, rows, _CANDIDATES, config.train.eval_temperature or 1.0))
        answers = list(_picks(config, models, rows, candidates))
        details = [{"candidates": group} for group in candidates]
    else:
        answers = list(_picks(config, models, rows, [record["candidates"] for record in at_start()]))

    by_row = {
        int(index): RowResult(answer["figures"], {"response": answer["response"], **more})
        for index, answer, more in zip(rows.index["identity"], answers, details, strict=True)
    }

    def means(part: Rows) -> Metrics:
        return _means([by_row[index].figures for index in part.index["identity"]], models.eval_rewards.labels)

    by_source = {label: means(part) for label, part in sources_of(rows).items()}
    return Result(with_sources(means(rows), by_source, rows), by_row=by_row)


def _scored_answers(
    config: Config, models: ModelSet, rows: Rows, count: int, temperature: float | None
) -> Iterator[list[ScoredAnswer]]:
    """Yield `count` for each row, on every rank."""
    generator = models.generator
    rewards = models.eval_rewards
    stop = config.rollout.stop
    with progress.task("answering the held-out prompts", len(rows)) as task:
        for whole_rows in rows.batches(generator.prompts_per_batch(rows, count)):
            batch = [models.renderer.last_question(row) for row in whole_rows]
            completions = generator.answers(batch, count, config.eval_answer_tokens, temperature, stop)
            groups = [
                ResponseGroup(row, [generator.text(one, stop) for one in own], [one.ids for one in own])
                for row, own in zip(batch, completions, strict=True)
            ]
            local = _local_indices(models, batch)
            local_scores = rewards.score([groups[index] for index in local]).view(-1, count, len(rewards.labels))
            scores = dict(models.cluster.all_gather(list(zip(local, local_scores.tolist(), strict=True))))
            models.end_batch()

            for index, group in enumerate(groups):
                scored = []
                for text, completion, values in zip(group.texts, completions[index], scores[index], strict=True):
                    named = zip(rewards.labels, values, strict=True)
                    figures = {f"generated/{label}": value for label, value in named if not math.isnan(value)}
                    figures["generation/length"] = len(completion.ids)
                    figures["generation/finished"] = float(completion.finish_reason != "length")
                    scored.append(ScoredAnswer(response=text, figures=figures))
                yield scored
            task.done += len(batch)


def _picks(
    config: Config, models: ModelSet, rows: Rows, candidates: list[list[ScoredAnswer]]
) -> Iterator[ScoredAnswer]:
    """Yield each row's candidate with the highest reward, or the first of several such."""
    parser = ResponseParser(models.renderer)
    remaining = iter(candidates)
    for batch in rows.batches(config.train.batch_size):
        groups = [next(remaining) for _ in batch]
        local = _local_indices(models, batch)
        examples = [
            batch[index].example.with_responses([parser.parse_or_quote(one["response"]) for one in groups[index]])
            for index in local
        ]
        forks = [models.renderer.render(example, is_sampled=True)[0] for example in examples]
        scores = score_forks(models.batcher, models.policy, [fork for own in forks for fork in own], are_samples=True)
        rewards = sum_by_response(forks, [one.rewards for one in scores])
        by_row = [rewards[start : start + _CANDIDATES] for start in range(0, len(rewards), _CANDIDATES)]
        best = [(index, own.index(max(own))) for index, own in zip(local, by_row, strict=True)]
        models.end_batch()
        yield from (groups[index][pick] for index, pick in sorted(models.cluster.all_gather(best)))


def _local_indices(models: ModelSet, batch: list[Row]) -> list[int]:
    return models.cluster.indices_for_rank([len(row.prompt_ids) for row in batch])


def _means(by_row: list[Metrics], labels: Iterable[str]) -> Metrics:
    means = {}
    for name in (*(f"generated/{label}" for label in labels), "generation/length", "generation/finished"):
        values = [figures[name] for figures in by_row if name in figures]
        if values:
            means[name] = statistics.fmean(values)
        if len(values) < len(by_row):
            means[f"unscored/{name}"] = 1 - len(values) / len(by_row)
    return means
