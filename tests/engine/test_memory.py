"""The estimate of memory against real tensors, and what `train` does with it."""

import os
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import transformers

from benchmarks import random_models
from benchmarks.random_models import Size, Stack
from forktune.data.fork import Fork
from forktune.engine import load_config
from forktune.engine.loading.memory import RowSizes, estimate
from forktune.engine.loading.model_plan import plan_training
from forktune.engine.loading.user_code import load_user_code
from forktune.models import families
from forktune.models.files import locate
from forktune.models.options import LoraOptions, Trainable
from tests import support
from tests.models.test_scoring import EVERYTHING, policy_for
from tests.support import LORA, PPO, plain_model
from tests.tiny import text_model


def estimated(name, *overrides, rows=None, value_bytes=4, devices=1):
    config = load_config({"model": {"name": str(name)}}, overrides)
    plan = plan_training(config, locate.find(str(name)), Mock(), load_user_code(config).loss)
    return estimate(plan, config.train, devices, value_bytes, rows or RowSizes(100))


def weight_bytes(model):
    return sum(weight.nbytes for weight in model.parameters())


def test_reward_models_count_unless_they_use_the_policys_weights(tiny, train):
    def for_rewards(reward, *overrides):
        return estimated(tiny("llama"), *PPO, f"rewards=[{reward}]", *overrides).rewards

    base = weight_bytes(plain_model(tiny("llama")))
    clip = weight_bytes(transformers.AutoModel.from_pretrained(tiny("clip")))
    implicit = f"{{type: implicit, name: {train('llama', LORA).path}}}"
    assert for_rewards("{type: length}") == 0
    assert for_rewards(f"{{type: clip, name: {tiny('clip')}}}") == clip
    assert for_rewards(f"{{type: classifier, name: {train('llama', 'method=reward', LORA).path}}}", LORA) == base
    assert for_rewards(implicit, LORA) == 0
    assert for_rewards(implicit) == base  # its own reference is the policy's start, which is counted already
    assert estimated(os.path.relpath(tiny("llama")), *PPO, f"rewards=[{implicit}]").rewards == base


def test_a_reward_model_does_not_train_its_logits(tiny):
    model = plain_model(tiny("llama"))
    assert model.lm_head.weight is not model.model.embed_tokens.weight
    assert estimated(tiny("llama"), "method=reward").training == 3 * weight_bytes(model.model)


def test_ddp_holds_the_gradients_twice(tiny):
    one, several = (estimated(tiny("llama"), devices=count).training for count in (1, 8))
    assert several - one == weight_bytes(plain_model(tiny("llama")))


def test_only_a_loss_with_a_reference_pays_for_a_copy_of_the_start(tiny):
    assert estimated(tiny("llama")).reference == weight_bytes(plain_model(tiny("llama")))
    assert estimated(tiny("llama"), "loss.name=simpo").reference == 0


def test_a_patch_may_be_given_by_both_its_sides():
    config = transformers.InternVLConfig()
    assert families.tower_positions(config, {"pixel_values": torch.empty(2, 3, 448, 448)}) == 2 * 32 * 32


def test_eager_attention_costs_a_token_more_in_a_longer_row(tiny):
    def growth(family):
        short, long = (estimated(tiny(family), rows=RowSizes(length)).per_token for length in (100, 1100))
        return long - short

    bloom = transformers.AutoConfig.from_pretrained(tiny("bloom"))
    assert growth("llama") == growth("gemma2") == 0  # the shared layout has no need of Gemma 2's eager code
    assert growth("bloom") == 1000 * bloom.n_layer * bloom.n_head * (4 + 4)


@pytest.mark.parametrize("family", ["llava", "idefics2", "idefics3", "paligemma", "qwen2_audio"])
def test_the_towers_positions_are_counted_from_the_media(tiny, family):
    model = plain_model(tiny(family))
    fork = support.forks_of(tiny(family), support.pairs(family, 3))[2]
    seen = []
    first_block = families.blocks(families.towers(model)[0], model)[0]
    first_block.register_forward_pre_hook(lambda block, inputs: seen.append(inputs[0].shape[:-1].numel()))
    support.plain_pass(model, fork, fork.answers[0])
    assert families.tower_positions(model.config, fork.media) == pytest.approx(sum(seen), rel=0.07)  # a class token


def test_idefics2s_connector_outweighs_its_rows_text():
    text = {"model_type": "mistral", "num_key_value_heads": 8}
    transformers.Idefics2Config(text_config=text, vision_config={"patch_size": 14}).save_pretrained("8b")
    picture = {"pixel_values": torch.empty(1, 1, 3, 980, 980, device="meta")}
    settings = ("model.lora={}", "train.gradient_checkpointing=true")
    without, with_picture = (
        150 * estimated("8b", *settings, rows=RowSizes(150, 150, media), value_bytes=2).per_token
        for media in ({}, picture)
    )
    # Its gate, the gate's activation, the other branch and their product, for each of 70 × 70 patches.
    assert with_picture - without == pytest.approx(4 * 14336 * 2 * 4900, rel=0.15)
    assert with_picture > 5 * without


def test_a_checkpoint_in_four_bits_is_counted_in_four(tiny):
    config = transformers.AutoConfig.from_pretrained(tiny("wider"))
    config.quantization_config = {"load_in_4bit": True, "quant_method": "bitsandbytes"}
    config.save_pretrained("stored")
    in_four = estimated(tiny("wider"), LORA, "model.quantize=4bit").weights
    assert estimated("stored", LORA).weights == in_four < estimated(tiny("wider"), LORA).weights


def test_a_cpu_that_seems_too_small_gets_a_warning(train, monkeypatch, capsys):
    monkeypatch.setattr("forktune.engine.loading.memory.free_memory_bytes", lambda device: 1000)
    assert train("llama").summary["steps"] == 2
    assert "of the machine's memory is free" in capsys.readouterr().err


def in_proportion(kind, **settings):
    """A 32nd of Llama 3 8B's widths."""
    sizes = Stack(128, 448, 2, 4).settings | {"num_key_value_heads": 1}
    return lambda: text_model(kind, **sizes | settings)


EXPERTS = {"num_experts": 16, "num_experts_per_tok": 8, "moe_intermediate_size": 48}
MAMBA = {
    "num_experts_per_tok": 0,
    "mamba_n_heads": 4,
    "mamba_d_head": 64,
    "mamba_d_state": 128,
    "shared_intermediate_size": 448,
}
SHAPES = {
    "llama": in_proportion(transformers.LlamaConfig),
    "no grouped keys": in_proportion(transformers.LlamaConfig, num_key_value_heads=4),
    "wide heads": in_proportion(transformers.Qwen3Config, head_dim=64, num_key_value_heads=2),
    "soft cap": in_proportion(transformers.Gemma2Config, head_dim=32, sliding_window=64),
    "experts": in_proportion(transformers.Qwen3MoeConfig, head_dim=64, **EXPERTS),
    "delta rule": lambda: random_models.qwen3_5(Size(Stack(256, 896, 2, 2), key_value_heads=1)),
    "mamba": in_proportion(
        transformers.GraniteMoeHybridConfig, layer_types=["mamba", "attention"], num_local_experts=0, **MAMBA
    ),
}


@pytest.mark.parametrize("with_lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_tokens_estimate_is_near_the_bytes_that_a_pass_keeps(shape, with_lora):
    folder = random_models.write(SHAPES[shape](), Path("model"))
    trainable = Trainable(LoraOptions(r=1, alpha=1)) if with_lora else EVERYTHING
    policy = policy_for(folder, Fork([1, 20], []), "shared", trainable, torch.bfloat16)

    def kept(length):
        with support.kept_for_backward() as sizes:
            policy.score([Fork([20] * 2 * length, support.answers(*[[30] * length] * 2))])
        return sum(sizes.values())

    counted = (kept(512) - kept(256)) / (4 * 256)  # the difference leaves out the weights
    estimate = estimated(folder, *["model.lora={r: 1}"] * with_lora, value_bytes=2).per_token
    assert 0.65 < counted / estimate < 1.1

    def kept_by_short_rows(count):
        with support.kept_for_backward() as sizes:
            policy.score([Fork([20 + own] * 50, support.answers([30] * 20, [31] * 20)) for own in range(count)])
        return sum(sizes.values())

    # A recurrent layer pads each prompt and each answer to a whole chunk, and keeps a state for it.
    counted = (kept_by_short_rows(8) - kept_by_short_rows(4)) / (4 * 90)
    assert 0.65 < counted / estimate < (1.5 if shape in ("delta rule", "mamba") else 1.1)


def test_a_sampled_token_is_charged_its_keys_and_values_alone():
    settings = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}  # Qwen3 0.6B's
    transformers.Qwen3Config(hidden_size=1024, num_hidden_layers=28, **settings).save_pretrained("qwen")
    assert estimated("qwen", LORA, value_bytes=2).per_sampled_token.cached == 112 * 2**10


def test_a_node_shards_the_weights_and_a_group_the_activations(tiny, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    whole = estimated(tiny("llama"))
    spread = estimated(tiny("llama"), "train.shard=node", "train.sequence_parallel=2", devices=16)
    assert (spread.held, spread.per_token) == (whole.held / 4, whole.per_token / 2)
