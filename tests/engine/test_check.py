"""`check` refuses what `train` would, its metrics are true, and the advice on a wrong key works."""

import re
import shutil
from pathlib import Path

import pytest
import transformers

from forktune import InputError, load_config
from forktune.engine.cli import main as forktune
from forktune.engine.evaluation.expected import metric_names
from forktune.engine.inputs.splits import load_inputs
from forktune.engine.loading.user_code import load_user_code
from tests import support
from tests.support import GRPO, LORA, MODPO, PPO, bot, pairs, user


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.log_with=[mlflow]"], "mlflow is not installed"),
        (["model.reference=./other"], "another vocabulary"),
        (["data.eval=0.5", "train.keep_best=eval/generated/match"], "no metric eval/generated/match"),
        (["data.eval=0.5", "method=sft", "train.keep_best=rewards/accuracies"], "no metric eval/rewards/accuracies"),
        (["data.eval=0.5", "train.keep_best=eval/loss", "data.train={path: run0.jsonl, limit: 2}"], "Hold out more"),
        (["train.learning_rate=2e4"], "Did you mean 2e-4?"),
        (["output_dir=run0.jsonl"], "is a file"),
        ([*PPO, "rewards=[{type: classifier, name: ./classifier, target: glad}]"], "needs target"),
        ([*PPO, "rewards=[{type: implicit, name: ./llama, reference: ./other}]"], "another vocabulary"),
        ([*PPO, "rewards=[{type: clip, name: ./clip}]"], "needs the row's image"),
    ],
    ids=str,
)
def test_check_refuses_what_train_refuses(configure, tiny, capsys, monkeypatch, overrides, message):
    monkeypatch.setattr("forktune.engine.distributed.process_group.get_available_trackers", list)
    for name in ("classifier", "clip", "llama"):
        Path(name).symlink_to(tiny(name))
    shutil.copytree(tiny("llama"), "other")
    tokenizer = transformers.AutoTokenizer.from_pretrained("other")
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained("other")
    file = configure()
    for command in ("check", "train"):
        assert forktune([command, file, *overrides]) == 2 and message in capsys.readouterr().err, command


def test_check_refuses_a_folder_that_train_would_not_go_on_with(train, capsys):
    train("llama", "train.steps=2")

    def refusal(*overrides):
        assert forktune(["check", "run0.yaml", *overrides]) == 2
        return capsys.readouterr().err

    assert forktune(["check", "run0.yaml", "train.steps=3"]) == 0
    assert "finished after 2 steps" in refusal("train.steps=2") and "past the 1 asked for" in refusal("train.steps=1")
    assert "its files differ" in refusal("train.steps=3", "model.name=runs/run0/final")
    support.write_jsonl("run0.jsonl", pairs()[1:])
    assert "training data had other content" in refusal("train.steps=3")


@pytest.mark.parametrize(
    "case",
    [
        ("llama", "method=sft", "eval_rewards=[{type: length}]", "train.eval_max_new_tokens=1"),
        ("llava", "method=mdpo", "loss.sft_weight=1"),
        ("llama", *MODPO),
        ("llama", "method=kto"),
        ("llama", "method=reward"),
        ("llama", *PPO),
        ("llama", *GRPO),
    ],
    ids=str,
)
def test_the_metrics_that_check_expects_are_those_that_a_run_measures(train, case):
    sources = [support.write_jsonl(f"{n}.jsonl", pairs(case[0], 16)[n : n + 4]) for n in (8, 12)]
    trained = train(*case, LORA, "train.steps=1", "data.eval=[{}, {}]".format(*sources))
    config = load_config(trained.path / "config.yaml")
    expected = metric_names(config, load_user_code(config).loss, load_inputs(config).held_out)
    assert set(expected) == set(trained.summary["eval_before"])


def test_lengths_are_those_of_the_rows_before_they_are_cut(configure, capsys):
    rows = [{"messages": [user(f"{n}?"), bot("x" * 10 * n), user("And?"), bot("y" * n)]} for n in range(1, 9)]
    command = ["check", configure(rows=rows), "method=sft"]

    def lengths(*overrides):
        assert forktune([*command, *overrides]) == 0
        shown = capsys.readouterr().out
        return re.search(r"tokens, uncut.*of the rows whole", shown, re.S)[0], "cut at max_length" in shown

    whole, _ = lengths()
    assert lengths("data.max_length=32") == (whole, True)
    suggested = int(re.search(r"max_length: (\d+), which holds 100.0%", whole)[1])
    assert [lengths(f"data.max_length={limit}")[1] for limit in (suggested, suggested - 1)] == [False, True]


def test_a_high_rate_and_a_pass_that_cannot_fit_are_not_passed_in_silence(configure, capsys):
    def warnings(*overrides):
        assert forktune(["check", file, *overrides]) == 0
        return [line for line in capsys.readouterr().err.splitlines() if line.startswith("Warning")]

    file = configure()
    huge_pass = "train.micro_batch_tokens=10000000000"
    assert warnings(huge_pass) == []  # a step of four rows cannot fill it
    for where in ([], ["--devices", "2"]):
        (warning,) = warnings(huge_pass, "train.batch_size=1000000000", *where)
        assert "Lower train.micro_batch_tokens" in warning
    (warning,) = warnings("train.learning_rate=0.2")
    assert "train.learning_rate is 0.2" in warning


@pytest.mark.parametrize(
    ("method", "mistake", "advice", "mended"),
    [
        ("grpo", "rollout.top_p=0.9", "Remove it", []),
        ("grpo", "kl.beta=0.04", "Set kl.coef", ["kl.coef=0.04"]),
        ("dpo", "kl.beta=0.04", "Did you mean loss.beta?", ["loss.beta=0.04"]),
        ("sft", "beta=0.04", "To train with sft, remove it", []),
        ("dpo", "method=orpo", "Set method: dpo and loss.name: orpo", ["loss.name=orpo"]),
        ("dpo", "method=SimPO", "Set method: dpo and loss.name: simpo", ["loss.name=simpo"]),
        ("sft", "train.lr=1e-4", "set train.learning_rate", ["train.learning_rate=1e-4"]),
        ("sft", "gradient_accumulation_steps=4", "set train.batch_size", ["train.batch_size=32"]),
        ("grpo", "train.num_generations=4", "set rollout.samples_per_prompt", ["rollout.samples_per_prompt=4"]),
        ("dpo", "num_generations=4", "To train with dpo, remove it", []),
        (
            "sft",
            "model.load_in_4bit=true",
            "model.quantize to 4bit, with model.lora: {}",
            ["model.quantize=4bit", "model.lora={}"],
        ),
    ],
)
def test_the_advice_on_another_trainers_option_works(method, mistake, advice, mended):
    config = {"method": method, "model": {"name": "any"}}
    with pytest.raises(InputError, match=re.escape(advice)):
        load_config(config, [mistake])
    load_config(config, mended)
