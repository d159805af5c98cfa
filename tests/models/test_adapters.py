"""Adapters that peft made, and ours, against peft: as the starting model, in final/ and in the export."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from forktune import InputError
from forktune.engine import check, export
from forktune.models.io import saving
from tests import support
from tests.support import LORA, SGD, close, forks_of, pairs, plain_logprobs, plain_model

ATTENTION = ["q_proj", "v_proj"]
PROJECTOR_ONLY = ("model.train_language_model=false", "model.train_projector=true")
TIED = "llama3"

# Each is a family and the options of its LoraConfig.
STACKABLE = {
    "rsLoRA": ("llama", {"use_rslora": True}),
    "rank patterns": ("llama", {"rank_pattern": {"q_proj": 6}, "alpha_pattern": {"v_proj": 3}}),
    "one layer": ("llama", {"layers_to_transform": [1]}),
    "only the tied head": (TIED, {"modules_to_save": ["lm_head"]}),
    "only the tied embeddings": (TIED, {"modules_to_save": ["embed_tokens"]}),
    "head and embeddings": (TIED, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "ensure_weight_tying": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "LoRA on the tied head": (TIED, {"target_modules": [*ATTENTION, "lm_head"]}),
    "all biases": ("qwen2_moe", {"bias": "all"}),
    "biases of LoRA's layers": ("qwen2_moe", {"bias": "lora_only"}),
    "whole feed-forward layers": ("llama", {"modules_to_save": ["mlp"]}),
    "tied tokens": (TIED, {"trainable_token_indices": [2, 5]}),
    "input tokens": ("llama", {"trainable_token_indices": [2, 5]}),
    "other tokens in the tied head": (TIED, {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [2]}}),
    "experts": ("qwen3_moe", {"target_parameters": ["mlp.experts.down_proj"]}),
    "tower and projector": ("llava", {"target_modules": "all-linear"}),
}
NOT_STACKABLE = {
    "DoRA": ("llava", {"use_dora": True}),
    "PiSSA": ("llava", {"init_lora_weights": "pissa"}),
    "lora_bias": ("qwen2_moe", {"lora_bias": True}),
    "LoRA on tied embeddings": (TIED, {"target_modules": ["embed_tokens"]}),
    "tied LoRA": (TIED, {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}),
}
OPTIONS = STACKABLE | NOT_STACKABLE


def pefts_adapter(base, options, model=None):
    """Write an adapter with peft alone, with every trainable weight moved."""
    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 5, "target_modules": ATTENTION} | options)
    model = peft.get_peft_model(model or plain_model(base), config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained("theirs")
    return str(Path("theirs").absolute())


@torch.no_grad()
def logprobs_of(model, forks):
    model = plain_model(model) if isinstance(model, str) else model
    return torch.cat([plain_logprobs(model, fork, fork.answers[0]) for fork in forks])


@pytest.fixture
def tune(train, tiny, monkeypatch):
    """Return a function that trains by SFT, and checks final/ and the export against the model as it was in memory."""

    def tuned(family, *settings, start=None, load=plain_model, rows=None):
        rows = rows or pairs(family, 4)
        scored = []

        def score_then_save(policy, *arguments, save=saving.save_model):
            forks = forks_of(start if start and Path(start, "tokenizer.json").exists() else tiny(family), rows)
            with torch.no_grad():
                scores = policy.score([fork.with_answers(fork.answers[:1]) for fork in forks])
            scored.extend([forks, scores.logprobs[scores.mask]])
            save(policy, *arguments)

        with monkeypatch.context() as patch:
            patch.setattr(saving, "save_model", score_then_save)
            run = train(
                family, "method=sft", f"model.name={start or tiny(family)}", "train.steps=2", *settings, rows=rows
            )
        forks, trained = scored
        before = logprobs_of(load(start or tiny(family)), forks)
        first = run.metrics[0]
        assert first["loss"] - first.get("router_loss", 0) == pytest.approx(-float(before.mean()), abs=1e-4)
        assert (trained - before).abs().max() > 0.05
        close(logprobs_of(load(run.final), forks), trained)
        export.main([str(run.path), f"{run.path}-export"])
        close(logprobs_of(f"{run.path}-export", forks), trained)
        return run

    return tuned


@pytest.mark.parametrize("name", STACKABLE)
def test_a_new_adapter_stacks_on_pefts(tune, tiny, name):
    family, options = OPTIONS[name]
    tune(family, LORA, start=pefts_adapter(tiny(family), options))


@pytest.mark.parametrize(("family", "option"), [("llama", "use_rslora"), ("llama", "use_dora"), ("gpt2", "use_dora")])
def test_rslora_and_dora_take_the_steps_that_peft_takes(tune, tiny, family, option):
    rows = pairs(family, 4)
    settings = (f"model.lora={{r: 4, {option}: true}}", *SGD, "train.save_every=1")
    run = tune(family, *settings, rows=rows)
    assert support.read_json(f"{run.final}/adapter_config.json")[option]

    export.main([f"{run.path}/checkpoints/step-1", "unused"])  # which writes that step as an adapter
    model, forks = plain_model(run.path / "snapshots/step-1", is_trainable=True), forks_of(tiny(family), rows)
    (-torch.cat([plain_logprobs(model, fork, fork.answers[0]) for fork in forks]).mean()).backward()
    torch.optim.SGD(model.parameters(), lr=1e-2).step()
    close(load_file(f"{run.final}/adapter_model.safetensors"), peft.get_peft_model_state_dict(model), 1e-5)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_dora_is_sampled_as_it_is_scored_and_starts_at_its_reference(steps, family):
    metrics = steps(family, *support.GRPO, "model.lora={r: 4, use_dora: true}", "train.learning_rate=0.1").metrics
    assert abs(metrics[0]["kl/mean"]) < 1e-4 < 0.1 < abs(metrics[1]["kl/mean"])
    assert metrics[1]["rollout/sampler_gap"] < 1e-4


def test_dora_has_its_dropout(steps):
    with_and_without = [f"model.lora={{r: 4, use_dora: true, dropout: {rate}}}" for rate in (0.5, 0)]
    noisy, plain = (steps("llama", "method=sft", lora).metrics[0]["grad_norm"] for lora in with_and_without)
    assert noisy != pytest.approx(plain, rel=0.01)


@pytest.mark.parametrize("name", OPTIONS)
def test_all_the_weights_train_from_pefts_adapter(tune, tiny, name):
    family, options = OPTIONS[name]
    tune(family, start=pefts_adapter(tiny(family), options))


@pytest.mark.parametrize("name", [name for name, (family, _) in OPTIONS.items() if family == "llava"])
def test_the_projector_trains_beside_pefts_adapter(tune, tiny, name):
    tune("llava", *PROJECTOR_ONLY, start=pefts_adapter(tiny("llava"), OPTIONS[name][1]))


def test_the_reference_keeps_a_starting_adapter_that_trains_within_the_projector(steps, tiny):
    start = pefts_adapter(tiny("llava"), {"target_modules": "all-linear"})
    rows = pairs("llava", 8)
    settings = (*PROJECTOR_ONLY, f"model.name={start}", "data.shuffle=false")
    second = steps("llava", *settings, rows=rows).metrics[1]
    expected = support.summed_logprobs(start, forks_of(tiny("llava"), rows[4:]))[:, 0].mean()
    assert second["logps/chosen"] - second["rewards/chosen"] / 0.1 == pytest.approx(float(expected), abs=1e-3)


@pytest.mark.parametrize(
    ("family", "options", "settings", "message"),
    [
        *[(*case, [LORA], "stacks only on plain LoRA") for case in NOT_STACKABLE.values()],
        ("llava", {"target_modules": "all-linear", "use_dora": True}, PROJECTOR_ONLY, "would be saved whole"),
        ("llama", {"alora_invocation_tokens": [5], "task_type": "CAUSAL_LM"}, [], "alora_invocation_tokens"),
        ("llama", {}, ["model.lora={use_dora: true}"], "use_dora cannot be saved as one"),
        ("llama", {"lora_bias": True}, [], "has no bias to add it to"),
        ("llama", {"layer_replication": [[0, 2], [1, 2]]}, [], "layer_replication"),
        (*OPTIONS["only the tied head"], ["model.lora.tokens=['</s>']"], "cannot be saved together"),
        (*OPTIONS["other tokens in the tied head"], ["model.lora.tokens=['</s>']"], "cannot be saved together"),
    ],
)
def test_check_refuses_what_could_not_be_saved_or_run(configure, tiny, family, options, settings, message):
    start = pefts_adapter(tiny(family), options)
    with pytest.raises(InputError, match=message):
        check.main([configure(family), f"model.name={start}", *settings])


def test_check_refuses_the_adapter_of_another_model(configure, tiny):
    path = Path(pefts_adapter(tiny("wider"), {}), "adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": tiny("llama")}))
    with pytest.raises(InputError, match="does not fit its base model"):
        check.main([configure("llama"), f"model.name={path.parent}"])


@pytest.mark.parametrize("name", OPTIONS)
def test_any_adapter_serves_as_the_reference_and_leaves_the_policy_alone(train, tiny, name):
    family, options = OPTIONS[name]
    reference = pefts_adapter(tiny(family), options)
    Path(reference, "tokenizer_config.json").unlink(missing_ok=True)
    rows = pairs(family, 4)
    first = train(family, LORA, f"model.reference={reference}", rows=rows).metrics[0]
    forks = forks_of(tiny(family), rows)
    of_policy, of_reference = (
        support.summed_logprobs(folder, forks)[:, 0].mean() for folder in (tiny(family), reference)
    )
    assert first["logps/chosen"] == pytest.approx(float(of_policy), abs=1e-3)
    assert first["rewards/chosen"] == pytest.approx(0.1 * float(of_policy - of_reference), abs=1e-3)


@pytest.mark.parametrize("settings", [[LORA], []], ids=["lora", "whole"])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (TIED, {"trainable_token_indices": [262]}),
        (TIED, {}),
    ],
)
def test_an_adapter_with_added_tokens_is_loaded(tune, tiny, family, options, settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny(family))
    tokenizer.add_tokens(["yes"])
    model = plain_model(tiny(family))
    model.resize_token_embeddings(len(tokenizer))
    start = pefts_adapter(tiny(family), options | {"task_type": "CAUSAL_LM"}, model)
    tokenizer.save_pretrained(start)

    def load(folder):
        is_adapter = Path(folder, "adapter_config.json").exists()
        return peft.AutoPeftModelForCausalLM.from_pretrained(folder).eval() if is_adapter else plain_model(folder)

    tune(family, *settings, start=start, load=load)


def test_check_names_a_token_that_the_model_has_no_embedding_for(configure, tiny):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny("llama"))
    tokenizer.add_tokens(["<unused>"])
    plain_model(tiny("llama")).save_pretrained("larger")
    tokenizer.save_pretrained("larger")
    check.main([configure("llama"), "model.name=./larger"])  # as Gemma 3's text models have one
    with pytest.raises(InputError, match="<unused>, for which the model has no embedding"):
        check.main(
            [configure("llama", [{"prompt": "?", "chosen": "<unused>", "rejected": "no"}]), "model.name=./larger"]
        )


KEYS = {
    "experts": ("qwen3_moe", "experts: true"),
    "experts beside dense layers": ("qwen2_moe", "experts: true"),
    "dense layers beside experts": ("qwen2_moe", "experts: false"),
    "Mixtral's experts": ("mixtral", "experts: true"),
    "transposed experts": ("gpt_oss", "experts: true"),
    "Granite's experts": ("granite4_hybrid", "experts: true"),
    "tokens": ("llama", "tokens: ['</s>', '<|assistant|>']"),
    "tied tokens": (TIED, "tokens: ['</s>', '<|assistant|>']"),
    "scaled tokens": ("gemma3", "tokens: ['</s>', '<|assistant|>']"),
    "GPT-2's tokens": ("gpt2", "tokens: ['</s>', 'y']"),
    "vision tower": ("llava", "encoder: true"),
    "audio tower": ("qwen2_audio", "encoder: true"),
}


@pytest.mark.parametrize("name", KEYS)
def test_each_lora_key_takes_pefts_step(train, name):
    family, key = KEYS[name]
    rows = pairs(family, 4)
    settings = (family, "method=sft", f"model.lora={{r: 4, {key}}}", *SGD, "train.steps=2")
    start = train(*settings, "train.learning_rate=0", rows=rows)
    tuned = train(*settings, "train.learning_rate=0.1", rows=rows)

    model = plain_model(start.final, is_trainable=True)
    forks = forks_of(start.final, rows)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    router_weight = getattr(model.config, "router_aux_loss_coef", 0)
    for _ in range(2):
        loss = -torch.cat([plain_logprobs(model, fork, fork.answers[0]) for fork in forks]).mean()
        for fork in forks if router_weight else ():
            output = support.plain_pass(model, fork, fork.answers[0], output_router_logits=True)
            loss = loss + router_weight * output.aux_loss / len(forks)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    saved = load_file(f"{tuned.final}/adapter_model.safetensors")
    close(saved, peft.get_peft_model_state_dict(model, save_embedding_layers=False))
    marks = {"experts: true": ".experts.", "encoder: true": "_tower.", "experts: false": "shared_expert"}
    assert any(marks.get(key, "trainable_tokens") in name for name in saved)


@pytest.mark.parametrize("name", KEYS)
def test_each_lora_key_saves_what_it_trained_also_on_an_earlier_run(tune, name):
    family, key = KEYS[name]
    first = tune(family, f"model.lora={{r: 4, {key}}}")
    other_key = key.replace("'</s>'", "'<|user|>'")
    second = tune(family, f"model.lora={{r: 2, {other_key}}}", start=first.final)
    tune(family, LORA, start=second.final)


def test_experts_stack_on_pefts_adapter_of_some_of_them(tune, tiny):
    tune("qwen3_moe", "model.lora={r: 4, experts: true}", start=pefts_adapter(tiny("qwen3_moe"), OPTIONS["experts"][1]))


@pytest.mark.parametrize("name", ["experts", "tied tokens", "vision tower"])
def test_each_lora_key_leaves_the_reference_as_it_was(steps, tiny, name):
    family, key = KEYS[name]
    rows = pairs(family, 8)
    second = steps(family, f"model.lora={{r: 4, {key}}}", "data.shuffle=false", rows=rows).metrics[1]
    expected = support.summed_logprobs(tiny(family), forks_of(tiny(family), rows[4:]))[:, 0].mean()
    assert second["logps/chosen"] - second["rewards/chosen"] / 0.1 == pytest.approx(float(expected), abs=1e-3)


def test_the_tower_alone_can_be_adapted(tune):
    run = tune("llava", "model.train_language_model=false", "model.lora={r: 4, encoder: true}")
    assert all("vision_tower" in name for name in run.weights)


def test_check_and_train_say_what_is_adapted(configure, train, tiny, capsys):
    model = plain_model(tiny("qwen3_moe"))
    in_experts = sum(weight.numel() for name, weight in model.named_parameters() if ".experts." in name)
    check.main([configure("qwen3_moe"), LORA])
    said = capsys.readouterr().out
    assert "8 linear layers of the language model (q_proj, k_proj, v_proj, o_proj)" in said
    assert f"not the experts, which are {in_experts / model.num_parameters():.0%} of the weights" in said
    train("qwen3_moe", "model.lora={experts: true, tokens: ['</s>']}")
    said = capsys.readouterr().err
    assert "4 weights of the experts (gate_up_proj, down_proj)" in said and "the rows of 1 token" in said


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.lora.experts=true"], "has no experts"),
        (["model.lora.encoder=true"], "no vision or audio tower"),
        (["model.lora.tokens=['</S>']"], "is not one token of this model. Did you mean </s>"),
        (["model.lora={experts: true, dropout: 0.1}"], "no dropout for experts"),
        (["model.lora.encoder=true", "model.train_encoder=true"], "trains the whole tower already"),
        (["model.lora={encoder: true, experts: true}", "model.train_language_model=false"], "trains the language"),
    ],
)
def test_a_lora_key_that_could_do_nothing_is_refused(configure, settings, message):
    with pytest.raises(InputError, match=message):
        check.main([configure("llama"), *settings])
