"""All the pairs of a row, from one fork, against the same pairs as separate rows."""

import pytest
import torch

from forktune.engine.cli import main as forktune
from forktune.models.scoring.scorer import ScoringModel
from tests import support
from tests.support import LORA, MODPO, SGD, close, ranked

ALL = "data.pairs=all"


def separate_pairs(row):
    return [
        {key: value for key, value in row.items() if key != "answers"}
        | {"chosen": better["answer"], "rejected": worse["answer"]}
        for better in row["answers"]
        for worse in row["answers"]
        if better["rank"] < worse["rank"]
    ]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", ("loss.sft_weight=0.5",)),
        ("llama", ("loss.name=ipo", "train.layout=padded", LORA)),
        ("llama", MODPO),
        ("llama", ("method=reward",)),
        ("llava", ("method=mdpo", "corruption.image=blank", LORA)),
    ],
    ids=str,
)
def test_two_steps_equal_those_on_separate_pairs_that_are_weighted_alike(steps, family, settings):
    rows = ranked(family, 3)  # with 5, 1 and 3 pairs
    weighted = [pair for row in rows for pair in separate_pairs(row) * (15 // len(separate_pairs(row)))]
    common = (family, *settings, *SGD, "train.epochs=2", "train.learning_rate=1e-3")
    found = steps(*common, ALL, "train.batch_size=3", "train.micro_batch_tokens=60", rows=rows)
    expected = steps(*common, "train.batch_size=45", "train.micro_batch_tokens=10000", rows=weighted)
    close(found.weights, expected.weights, 2e-6)
    for ours, of_pairs in zip(found.metrics, expected.metrics, strict=True):
        # An accuracy compares two numbers that are equal, up to rounding, before the first update.
        keys = [key for key in of_pairs if ours["step"] == 2 or "accuracies" not in key]
        assert [ours[key] for key in keys] == pytest.approx([of_pairs[key] for key in keys], rel=2e-4, abs=1e-4)
    assert found.metrics[0]["grad_norm"] > 0.01


def test_each_answer_is_scored_once_and_the_extremes_are_one_pair(train, capsys):
    rows = ranked(count=1)
    with support.counted(ScoringModel, "forward") as passes:
        train("llama", rows=rows)
    (fork,) = passes.call_args_list[-1].args[1]
    assert len(fork.answers) == 4
    best, *_, worst = sorted(rows[0]["answers"], key=lambda answer: answer["rank"])
    pair = {"prompt": rows[0]["prompt"], "chosen": best["answer"], "rejected": worst["answer"]}
    close(train("llama", "data.pairs=extremes", rows=rows).weights, train("llama", rows=[pair]).weights, 0)
    assert "1 have answers between their best and their worst" in capsys.readouterr().err


def test_held_out_figures_are_means_over_a_rows_pairs_and_then_over_rows(train, tiny, configure, capsys):
    rows = ranked(count=6)[3:]
    run = train("llama", ALL, "train.steps=1", rows=ranked(count=3), eval_data=rows)
    by_row = []
    for row in rows:
        forks = support.forks_of(run.final, separate_pairs(row))
        gains = 0.1 * (support.summed_logprobs(run.final, forks) - support.summed_logprobs(tiny("llama"), forks))
        by_row.append(-torch.nn.functional.logsigmoid(gains[:, 0] - gains[:, 1]).mean())
    close(run.summary["eval_after"]["eval/loss"], torch.stack(by_row).mean().item())
    assert forktune(["check", configure(rows=rows), ALL]) == 0 and "better than 3, " in capsys.readouterr().out
