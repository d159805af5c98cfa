"""How a sweep's run does on each of its objectives, on held-out rows. Higher is better in all of them.

They are its `eval_rewards`, or else MODPO's own. Of those, a reward is judged on a sample for each prompt. The data's
preference and a `column` reward cannot score new samples, so they are judged on the pairs: by how far, in nats, tuning
moved the log-odds toward the answer that they favour.
"""

from typing import Any

import torch
from torch import Tensor

from forktune.data.loader import in_order
from forktune.data.row import Row
from forktune.engine.commands.model_or_run import ModelOrRun
from forktune.engine.config import Config, RewardSettings
from forktune.engine.config.reward_schema import labels_of
from forktune.engine.distributed.micro_batches import score_forks
from forktune.engine.distributed.run_models import Models
from forktune.engine.inputs import choosing_rows
from forktune.engine.inputs.splits import rows_to_evaluate
from forktune.engine.loading.user_code import load_user_code
from forktune.engine.methods.items import Item, Pairs, sum_by_candidate
from forktune.engine.metrics.definitions import scale_of
from forktune.engine.rewards import RewardInput, Rewards
from forktune.engine.rollouts.source import RolloutSource, Sampling
from forktune.engine.rollouts.trajectory import Trajectory, trajectories_of
from forktune.engine.store.folder import RunFolder
from forktune.engine.store.saved_step import SavedStep


def objectives_of(folder: RunFolder, config: Config, max_new_tokens: int) -> dict[str, float]:
    """Return the run's place on the front's axes, or nothing if there are not two."""
    metrics = folder.summary["eval_after"]
    generated = {
        f"generated/{label}": scale_of(reward, config) * metrics[f"eval/generated/{label}"]
        for reward, label in zip(config.eval_rewards, labels_of(config.eval_rewards), strict=True)
        if f"eval/generated/{label}" in metrics
    }
    if len(generated) > 1:
        return generated
    return judge_modpo(folder, config, max_new_tokens) | generated if config.spec.has_margins else {}


def judge_modpo(folder: RunFolder, config: Config, max_new_tokens: int) -> dict[str, float]:
    """The result is kept in the run's folder, with the samples, so that a resumed sweep does not judge it again."""
    asked = {"steps": folder.summary["steps"], "max_new_tokens": max_new_tokens}
    saved = folder.read("objectives.json")
    if all(saved.get(key) == value for key, value in asked.items()):
        return saved["objectives"]

    run = ModelOrRun(SavedStep(folder, folder.final_step or 0, is_final=True), config, config.data.max_length)
    rows, _ = rows_to_evaluate(folder, config, run.renderer)
    rows, _ = choosing_rows.without_choosing_rows(folder, run.renderer, rows)
    rows = rows.with_prompts
    if not rows.have_answers:
        return {}
    models = run.load("tuned", rows, with_reference=True, rewards=list(config.all_rewards.values()))
    rewards, _ = run.rewards(models, load_user_code(config))
    of_samples = rewards.only([index for index, reward in enumerate(config.rewards) if reward.type != "column"])
    sampling = Sampling(config.seed, max_new_tokens, temperature=1.0)
    source = RolloutSource(in_order(rows, config.train.batch_size), models, run.sampler(models), sampling, of_samples)

    scores: list[list[float]] = []  # [rows, objectives]
    samples = []
    for groups in models.each_batch(source, "judging the objectives", len(rows)):
        sampled = trajectories_of(groups)
        samples += [one.prompt.row.sample_record("eval", one.text) for one in sampled]
        local = [one for one in sampled if one.prompt.is_local]
        scores += models.processes.all_gather(_objective_scores(config.rewards, rewards, models, local))

    names = ["preference", *rewards.labels]
    means = torch.tensor(scores, dtype=torch.float64).nanmean(0).nan_to_num()  # a reward may give some rows no score
    objectives = dict(zip(names, means.tolist(), strict=True))
    if run.processes.is_main:
        folder.write("objectives.json", {**asked, "objectives": objectives, "samples": samples})
    return objectives


def _objective_scores(
    listed: list[RewardSettings], rewards: Rewards, models: Models, sampled: list[Trajectory]
) -> list[list[float]]:
    """Return [rows, objectives]. A trajectory has the scores of all but the `column` rewards."""
    rows = [one.prompt.row for one in sampled]
    shift = _shift_toward_chosen(models, rows)
    of_samples = zip(*(one.rewards.tolist() for one in sampled), strict=True)
    columns = [shift]
    for index, settings in enumerate(listed):
        if settings.type == "column":
            given = torch.tensor(rewards.score_one(index, [RewardInput.given_in(row) for row in rows]))
            chosen, rejected = (settings.scale * given.view(-1, 2)).unbind(1)
            columns.append(shift * (chosen - rejected).sign())
        else:
            columns.append(settings.scale * torch.tensor(next(of_samples, ())))
    return torch.stack(columns, dim=1).tolist()


def _shift_toward_chosen(models: Models, rows: list[Row]) -> Tensor:
    """Return the chosen answer's log-ratio to the reference, minus the rejected one's, [rows]."""
    assert models.reference is not None
    items = [Item(row, models.renderer.forks(row)) for row in rows]
    forks = [fork for item in items for fork in item.forks]
    per_fork = score_forks(models.batcher, models.policy, forks)
    tuned = [logprob for scores in per_fork for logprob in scores.logprobs.sum(-1).tolist()]
    reference = [logprob for logprobs in models.reference.sequence_logprobs(items) for logprob in logprobs]
    log_ratios = sum_by_candidate(items, torch.tensor(tuned) - torch.tensor(reference))
    pairs = Pairs(items, log_ratios.device)
    return pairs.mean_by_row(log_ratios[pairs.chosen] - log_ratios[pairs.rejected])


def mark_non_dominated(runs: list[dict[str, Any]]) -> None:
    """A run is dominated when another is at least as good in every objective, and better in one."""

    def beats(one: dict[str, float], other: dict[str, float]) -> bool:
        return one != other and one.keys() == other.keys() and all(one[name] >= other[name] for name in one)

    judged = [run for run in runs if "objectives" in run]
    for run in judged:
        run["non_dominated"] = not any(beats(other["objectives"], run["objectives"]) for other in judged)
