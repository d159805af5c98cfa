"""What a verdict may claim: nothing from noise or from a negligible change, and only what was measured."""

from pathlib import Path

import numpy as np
import pytest

from forktune import load_config
from forktune.engine.cli import main as forktune
from forktune.engine.metrics.changes import paired_changes
from forktune.engine.metrics.findings import findings
from forktune.engine.reports.rows import most_changed
from forktune.engine.store.best_step import BestStep
from tests import support
from tests.support import LORA, pairs, read_json, read_jsonl

TRIALS = 400
WER = {"type": "python", "function": "wer.py:wer"}


def config_of(**keys):
    return load_config({"model": {"name": "any"}, **keys})


def records(**columns):
    """Each keyword is a metric, with __ for /, and has a value for each prompt."""
    names = [f"eval/{name.replace('__', '/')}" for name in columns]
    rows = enumerate(zip(*columns.values(), strict=True))
    return [
        {"prompt_id": n, "prompt": "?", "response": "", "figures": dict(zip(names, row, strict=True))}
        for n, row in rows
    ]


def times_better(prompts, figures, keep_best, shift=0.0, trials=TRIALS):
    """Every score of every step is drawn alike. With `keep_best`, ten steps compete on half of the prompts."""
    labels = [f"r{n}" for n in range(figures)]
    rewards = [{"type": "length", "label": label} for label in labels]
    config = config_of(eval_rewards=rewards, train={"keep_best": "generated/r0" if keep_best else None})
    random = np.random.default_rng(0)
    count = 0
    for _ in range(trials):
        scores = random.normal(size=(11, figures, prompts))  # [steps, metrics, prompts]
        scores[1:, 0] += shift
        best = BestStep(config)
        if keep_best:
            choosing, scores = np.split(scores, 2, axis=2)
            for step in range(1, 11):
                best.note(
                    step, {"choice/generated/r0": choosing[step, 0].mean(), "eval/generated/r0": scores[step, 0].mean()}
                )
        start, tuned = (
            records(**{f"generated__{label}": own for label, own in zip(labels, scores[step], strict=True)})
            for step in (0, best.step or 10)
        )
        count += findings(config, paired_changes(config, start, tuned))[0].kind == "better"
    return count


@pytest.mark.parametrize("keep_best", [False, True])
@pytest.mark.parametrize(("prompts", "figures"), [(100, 1), (24, 3)])
def test_noise_is_called_better_in_at_most_one_of_twenty_trials(prompts, figures, keep_best):
    count = times_better(prompts, figures, keep_best)
    print(f"{prompts} prompts, {figures} metric(s), keep_best={keep_best}: better in {count} of {TRIALS}")
    assert count <= TRIALS / 20


def test_a_real_gain_is_still_found_among_several_figures():
    assert times_better(100, 4, keep_best=True, shift=1.0, trials=20) >= 18


@pytest.mark.parametrize(
    ("figure", "start", "change", "verdict"),
    [
        ("loss", 10.8, -0.01, "noise"),
        ("loss", 10.8, -0.1, "better"),
        ("loss", 0.5, 0.01, "worse"),
        ("loss", 0.006, -0.004, "better"),
        ("loss", 0, 1e-6, "noise"),
        ("generated__length", 1e-4, 1e-4, "better"),
        ("generated__length", np.arange(40.0), 1e-3, "noise"),
    ],
)
def test_a_change_that_is_too_small_to_matter_is_none(figure, start, change, verdict):
    config = config_of(method="sft", eval_rewards=[{"type": "length"}])
    old = np.zeros(40) + start
    changes = paired_changes(config, records(**{figure: old}), records(**{figure: old + change}))
    assert [one.verdict for one in changes.values()] == [verdict]
    assert ("too little to matter" in findings(config, changes)[1].text) == (verdict == "noise")


@pytest.mark.parametrize("method", ["dpo", "kto"])
def test_an_unchanged_model_is_not_better_and_no_model_is_without_eval_rewards(train, capsys, method):
    rows = [{"prompt": f"Scene {n}", "chosen": "dog", "rejected": "cat"} for n in range(24)]
    settings = ["llama", f"method={method}", LORA, "data.eval=0.7", "train.steps=1", "train.eval_samples=0"]
    unchanged = train(*settings, "train.learning_rate=1e-6", rows=rows).summary["eval_changes"]
    assert unchanged["eval/rewards/accuracies"]["low"] > 0
    assert {change["verdict"] for change in unchanged.values()} == {"noise"}
    assert "the rewards behind it moved too little to matter" in capsys.readouterr().out
    train(*settings, rows=rows)
    said = capsys.readouterr().out
    assert "On the held-out rows, the reward accuracy rose." in said


@pytest.mark.parametrize(
    ("trained", "evaluated", "kind", "assumption"),
    [
        (WER | {"scale": -1}, WER | {"function": "./wer.py:wer", "label": "wer"}, "better", "Lower counts as better"),
        (WER | {"scale": -1}, WER | {"scale": 2}, "worse", "Higher counts as better"),
        ({"type": "length", "scale": -1}, WER, "worse", "Higher counts as better; if lower is, give it scale: -1."),
        ({"type": "length"}, WER | {"scale": -1}, "better", "Lower counts as better"),
    ],
)
def test_a_falling_error_is_judged_by_its_scale_and_the_verdict_says_so(trained, evaluated, kind, assumption):
    config = config_of(method="dapo", rewards=[trained], eval_rewards=[evaluated])
    start, tuned = records(generated__wer=[3.0] * 8), records(generated__wer=[0.125] * 8)
    verdict, of_figure, *_ = findings(config, paired_changes(config, start, tuned))
    assert verdict.kind == kind and assumption in of_figure.text
    assert bool(most_changed(config, start, tuned).better) == (kind == "better")


def test_a_reward_that_was_edited_during_the_run_gives_no_verdict_until_evaluate(train, capsys):
    code = "def mine(responses):\n    return [{}] * len(responses)\n"
    scored = ["eval_rewards=[{type: python, function: 'mine.py:mine'}]", "train.eval_max_new_tokens=1"]
    for steps, score in ((1, 0), (2, 100), (3, 100)):
        support.write_text("mine.py", code.format(score))
        capsys.readouterr()
        summary = train("llama", *scored, "data.eval=0.5", f"train.steps={steps}", "output_dir=out").summary
    assert summary["eval_changes"] == {} and "no verdict, as mine.py changed" in capsys.readouterr().out
    assert forktune(["evaluate", "out"]) == 0
    assert read_json("out/evaluation.json")["changes"]["eval/generated/mine"]["change"] == 0


def test_evaluate_overwrites_nothing_and_gives_no_verdict_on_trained_rows(train, capsys):
    train("llama", LORA, "output_dir=out")
    scored = ["evaluate", "out", "eval_rewards=[{type: length}]", "train.eval_max_new_tokens=1"]
    first, second = (support.write_jsonl(f"{count}.jsonl", pairs(count=8 + count)[8:]) for count in (1, 2))
    support.write_text("out/evaluation-2.jsonl", "mine")
    assert forktune([*scored, f"data.eval={first}"]) == forktune([*scored, f"data.eval={second}"]) == 0
    assert [read_json(f"out/evaluation{number}.json")["rows"] for number in ("", "-3")] == [1, 2]
    assert Path("out/evaluation-2.jsonl").read_text() == "mine" and len(read_jsonl("out/evaluation-3.jsonl")) == 2
    assert forktune(["report", "out"]) == 0 and "evaluate found on 2.jsonl" in Path("out/report.html").read_text()

    capsys.readouterr()
    on_trained = [*scored, "data.eval=run0.jsonl", "--include-trained", "--out"]
    assert forktune([*on_trained, "new/mine.json"]) == 0 and len(read_jsonl("new/mine.jsonl")) == 8
    assert read_json("new/mine.json")["changes"] == {}
    assert capsys.readouterr().out.splitlines()[-1].startswith("There is no verdict, as 8 of the rows were trained on")
    for taken in ("new/mine.json", "1.json", "other.jsonl"):
        assert forktune([*on_trained, taken]) == 2
    assert "--out new/mine-2.json" in capsys.readouterr().err


def test_a_change_that_every_prompt_shares_is_not_written_as_a_range():
    config = config_of(eval_rewards=[{"type": "length"}])
    changes = paired_changes(config, records(generated__length=[1.0] * 9), records(generated__length=[3.0] * 9))
    assert "(95% interval of the change: +2 on every prompt)" in findings(config, changes)[1].text


def test_the_answers_that_an_online_run_shows_are_called_sampled(train, capsys):
    run = train("llama", *support.PPO, "data.eval=0.5")
    assert "tuned, sampled" in capsys.readouterr().out
    assert "These are sampled as in training" in (run.path / "report.html").read_text(encoding="utf-8")
