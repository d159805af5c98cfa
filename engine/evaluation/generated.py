"""`eval_rewards`: the scores of what the model writes for the held-out prompts.

A reward model writes nothing. It is judged by the answer that it picks among a few of the starting model's.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from forktune.data.loader import DataLoader, in_order
from forktune.data.response_parser import ResponseParser
from forktune.data.rows import Rows
from forktune.engine.config import Config
from forktune.engine.distributed.micro_batches import score_forks
from forktune.engine.distributed.run_models import Models
from forktune.engine.methods.base import Method, Result, RowResult, sources_of, with_sources
from forktune.engine.metrics.changes import RowRecord
from forktune.engine.metrics.definitions import Metrics, mean_by_name
from forktune.engine.rewards import Rewards
from forktune.engine.rewards.base import sum_by_response
from forktune.engine.rollouts.source import RolloutSource, Sampling, prompts_per_batch
from forktune.engine.rollouts.trajectory import Trajectory

_CANDIDATES = 4


ScoredAnswer = dict[str, Any]  # a trajectory's description and its "figures". A run stores these.


def evaluate(method: Method, rewards: Rewards, rows: Rows, at_start: Callable[[], list[RowRecord]] | None) -> Result:
    config = method.config
    details: list[dict[str, Any]] = [{} for _ in range(len(rows))]
    if config.spec.head != "reward":
        answers = [group[0] for group in _scored_answers(method, rewards, rows, 1, config.train.eval_temperature)]
    else:
        if at_start is None:
            candidates = list(_scored_answers(method, rewards, rows, _CANDIDATES, config.train.eval_temperature or 1.0))
            details = [{"candidates": group} for group in candidates]
        else:
            candidates = [record["candidates"] for record in at_start()]
        texts = [[one["response"] for one in group] for group in candidates]
        scores = rewards_of_texts(method.models, rows, texts, config.train.batch_size)
        answers = [group[own.index(max(own))] for group, own in zip(candidates, scores, strict=True)]

    by_row = {
        int(index): RowResult(answer["figures"], {key: answer[key] for key in answer if key != "figures"} | more)
        for index, answer, more in zip(rows.index["identity"], answers, details, strict=True)
    }

    def means(part: Rows) -> Metrics:
        return _means([by_row[index].metrics for index in part.index["identity"]], rewards.labels)

    by_source = {label: means(part) for label, part in sources_of(rows).items()}
    return Result(with_sources(means(rows), by_source, rows), by_row=by_row)


def _scored_answers(
    method: Method, rewards: Rewards, rows: Rows, count: int, temperature: float | None
) -> Iterator[list[ScoredAnswer]]:
    """Yield `count` for each row, on every rank."""
    config, models = method.config, method.models
    batches = in_order(rows, prompts_per_batch(rows, models.processes, count, episodes=method.harness is not None))
    questions = (batch._replace(rows=[*map(models.renderer.last_question, batch.rows)]) for batch in batches)
    sampling = sampling_of(config, temperature, count)
    source = RolloutSource(questions, models, method.sampler, sampling, rewards, method.harness)
    for groups in models.each_batch(source, "answering the held-out prompts", len(rows)):
        for group in groups:
            yield [_scored(trajectory, rewards.labels) for trajectory in group]


def sampling_of(config: Config, temperature: float | None, count: int = 1) -> Sampling:
    return Sampling(config.seed, config.eval_answer_tokens, temperature, count, config.rollout.stop)


def _scored(trajectory: Trajectory, labels: list[str]) -> ScoredAnswer:
    scores = trajectory.rewards_by(labels)
    metrics: Metrics = {f"generated/{label}": score for label, score in scores.items() if score is not None}
    metrics |= {f"generated/{name}": part for name, part in trajectory.reward_parts.items()}
    if trajectory.failure is None:
        metrics |= {"generation/length": len(trajectory), "generation/finished": float(not trajectory.is_truncated)}
    return trajectory.description() | {"figures": metrics}


def rewards_of_texts(models: Models, rows: Rows, texts: list[list[str]], batch_size: int) -> list[list[float]]:
    """Return a reward model's score for each of each row's sampled texts, on every rank."""
    parser = ResponseParser(models.renderer)
    rewards: dict[int, list[float]] = {}
    loader = DataLoader(in_order(rows, batch_size), lambda batch: batch.rows)
    for batch in models.each_batch(loader, "scoring the answers", len(rows)):
        indices = models.processes.indices_for_rank([len(row.prompt_ids) for row in batch])
        local = {len(rewards) + index: batch[index] for index in indices}  # by their positions among all the rows
        examples = [row.example.with_responses([*map(parser.parse_or_quote, texts[at])]) for at, row in local.items()]
        forks = [models.renderer.render(example, is_sampled=True)[0] for example in examples]
        scores = score_forks(models.batcher, models.policy, [fork for own in forks for fork in own], are_samples=True)
        values = iter(sum_by_response(forks, [one.rewards for one in scores]))
        rewards.update(models.processes.all_gather([(at, [next(values) for _ in texts[at]]) for at in local]))
    return [rewards[position] for position in range(len(rows))]


def _means(by_row: list[Metrics], labels: Iterable[str]) -> Metrics:
    means = mean_by_name(by_row)
    ordered = {}
    for name in (*(f"generated/{label}" for label in labels), "generation/length", "generation/finished"):
        if scored := sum(name in metrics for metrics in by_row):
            ordered[name] = means[name]
        if scored < len(by_row):
            ordered[f"unscored/{name}"] = 1 - scored / len(by_row)
    return ordered | means  # the rewards' named parts come last
