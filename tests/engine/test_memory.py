"""The estimate of memory against real tensors, and what `train` does with it."""

import os
from unittest.mock import Mock

import pytest
import torch
import transformers

from forktune.engine import load_config
from forktune.engine.loading.memory import RowSizes, estimate
from forktune.engine.loading.model_plan import plan_training
from forktune.engine.loading.user_code import load_user_code
from forktune.models import families
from forktune.models.files import locate
from tests import support
from tests.support import LORA, PPO, plain_model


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
    assert growth("llama") == 0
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
