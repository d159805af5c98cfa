"""Runs that a released version stored still open. tests/stored/README.md describes them."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from safetensors.torch import load_file

from forktune import load_config, run
from forktune.engine.cli import main as forktune
from tests.engine.ranks import on_two_ranks
from tests.support import ROOT, Run, assert_same_metrics, close, read_jsonl, write_jsonl

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("stored", ["format-1", "format-2"])
def test_a_stored_run_resumes(stored):
    shutil.copytree(ROOT / "tests/stored" / stored, ".", dirs_exist_ok=True)
    run(load_config("run/config.yaml", ["train.steps=4"]))
    assert_same_metrics(Run("run").metrics, read_jsonl("metrics-of-four-steps.jsonl"))


@pytest.mark.parametrize("method", ["dpo", "mdpo", "ppo", "grpo"])
def test_a_run_of_the_first_release_goes_on_to_the_weights_that_it_would_have_reached(method):
    if method == "mdpo" and transformers.utils.is_torchvision_available():
        pytest.skip("Pillow resized the stored run's pictures, and transformers would now use torchvision")
    shutil.copytree(ROOT / "tests/stored/format-1-methods", ".", dirs_exist_ok=True)
    run(load_config(f"{method}/config.yaml"))
    close(Run(method).weights, load_file(f"expected/{method}/weights.safetensors"), 1e-5)
    assert_same_metrics(Run(method).metrics, read_jsonl(f"expected/{method}/metrics.jsonl"))
    assert forktune(["evaluate", method]) == forktune(["export", method, "out"]) == 0


@pytest.fixture
def of_second_release():
    shutil.copytree(ROOT / "tests/stored/format-2-methods", ".", dirs_exist_ok=True)
    shutil.copytree(ROOT / "tests/stored/format-1-methods/model", "model")
    for name in ("0.png", "6.png", "7.png", "8.png", "reward.py"):
        shutil.copy(ROOT / "tests/stored/format-1-methods" / name, ".")


@pytest.mark.parametrize("name", ["sft", "dpo", "grpo", "ppo", "sharded"])
def test_a_run_of_the_second_release_resumes_by_the_users_own_file_whose_defaults_have_changed(of_second_release, name):
    if name == "dpo" and transformers.utils.is_torchvision_available():
        pytest.skip("Pillow resized the stored run's pictures, and transformers would now use torchvision")
    if name == "sharded":
        assert on_two_ranks(lambda rank: run(load_config("sharded.yaml"))) == [0, 0]
    else:
        run(load_config(f"{name}.yaml"))
    close(Run(name).weights, load_file(f"expected/{name}/weights.safetensors"), 1e-5)
    expected = read_jsonl(f"expected/{name}/metrics.jsonl")
    unmeasured = "kl/" if name == "ppo" else "nothing"  # it has no KL term
    assert_same_metrics(Run(name).metrics, [{k: v for k, v in one.items() if unmeasured not in k} for one in expected])
    assert forktune(["export", name, "out"]) == forktune(["report", name]) == 0
    assert name == "ppo" or forktune(["evaluate", name, "train.shard=false"]) == 0


@pytest.fixture
def corrected():
    """Runs whose answers this version tokenises differently, or refuses."""
    shutil.copytree(ROOT / "tests/stored/format-1-templates", ".", dirs_exist_ok=True)


def assert_every_command_works(name):
    assert forktune(["evaluate", name]) == forktune(["report", name]) == forktune(["export", name, "out"]) == 0
    assert forktune(["generate", name, "--prompt", "Say 9", "--max-new-tokens", "2"]) == 0
    found = json.loads(Path(name, "evaluation.json").read_text())
    assert found["start"] == pytest.approx(Run(name).summary["eval_before"], abs=1e-4)
    assert found["tuned"] == pytest.approx(Run(name).summary["eval_after"], abs=1e-4)


@pytest.mark.parametrize("name", ["finished", "judge"])
def test_a_model_or_run_whose_tokens_were_corrected_still_opens_and_says_how_to_go_on(corrected, name, capsys):
    assert_every_command_works(name)
    config = f"{name}/config.yaml"
    assert forktune(["train", config, "train.steps=3"]) == 2
    assert f"start a new run with model.name={name} and a new output_dir" in capsys.readouterr().err
    assert forktune(["train", config, f"model.name={name}", "output_dir=new"]) == 0


def test_a_stopped_run_whose_rows_are_refused_today_still_gives_its_weights(corrected, capsys):
    assert forktune(["train", "stopped/config.yaml"]) == 2 and "model.name=stopped" in capsys.readouterr().err
    assert forktune(["evaluate", "stopped"]) == forktune(["export", "stopped", "out"]) == 0
    weights = load_file("stopped/checkpoints/step-2/weights.safetensors")
    saved = load_file("stopped/snapshots/step-2/adapter_model.safetensors")
    close({key.replace("base_model.", "").replace(".weight", ".trained.weight"): saved[key] for key in saved}, weights)


def held_out_prompts(run):
    return {record["prompt"] for record in read_jsonl(f"{run}/held-out-scores.jsonl") if record["step"] == 0}


def test_a_run_that_read_its_ranks_upside_down_is_not_resumed_and_the_next_holds_out_what_it_did(
    of_second_release, capsys
):
    assert forktune(["train", "misread.yaml", "train.steps=4"]) == 2
    assert "misread some of its rows" in capsys.readouterr().err
    assert forktune(["evaluate", "misread"]) == forktune(["export", "misread", "out"]) == 0
    assert {record["prompt"] for record in read_jsonl("misread/evaluation.jsonl")} == held_out_prompts("misread")
    assert forktune(["train", "misread.yaml", "model.name=misread", "output_dir=new"]) == 0
    assert held_out_prompts("new") <= held_out_prompts("misread")


def test_evaluating_an_old_run_leaves_out_the_rows_that_it_trained_on(of_second_release, capsys):
    assert forktune(["evaluate", "misread", "data.eval=ranks.jsonl"]) == 0
    assert {record["prompt"] for record in read_jsonl("misread/evaluation.jsonl")} == held_out_prompts("misread")


def test_an_old_run_is_not_resumed_on_changed_data(corrected, capsys):
    write_jsonl("pairs.jsonl", read_jsonl("pairs.jsonl")[1:])
    assert forktune(["train", "finished/config.yaml", "train.steps=3"]) == 2
    assert "training data had other content" in capsys.readouterr().err


def test_a_reward_model_of_the_first_release_gets_its_text_as_it_learned_it(corrected):
    learned = [sample for sample in Run("judge").samples if sample["step"] == 2]
    row = {"prompt": learned[0]["prompt"], "chosen": learned[0]["response"], "rejected": learned[1]["response"]}
    config = {"method": "modpo", "model": {"name": "./model"}, "loss": {"weights": [1, 1]}}
    run(load_config(config, ["rewards=[{type: classifier, name: judge}]"]), [row])
    (first,) = Run("runs/run").metrics
    close([-first["rewards/chosen"], -first["rewards/rejected"]], [sample["reward"] for sample in learned], 1e-5)
