"""Each recipe, with tiny twins in place of its models and of any data that is not generated."""

import json
import math
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

from forktune.data.fork import stack_media
from forktune.data.sources.demos import shape_classes
from forktune.engine import assemble, load_config, run
from forktune.engine.cli import main as forktune
from forktune.engine.config import recipes
from forktune.engine.inputs.splits import load_inputs
from tests import support
from tests.support import Run, pairs
from tests.tiny import SIZE
from tests.twins import TWINS

pytestmark = pytest.mark.slow

FAMILIES = {
    "vision": "idefics3",
    "mdpo": "idefics3",
    "zoom": "idefics3",
    "idefics2": "idefics2",
    "llava": "llava",
    "paligemma": "paligemma",
    "audio": "qwen2_audio",
    "whisper": "whisper",
    "video": "smolvlm",
    "mistral": "wider",
    "sentiment": "gpt2",
}
SMALL = ["train.steps=1", "train.batch_size=2", "train.eval_samples=0"]


def twin(name, tiny):
    config = load_config(name)
    family = next((FAMILIES[word] for word in name.split("-") if word in FAMILIES), "llama")
    if family in TWINS:
        TWINS[family].skip_unless_installed()
    overrides = [f"model.name={tiny(family)}", *SMALL[: 2 if config.spec.samples_responses else 3]]
    if name in ("mdpo", "zoom-sft"):
        overrides.append("model.processor={do_image_splitting: false}")
    if name.startswith("safety"):
        labels = {"better_response_id": 0, "safer_response_id": 1}
        rows = [
            {"prompt": r["prompt"], "response_0": r["chosen"], "response_1": r["rejected"], **labels} for r in pairs()
        ]
        overrides.append(f"data.train={support.write_jsonl('rows.jsonl', rows)}")
    elif name == "llava-7b-mdpo":
        prompt = {"prompt": "A chat. USER: <image>\nWhat is it? ASSISTANT:"}
        rows = [
            prompt | {"img_path": r["images"][0], "chosen": r["chosen"], "rejected": "no"}
            for r in pairs("llava")
            if r["images"]
        ]
        support.write_text(config.data.train, json.dumps(rows))
        support.write_jsonl(config.data.eval, [prompt | {"images": [support.picture(99)], "objects": ["dog"]}])
    elif name.endswith(("b-dpo", "b-ppo")):
        overrides.append(
            f"data.train={support.write_jsonl('rows.jsonl', [row | {'answer': 'a'} for row in pairs(family)])}"
        )
    if name == "audio-distill":
        support.write_jsonl(config.data.train, [row | {"transcript": "7"} for row in pairs(family) if row["audios"]])
    if name == "whisper-grpo":
        spoken = [{"audio": support.clip(n), "sentence": "seven", "speaker": n % 2} for n in range(4)]
        support.write_jsonl(config.data.train, spoken)
    if config.teacher:
        overrides.append(f"teacher.name={tiny('wider')}")
    if config.eval_rewards:
        overrides.append("train.eval_max_new_tokens=2")
    else:
        overrides.append("data.eval=null")
    for key, reward in config.all_rewards.items():
        if reward.type in ("clip", "classifier"):
            overrides += [f"{key}.name={tiny(reward.type)}", *[f"{key}.target=good"] * (reward.type == "classifier")]
    return load_config(name, overrides)


def first_forks(config):
    inputs = load_inputs(config)
    return [inputs.renderer.forks(inputs.train[row])[0] for row in range(config.train.batch_size)]


@pytest.mark.parametrize("name", recipes())
def test_a_recipe_trains_from_its_methods_known_start(name, tiny):
    Path("classes").symlink_to(shape_classes())
    if name == "safety-7b-modpo":
        run(twin("safety-7b-dpo", tiny).updated("train", learning_rate=0.1))  # so that its margins are far from 0
    config = twin(name, tiny).updated("data", shuffle=False)
    run(config)
    (first,) = Run(config.output_dir).metrics
    assert sum(key.startswith("eval/generated/") for key in first) == len(config.eval_rewards)
    if config.spec.samples_responses:
        assert first.get("kl/mean", 0) == 0 and first["response/length"] > 0
    elif config.method == "sft":
        forks = first_forks(config)
        model, scored = support.plain_model(config.model.name), []
        for fork in forks:
            (answer,) = fork.answers
            logprobs = support.plain_logprobs(model, replace(fork, media=stack_media(fork.all_media)), answer)
            scored.append(logprobs[answer.scored_positions])
        support.close(first["loss"], -torch.cat(scored).mean().item())
    elif config.method == "modpo":
        forks, (preference_weight, margin_weight) = first_forks(config), config.loss.keywords["weights"]
        (reward,) = config.rewards
        if reward.type == "length":
            margins = -torch.tensor([[len(answer) for answer in fork.answers] for fork in forks])
        else:
            tuned = support.summed_logprobs(Run(reward.name.removesuffix("/final")).final, forks)
            margins = reward.beta * (tuned - support.summed_logprobs(config.model.name, forks))
        chosen, rejected = (-margin_weight / preference_weight * reward.scale * margins).unbind(1)
        support.close(first["rewards/margins"], (chosen - rejected).mean().item(), 2e-6)
        support.close(first["loss"], -torch.nn.functional.logsigmoid(chosen - rejected).mean().item(), 2e-6)
    elif config.method == "kto":
        assert first["loss"] == 0.5
    else:
        terms = 3 if config.method == "mdpo" else 1
        assert first["loss"] - first.get("loss/sft", 0) == pytest.approx(terms * math.log(2), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "prompt", "answer"),
    [
        ("llava-7b-mdpo", r"<s>A chat. USER: (<image>)+\nWhat is it\? ASSISTANT:", " yes 0</s>"),
        ("paligemma-3b-dpo", r"(<image>)+<s>Say 0\n", "yes 0</s>"),
    ],
)
def test_a_recipe_keeps_to_its_checkpoints_prompt_format(name, prompt, answer, tiny):
    inputs = load_inputs(twin(name, tiny))
    (fork,) = inputs.renderer.forks(inputs.train[0])
    assert re.fullmatch(prompt, inputs.renderer.text(fork.prompt, special=True))
    assert inputs.renderer.text(fork.answers[0].ids, special=True) == answer


def test_the_mdpo_recipe_gives_a_plain_question_llavas_format(tiny):
    config = twin("llava-7b-mdpo", tiny)
    support.write_jsonl(
        config.data.eval, [{"prompt": "<image>\nWhy?", "images": [support.picture(99)], "objects": ["dog"]}]
    )
    inputs = load_inputs(config)
    prompt = inputs.renderer.text(inputs.renderer.prompt_fork(inputs.held_out[0]).prompt, special=True)
    assert re.fullmatch(r"<s>USER: (<image>)+\nWhy\? ASSISTANT:", prompt)


def test_the_clip_recipe_takes_another_folder_and_ends_in_descriptions_of_each_class(tiny):
    name, folder = "mistral-7b-clip-ppo", shape_classes()
    mine = [f"data.train.classes={folder}", f"rewards.0.images={folder}", f"rewards.0.name={tiny('clip')}"]
    mine += ["rollout.max_new_tokens=2", "model.quantize=null"]
    assert forktune(["train", name, *mine, f"model.name={tiny('llama')}", *SMALL[:2]]) == 0
    assert forktune(["sample", name, "descriptions.jsonl", "--include-cut", *mine, f"model.name=runs/{name}"]) == 0
    described = {row["class"] for row in support.read_jsonl("descriptions.jsonl")}
    assert described == {own.name for own in Path(folder).iterdir() if own.is_dir()}


def test_a_run_whose_recipe_has_changed_resumes_from_its_own_config(tiny, capsys):
    small = [f"model.name={tiny('llama')}", *SMALL[1:], "data.eval=null", "train.schedule=constant"]
    earlier = [*small, "model.lora.r=2"]
    assert forktune(["train", "sft", *earlier, "train.steps=2", "output_dir=whole"]) == 0
    assert forktune(["train", "sft", *earlier, "train.steps=1"]) == 0
    assert forktune(["train", "sft", *small, "model.lora.r=4", "train.steps=2"]) == 2
    assert "forktune train runs/sft/config.yaml" in capsys.readouterr().err
    assert forktune(["train", "runs/sft/config.yaml", "train.steps=2"]) == 0
    support.close(Run("runs/sft").weights, Run("whole").weights, 0)


def test_the_assembled_audio_model_has_both_halves_weights_and_hears(tiny, steps):
    shape = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": SIZE.audio.heads}
    whisper = transformers.WhisperModel(transformers.WhisperConfig(**shape, decoder_attention_heads=4))
    whisper.save_pretrained("whisper")
    assemble.main(["out", "--encoder", "whisper", "--language-model", tiny("llama"), "--seconds", "1"])
    model, language = support.plain_model("out"), support.plain_model(tiny("llama"))
    assert torch.equal(model.get_encoder(modality="audio").conv1.weight, whisper.encoder.conv1.weight)
    (fork,) = support.forks_of("out", pairs(count=1))
    support.close(support.plain_pass(model, fork, []).logits[..., :262], support.plain_pass(language, fork, []).logits)
    projector_only = [
        "model.name=./out",
        "method=sft",
        "model.train_language_model=false",
        "model.train_projector=true",
    ]
    assert steps("qwen2_audio", *projector_only).metrics[0]["grad_norm"] > 0
