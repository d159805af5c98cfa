"""What an export's card says, and what it keeps to itself."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
import yaml

from forktune.engine import assemble, export
from forktune.engine.cli import main as forktune
from tests import support
from tests.servers import serving
from tests.support import LORA, pairs, write_jsonl, write_text


def card_of(run):
    export.main([str(run.path), f"{run.path}-export"])
    return Path(f"{run.path}-export/README.md").read_text()


def header_of(card):
    return yaml.safe_load(card.split("---")[1])


@pytest.fixture
def on_the_hub(tiny, monkeypatch):
    commit = "c" * 40
    shutil.copytree(tiny("llama"), Path("hub/models--lab--tiny/snapshots", commit))
    write_text("hub/models--lab--tiny/refs/main", commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").absolute()))
    return "lab/tiny"


@pytest.mark.parametrize("stages", ["lora", "whole", "lora lora", "whole lora whole", "lora whole", "lora export lora"])
def test_the_card_names_the_base_through_every_stage(train, on_the_hub, stages):
    start = on_the_hub
    for stage in stages.split():
        if stage == "export":
            export.main([str(start), start := "./between"])
        else:
            run = train("llama", f"model.name={start}", *[LORA] * (stage == "lora"), "train.steps=1")
            start = run.path
    card = card_of(run)
    assert header_of(card)["base_model"] == "lab/tiny" and "It goes back to `lab/tiny`" in card
    assert ("an earlier stage" in card) == (" " in stages) and str(Path.cwd()) not in card


def test_the_card_names_the_base_after_an_earlier_stage_is_deleted(train, on_the_hub):
    first = train("llama", f"model.name={on_the_hub}", "train.steps=1")
    second = train("llama", f"model.name={first.path}", "train.steps=1")
    shutil.rmtree(first.path)
    assert header_of(card_of(second))["base_model"] == "lab/tiny"


def test_a_local_models_own_card_is_not_taken_for_its_name(train, tiny):
    shutil.copytree(tiny("llama"), "local")
    write_text("local/README.md", "---\ntags:\n- chat\nbase_model: lab/before\n---\n")
    card = card_of(train("llama", "model.name=local", LORA))
    assert "base_model" not in header_of(card) and "a model from a local folder" in card


def test_the_card_has_hyperparameters_but_no_address_rubric_or_path(train, tiny):
    answer = 200, {"choices": [{"message": {"role": "assistant", "content": "3"}, "finish_reason": "stop"}]}
    sources = [str(Path(write_jsonl(f"secret-{name}.jsonl", pairs(count=10)[8:])).absolute()) for name in "ab"]
    with serving(lambda *_: answer) as server:
        url = getattr(server, "url", server)
        judge = {"type": "judge", "url": f"{url}/v1", "name": "secret-judge", "prompt": "A secret rubric.", "scale": 2}
        settings = (*support.GRPO, f"rewards=[{json.dumps(judge)}, {support.CHECKSUM}]", f"data.eval={sources}")
        run = train("llama", *settings, "model.lora={r: 4, target_modules: [q_proj]}", "train.steps=1")
    card = card_of(run)
    for private in ("secret", "127.0.0.1", "http", str(Path.cwd()), tiny("llama"), "rewards.py", ".jsonl", "runs/"):
        assert private not in card
    shown = yaml.safe_load(card.partition("```yaml")[2].partition("```")[0])
    assert (shown["method"], shown["train"]["learning_rate"], shown["train"]["schedule"]) == ("grpo", 1e-2, "cosine")
    assert (shown["model"]["lora"]["r"], shown["model"]["lora"]["target_modules"]) == (4, ["q_proj"])
    assert [(reward["type"], reward["scale"]) for reward in shown["rewards"]] == [("judge", 2), ("python", 1)]


def test_a_control_character_is_spelled_out_in_the_card(train):
    reward = json.dumps([{"type": "length", "label": "a\x1b[2Jb"}])
    card = card_of(train("llama", f"eval_rewards={reward}", "train.eval_max_new_tokens=2", "data.eval=0.25"))
    assert "\x1b" not in card and "eval/generated/a\\x1b[2Jb" in card


def test_a_control_character_in_a_sweeps_label_reaches_no_warning(configure, recwarn):
    rewards = f"eval_rewards=[{json.dumps({'type': 'length', 'label': chr(27) + '[2J'})}, {support.CHECKSUM}]"
    settings = [rewards, "data.eval=0.5", "train.eval_max_new_tokens=2", "output_dir=front"]
    assert forktune(["sweep", configure(), *settings, "--over", "loss.beta", "0.1", "0.5"]) == 0
    assert Path("front/front.png").exists() and not any("\x1b" in str(warning.message) for warning in recwarn)


def test_the_card_of_an_assembled_model_names_its_published_half_and_no_folder(train, on_the_hub):
    shape = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
    heads = {"encoder_attention_heads": 4, "decoder_attention_heads": 4}
    transformers.WhisperModel(transformers.WhisperConfig(**shape, **heads)).save_pretrained("private-whisper")
    assemble.main(["both", "--encoder", "private-whisper", "--language-model", on_the_hub, "--seconds", "1"])
    card = card_of(train("qwen2_audio", "model.name=./both", LORA, "train.steps=1"))
    assert header_of(card)["base_model"] == ["lab/tiny"] and "private-whisper" not in card
