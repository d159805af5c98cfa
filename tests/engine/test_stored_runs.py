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
def test_a_finished_run_whose_tokens_were_corrected_still_opens_and_says_how_to_go_on(corrected, name, capsys):
    assert_every_command_works(name)
    config = f"{name}/config.yaml"
    assert forktune(["train", config]) == 2 and "finished after 2 steps" in capsys.readouterr().err
    assert forktune(["train", config, "train.steps=3"]) == 2
    said = capsys.readouterr().err
    assert "chat template" in said and f"model.name={name}/final and a new output_dir" in said
    assert forktune(["train", config, f"model.name={name}/final", "output_dir=new"]) == 0


def test_a_stopped_run_whose_tokens_were_corrected_can_be_ended_where_it_is(corrected, capsys):
    assert (
        forktune(["train", "stopped/config.yaml"]) == 2 and "train.steps=2 to write final/" in capsys.readouterr().err
    )
    weights = load_file("stopped/checkpoints/step-2/weights.safetensors")
    assert forktune(["train", "stopped/config.yaml", "train.steps=2"]) == 0
    saved = load_file("stopped/final/adapter_model.safetensors")
    close({key.replace("base_model.", "").replace(".weight", ".trained.weight"): saved[key] for key in saved}, weights)
    assert_every_command_works("stopped")
    assert forktune(["train", "stopped/config.yaml", "train.steps=4"]) == 2


def test_changed_data_is_not_blamed_on_the_correction(corrected, capsys):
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
