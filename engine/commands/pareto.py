"""How a MODPO run does on each of its objectives, on held-out rows. Higher is better in all of them.

A reward is judged on a sample for each prompt. The data's preference and a `column` reward cannot score new samples, so
they are judged on the pairs: by how far, in nats, tuning moved the log-odds toward the answer that they favour.
"""

import statistics
from typing import Any

import torch

from forktune.data.example import Row
from forktune.engine.commands.finished_run import FinishedRun
from forktune.engine.config import Config
from forktune.engine.rewards import Responses, Rewards
from forktune.engine.runs.folder import RunFolder
from forktune.engine.training.frozen_model import Frozen
from forktune.engine.training.inputs import held_out_rows
from forktune.engine.training.model_set import Session


def judge(folder: RunFolder, config: Config, max_new_tokens: int) -> dict[str, float]:
    """The result is kept in the run's folder, with the samples, so that a resumed sweep does not judge it again."""
    asked = {"steps": folder.read("summary.json")["steps"], "max_new_tokens": max_new_tokens}
    if (saved := folder.read("objectives.json")).items() >= asked.items():
        return saved["objectives"]
    run = FinishedRun(folder, config)
    rows, session = held_out_rows(config, run.encoder), run.session("tuned")
    rewards, reference = Rewards(session), session.reference()
    session.ready()
    session.choose_layouts(rows.representative())
    scores = [
        row
        for batch in rows.batches(config.train.batch_size)
        for row in _scores(session, rewards, reference, batch, max_new_tokens)
    ]
    objectives = dict(
        zip(["preference", *rewards.labels], map(statistics.fmean, zip(*scores, strict=True)), strict=True)
    )
    if run.cluster.is_main:
        folder.write("objectives.json", {**asked, "objectives": objectives, "samples": session.samples})
    return objectives


def _scores(
    session: Session, rewards: Rewards, reference: Frozen, rows: list[Row], max_new_tokens: int
) -> list[list[float]]:
    """Return [rows, 1 + rewards]."""
    answers = session.answer(rows, max_new_tokens, temperature=1.0)
    groups = [Responses(row, [session.response_text(ids)], [len(ids)]) for row, ids in zip(rows, answers, strict=True)]
    for group in groups:
        session.record(group.row, "eval", group.texts[0])
    mine = session.cluster.share([len(row.prompt_ids) for row in rows])
    forks = [session.encoder.fork(rows[index]) for index in mine]
    tuned = [scores.logps.sum(-1).tolist() for scores in session.passes.score(session.policy.scorer, forks)]
    ratios = (torch.tensor(tuned) - torch.tensor(reference.summed_logps([[fork] for fork in forks]))).view(-1, 2)
    columns = [shift := ratios[:, 0] - ratios[:, 1]]
    for index, settings in enumerate(session.config.rewards):
        if settings.type == "column":
            pairs = [Responses.given_in(rows[i]) for i in mine]
            given = settings.scale * torch.tensor(rewards.score_one(index, pairs)).view(-1, 2)
            columns.append(shift * (given[:, 0] - given[:, 1]).sign())
        else:
            columns.append(settings.scale * torch.tensor(rewards.score_one(index, [groups[i] for i in mine])))
    session.end_batch()
    return session.cluster.gather(torch.stack(columns, dim=1).tolist())


def mark_non_dominated(runs: list[dict[str, Any]]) -> None:
    """A run is dominated when another is at least as good in every objective, and better in one."""

    def beats(one: dict[str, float], other: dict[str, float]) -> bool:
        return one != other and one.keys() == other.keys() and all(one[name] >= other[name] for name in one)

    judged = [run for run in runs if "objectives" in run]
    for run in judged:
        run["non_dominated"] = not any(beats(other["objectives"], run["objectives"]) for other in judged)
