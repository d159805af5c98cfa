"""The check that a gain needs the media: held-out prompts are answered again, each with another row's.

The rewards are not told. They score these answers against the row's own columns and media, so a model that looks and
listens should now do badly. One that has only learned the form of an answer, or the commonest one, does as well.
"""

import collections
import dataclasses
import statistics
from collections.abc import Iterator, Sequence

from forktune.data.errors import BadRow, SkipRow
from forktune.data.fork import Fork
from forktune.data.loader import RowBatch, in_order
from forktune.data.randomness import random_stream
from forktune.data.row import Row
from forktune.data.rows import Rows
from forktune.engine.evaluation.generated import sampling_of
from forktune.engine.methods.base import Method, Result, RowResult
from forktune.engine.methods.other_media import partner
from forktune.engine.metrics.definitions import MEDIA_GAP, OTHER_MEDIA, Metrics, mean_by_name
from forktune.engine.rewards import Rewards
from forktune.engine.rollouts.source import RolloutSource, Sampling, prompts_per_batch
from forktune.engine.rollouts.trajectory import Group


def evaluate(method: Method, eval_rewards: Rewards, rows: Rows, with_own_media: Sequence[Result]) -> Result:
    config = method.config
    if config.spec.head == "reward" or not rows.index["has_media"].any():
        return Result({})
    scores: dict[int, Metrics] = collections.defaultdict(dict)
    if config.eval_rewards:
        for (answer,) in _groups(method, rows, eval_rewards, sampling_of(config, config.train.eval_temperature)):
            for label, score in answer.rewards_by(eval_rewards.labels).items():
                if score is not None:
                    scores[answer.prompt.row.index][f"generated/{label}"] = score
    if config.spec.needs_rewards:
        for group in _groups(method, rows, method.rewards, method.sampling):
            if totals := [one.total_reward for one in group.succeeded if one.has_reward]:
                scores[group.prompt.row.index]["reward/mean"] = statistics.fmean(totals)

    by_row = {index: _beside_own(other, with_own_media, index) for index, other in scores.items()}
    means = mean_by_name(by_row.values())
    return Result(means, by_row={index: RowResult(metrics) for index, metrics in by_row.items()})


def _beside_own(other: Metrics, with_own_media: Sequence[Result], index: int) -> Metrics:
    metrics = {OTHER_MEDIA + name: score for name, score in other.items()}
    for result in with_own_media:
        own = result.by_row[index].metrics if index in result.by_row else {}
        metrics |= {MEDIA_GAP + name: own[name] - score for name, score in other.items() if name in own}
    return metrics


def _groups(method: Method, rows: Rows, rewards: Rewards, sampling: Sampling) -> Iterator[Group]:
    """Yield one for each row that has a partner, on every rank."""
    models = method.models
    position_of = {int(index): position for position, index in enumerate(rows.index["identity"])}

    def batches() -> Iterator[RowBatch]:
        size = prompts_per_batch(rows, models.processes, sampling.samples_per_prompt, method.harness is not None)
        for batch in in_order(rows, size):
            if swapped := [*filter(None, (_swapped(method, row, rows) for row in batch.rows))]:
                yield batch._replace(rows=swapped)

    def as_it_was(row: Row) -> Row:
        own = rows[position_of[row.index]].example.media  # after which come any that an environment's reset has added
        media = {kind: own.get(kind, []) + files[len(own.get(kind, [])) :] for kind, files in row.example.media.items()}
        return row.with_example(media=media)

    source = RolloutSource(
        batches(), models, method.sampler, sampling, rewards, method.harness, row_for_rewards=as_it_was
    )
    for groups in models.each_batch(source, "answering with other rows' media", len(rows)):
        yield from groups


def _swapped(method: Method, row: Row, among: Rows) -> Row | None:
    """The other media may take more tokens or fewer, so the prompt is rendered again."""
    renderer = method.models.renderer
    other = partner(row, among, random_stream(method.config.seed, "partner", row.index))
    if other is None:
        return None
    swapped = row.with_example(media=other.example.media)
    try:
        prompt = renderer.first_prompt(swapped.example).prompt
    except (BadRow, SkipRow):
        return None
    if len(prompt) >= renderer.max_length:
        return None
    return renderer.last_question(dataclasses.replace(swapped, forks=[Fork(prompt, [])]))
