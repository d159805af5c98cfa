"""`forktune.load`, overrides as a dict, and rewards from modules, with arguments, or written for verl."""

import sys
from pathlib import Path

import pytest
import torch

import forktune
from forktune import InputError, load_config
from forktune.engine.cli import main
from tests import support
from tests.support import LORA, close, user, write_text

ONLINE = ("method=rloo", "rollout={max_new_tokens: 3, samples_per_prompt: 2}", "data.shuffle=false", "train.steps=1")
REWARDS = """
from .base import ONE

def scaled(responses, factor=1):
    return [ONE * factor] * len(responses)

def make(factor=8):
    return lambda completions, **_: [factor] * len(completions)

class Constant:
    def __init__(self, value=9):
        self.value = value
    def __call__(self, responses):
        return [self.value] * len(responses)
"""


def test_a_loaded_run_is_its_adapter_merged_with_its_template_settings(configure, tiny):
    template = "{% for m in messages %}{{ greeting }}{{ m.content }}<|im_end|>{% endfor %}"
    model_settings = {"lora": {"r": 4}, "chat_template": template, "chat_template_kwargs": {"greeting": "It's "}}
    summary = forktune.run(load_config(configure(), {"model": model_settings, "method": "sft"}))
    model, tokenizer = forktune.load(summary["output_dir"])
    assert tokenizer.apply_chat_template([user("me")], tokenize=False) == "It's me<|im_end|>"
    assert tokenizer.apply_chat_template([user("me")], tokenize=False, greeting="") == "me<|im_end|>"

    ids = torch.tensor([[5, 6, 7]])
    close(model(ids).logits, support.plain_model(f"{summary['output_dir']}/final")(ids).logits)
    start, _ = forktune.load(Path(tiny("llama")), dtype="bfloat16")
    assert start.dtype == torch.bfloat16 and (start(ids).logits - model(ids).logits).abs().max() > 0.2


def test_a_reward_model_is_not_loaded_without_its_head(train):
    with pytest.raises(InputError, match="is a reward model"):
        forktune.load(train("llama", "method=reward", LORA, "train.steps=1").path)


def test_overrides_as_a_dict_keep_a_sections_other_keys_and_their_text():
    text = 'a: {b} "c" \u2028 🙂'
    config = load_config("quickstart", {"train": {"steps": 3}, "data.system": text, "model.lora": {"r": 2}})
    assert config == load_config("quickstart", ["train.steps=3", "model.lora={r: 2}"]).updated("data", system=text)
    nested = load_config({"model": {"name": "m", "lora": {"alpha": 8}}}, {"model": {"lora": {"r": 2}}}).model.lora
    assert (nested.r, nested.alpha) == (2, 8)
    with pytest.raises(InputError, match=r"override: train\.stepz"):
        load_config("quickstart", {"train.stepz": 3})
    with pytest.raises(InputError, match="a list or a dict"):
        load_config("quickstart", "train.steps=3")


@pytest.fixture
def package(monkeypatch):
    write_text("lab/__init__.py", "open('imported', 'w').close()")
    write_text("lab/inner/base.py", "ONE = 1")
    write_text("lab/inner/rewards.py", REWARDS)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "lab"]:
        del sys.modules[name]


def rewards(*entries):
    listed = (f"{{type: python, function: 'lab.inner.rewards:{name}', arguments: {given}}}" for name, given in entries)
    return f"rewards=[{', '.join(listed)}]"


def test_a_module_gives_functions_factories_and_classes_with_their_arguments(steps, package):
    entries = [("scaled", {}), ("scaled", {"factor": 2}), ("make", {"factor": 3}), ("Constant", {"value": 4})]
    sample = steps("llama", *ONLINE, rewards(*entries, ("Constant", {}), ("make", {}))).samples[0]
    assert list(sample["rewards"].values()) == [1, 2, 3, 4, 9, 8]
    write_text("lab/inner/rewards.py", REWARDS.replace("factor=8", "factor=7"))
    assert steps("llama", *ONLINE, rewards(("make", {}))).samples[0]["reward"] == 7
    with pytest.raises(InputError, match="unexpected keyword argument 'faktor'"):
        steps("llama", *ONLINE, rewards(("scaled", {"faktor": 2})))
    with pytest.raises(InputError, match=r"no module lab\.inner\.rewardz"):
        steps("llama", *ONLINE, "rewards=[{type: python, function: 'lab.inner.rewardz:f'}]")


def test_a_run_that_calls_a_trusted_module_in_another_way_needs_consent(train, package, capsys):
    run = train("llama", *ONLINE, "data.eval=0.3", rewards(("scaled", {"factor": 2})))
    config = run.path / "config.yaml"
    config.write_text(config.read_text().replace("factor: 2", "factor: 5"))
    Path("imported").unlink()
    del sys.modules["lab"]
    assert main(["evaluate", str(run.path)]) == 2
    assert "lab.inner.rewards:scaled(**{'factor': 5})" in capsys.readouterr().err
    assert not Path("imported").exists()


@pytest.mark.parametrize("is_async", [False, True])
def test_verls_compute_score_is_called_for_each_response(steps, is_async):
    calls = []

    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        calls.append((data_source, solution_str, ground_truth, extra_info))
        return {"score": len(calls), "acc": True, "pred": "text"}

    async def awaited(solution_str, **more):
        return compute_score(solution_str=solution_str, **more)

    row = {"prompt": [user("?")], "data_source": "sums", "reward_model": {"ground_truth": "7"}, "extra_info": {"n": 1}}
    samples = steps("llama", *ONLINE, rows=[row], rewards=[awaited if is_async else compute_score]).samples
    assert calls == [("sums", sample["response"], "7", {"n": 1}) for sample in samples]
    assert [(sample["reward"], *sample["reward_parts"].values()) for sample in samples] == [(1, 1), (2, 1)]


def test_verls_function_needs_a_ground_truth(train):
    with pytest.raises(InputError, match="takes reward_model"):
        train("llama", *ONLINE, rewards=[lambda solution_str, ground_truth: 0])
