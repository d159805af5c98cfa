"""A run keeps the models that it began with, when a branch on the Hub moves or the run that it builds on goes on."""

import json
import shutil
from pathlib import Path

import peft
import pytest
from safetensors.torch import load_file, save_file

from forktune.data.errors import InputError
from forktune.engine.cli import main as forktune
from forktune.engine.rollouts.local_sampler import LocalSampler
from tests import support
from tests.support import LORA, assert_same_run, close, plain_model, read_json, read_jsonl, write_text

FIRST, SECOND = "b" * 40, "a" * 40
HELD_OUT = "data.eval=0.25"
CONSTANT = "train.schedule=constant"


@pytest.fixture
def publish(tiny, monkeypatch):
    """Return a function that moves a branch of the offline Hub. Each commit has other weights."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").absolute()))

    def published(commit, name="tiny", family="llama", branch="main"):
        snapshot = shutil.copytree(tiny(family), Path(f"hub/models--lab--{name}/snapshots", commit))
        if commit != FIRST:
            spoil(snapshot)
        write_text(f"hub/models--lab--{name}/refs/{branch}", commit)
        return snapshot

    return published


def spoil(folder):
    weights = {key: 1.5 * value for key, value in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def forget_commits(run):
    """Leave the run as the first two releases wrote it."""
    described = read_json(run.path / "run.json")
    described["content"] = {key: value for key, value in described["content"].items() if "commit" not in key}
    write_text(run.path / "run.json", json.dumps(described))
    settings = read_json(run.path / "final/adapter_config.json") | {"revision": None}
    write_text(run.path / "final/adapter_config.json", json.dumps(settings))
    (run.path / "final/base_fingerprint.txt").unlink()


def assert_exports_onto(base, run, saved=""):
    out = f"{run.path}-export-{Path(saved).name}"
    assert forktune(["export", str(run.path / saved), out]) == 0
    merged = peft.PeftModel.from_pretrained(plain_model(base), run.final).merge_and_unload()
    close(plain_model(out).state_dict(), merged.state_dict(), 1e-6)


def assert_evaluates_as_it_did(run):
    assert forktune(["evaluate", str(run.path)]) == 0
    found = read_json(run.path / "evaluation.json")
    assert found["start"] == pytest.approx(run.summary["eval_before"], abs=1e-4)
    assert found["tuned"] == pytest.approx(run.summary["eval_after"], abs=1e-4)


@pytest.mark.parametrize("kind", ["new", "of a branch", "of an earlier release"])
def test_every_command_uses_the_commit_that_the_run_began_with(train, publish, kind):
    branch = "beta" if kind == "of a branch" else "main"
    first = publish(FIRST, branch=branch)
    settings = ("llama", "model.name=lab/tiny", LORA, HELD_OUT, CONSTANT, *["model.revision=beta"] * (branch != "main"))
    unbroken, run = train(*settings, "train.steps=3"), train(*settings, "train.steps=2", "output_dir=out")
    assert read_json(run.path / "final/adapter_config.json")["revision"] == FIRST
    if kind == "of an earlier release":
        forget_commits(run)
    publish(SECOND, branch=branch)
    assert_exports_onto(first, run)
    assert_exports_onto(first, run, "checkpoints/step-2")
    assert_evaluates_as_it_did(run)
    stacked = train("llama", "model.name=out", LORA, "train.steps=1")
    assert read_json(stacked.path / "final/adapter_config.json")["revision"] == FIRST
    close(train(*settings, "train.steps=3", "output_dir=out").weights, unbroken.weights, 0)
    assert read_json(train(*settings, "train.steps=1").path / "final/adapter_config.json")["revision"] == SECOND


def test_a_reference_and_a_reward_model_keep_their_commits(train, publish):
    models = {"reference": "dropout", "scorer": "classifier"}
    for name, family in models.items():
        publish(FIRST, name, family)
    reward = "rewards=[{type: classifier, name: lab/scorer, target: 1}]"
    settings = ("llama", *support.PPO, reward, "model.reference=lab/reference", CONSTANT)
    unbroken = train(*settings, "train.steps=2")
    train(*settings, "train.steps=1", "output_dir=out")
    for name, family in models.items():
        publish(SECOND, name, family)
    assert_same_run(train(*settings, "train.steps=2", "output_dir=out"), unbroken)


def test_another_revision_is_compared_by_content(train, publish):
    settings = ("llama", "model.name=lab/tiny", "output_dir=out")
    publish(FIRST)
    train(*settings, "train.steps=1")
    publish(SECOND)
    with pytest.raises(InputError, match="weights had other content"):
        train(*settings, "train.steps=2", f"model.revision={SECOND}")
    assert train(*settings, "train.steps=2", f"model.revision={FIRST}").summary["steps"] == 2


@pytest.mark.parametrize("is_old", [False, True])
def test_every_command_refuses_other_weights_and_its_advice_works(train, configure, publish, capsys, is_old):
    first = publish(FIRST)
    run = train("llama", "model.name=lab/tiny", LORA, HELD_OUT)
    if is_old:
        forget_commits(run)
        shutil.rmtree(first)
        publish(SECOND)
    else:
        spoil(first)
    for command in (
        ["export", str(run.path), "out"],
        ["generate", str(run.path), "--prompt", "Hi", "--tuned-only"],
        ["sample", configure(), "out.jsonl", f"model.name={run.path}"],
        ["train", configure(), f"model.name={run.path}"],
    ):
        assert forktune(command) == 2 and "hf download lab/tiny --revision" in capsys.readouterr().err
    assert forktune(["evaluate", str(run.path)]) == 2
    shutil.rmtree(first, ignore_errors=True)
    assert_exports_onto(publish(FIRST, branch="fetched"), run)


def test_sample_goes_on_with_the_commit_that_it_began_with(configure, publish):
    publish(FIRST)
    settings = ["model.name=lab/tiny", "rollout={max_new_tokens: 400, samples_per_prompt: 1}"]
    config = configure()
    assert forktune(["sample", config, "unbroken.jsonl", *settings]) == 0
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr("forktune.engine.commands.sampling._write_answers", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            forktune(["sample", config, "out.jsonl", *settings])
    publish(SECOND)
    with support.counted(LocalSampler, "sample") as rollouts:
        assert forktune(["sample", config, "out.jsonl", *settings]) == 0 and not rollouts.called
    assert read_jsonl("out.jsonl") == read_jsonl("unbroken.jsonl")


@pytest.mark.parametrize(
    ("first", "second", "name"), [("whole", "lora", "a"), ("whole", "whole", "a/final"), ("lora", "lora", "a")]
)
def test_a_run_outlives_the_extension_of_the_one_that_it_builds_on(train, first, second, name):
    of_a = ("llama", *[LORA] * (first == "lora"), "output_dir=a", "train.keep_checkpoints=1")
    start = shutil.copytree(train(*of_a).final, "as-it-was")
    settings = ("llama", f"model.name={name}", *[LORA] * (second == "lora"), CONSTANT)
    rows = {"rows": support.pairs(count=24)[8:]}
    unbroken = train(*settings, HELD_OUT, "train.steps=3", **rows)
    run = train(*settings, HELD_OUT, "train.steps=2", "output_dir=b", **rows)
    for steps in (3, 4):
        train(*of_a, f"train.steps={steps}")
    if (first, second) == ("whole", "lora"):
        assert_exports_onto(start, run)
    assert forktune(["export", "b/checkpoints/step-2", "out"]) == 0
    assert_evaluates_as_it_did(run)
    close(train(*settings, HELD_OUT, "train.steps=3", "output_dir=b", **rows).weights, unbroken.weights, 0)
    assert forktune(["generate", "b", "--prompt", "Hi", "--max-new-tokens", "2"]) == 0


def test_a_run_outlives_the_resuming_of_the_stopped_one_that_it_builds_on(train):
    shutil.rmtree(train("llama", "output_dir=a").final)
    settings = ("llama", "model.name=a", LORA, CONSTANT)
    unbroken = train(*settings, "train.steps=2")
    train(*settings, "train.steps=1", "output_dir=b")
    train("llama", "output_dir=a", "train.steps=3")
    assert_same_run(train(*settings, "train.steps=2", "output_dir=b"), unbroken)
    assert read_json("b/final/forktune.json")["start"] == str(Path("a/snapshots/step-2").resolve())


def test_an_earlier_final_is_a_model_of_its_run_and_replaces_no_snapshot(train):
    before = plain_model(train("llama", "output_dir=a").final).state_dict()
    assert forktune(["export", "a/checkpoints/step-2", "of-checkpoint"]) == 0
    train("llama", "output_dir=a", "train.steps=3")
    assert sorted(path.name for path in Path("a/snapshots").glob("step-*")) == ["step-2", "step-2.2"]
    assert forktune(["export", "a/snapshots/step-2.2", "out"]) == 0
    close(plain_model("out").state_dict(), before, 0)


def test_an_implicit_reward_keeps_the_reference_that_it_was_tuned_against(train):
    train("llama", "output_dir=a")
    train("llama", "model.name=a", "output_dir=margin")
    settings = ("llama", *support.MODPO, "rewards=[{type: implicit, name: margin}]", "train.steps=1")
    before = train(*settings)
    train("llama", "output_dir=a", "train.steps=4")
    assert_same_run(train(*settings), before)
