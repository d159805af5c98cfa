"""The start-up checks, against faults that are planted in each shortcut."""

import contextlib
import dataclasses
import math
import re

import pytest
import torch

from forktune import InputError
from forktune.engine.errors import RunFailure
from forktune.models.attention import packed_attention
from forktune.models.attention.packing import Segment
from forktune.models.options import LoraOptions, Trainable
from forktune.models.patches import fused_linear
from forktune.models.scoring import layouts
from forktune.models.towers import items
from forktune.models.towers.check import splitting_differs
from tests import support
from tests.models.test_families import rows_of
from tests.models.test_scoring import assert_matches, forks_for, policy_for
from tests.support import LORA, close, plain_model
from tests.tiny import MEDIA_FAMILIES
from tests.twins import TWINS

ADAPTER = Trainable(LoraOptions(r=4, alpha=8))
PRECISIONS = {
    "float32": {},
    "bfloat16": {"dtype": torch.bfloat16},
    "8 bits": {"quantize": "8bit"},
    "8 bits in bfloat16": {"quantize": "8bit", "dtype": torch.bfloat16},
    "4 bits": {"quantize": "4bit"},
}


def ten_forks(folder):
    prompts = ["?", "aa", "a" * 40, "Say 1", "Why is the sky blue?", "1 + 1", "\n\n", "é", "yes no " * 9, "The end."]
    return support.forks_of(folder, [{"prompt": f"{text}.", "chosen": "y", "rejected": "n"} for text in prompts])


def plant(monkeypatch, change):
    """Pass each segment of a packed row through `change`, with its number."""

    def shared(*arguments, sound=layouts.shared):
        inputs = sound(*arguments)
        segments = [change(segment) for segment in inputs.packing.segments]
        return dataclasses.replace(inputs, packing=dataclasses.replace(inputs.packing, segments=segments))

    monkeypatch.setattr(layouts, "shared", shared)
    monkeypatch.setattr("forktune.models.self_check.attention.tiles_differ", lambda *_: None)  # it would see it first


def one_token_of_the_answer_before(segment):
    """The faintest leak: the token before the segment takes the place of its prefix's first."""
    if not segment.prefix:
        return segment
    first, *others = segment.prefix
    return Segment(segment.tokens, [range(segment.tokens[0] - 1, segment.tokens[0]), first[1:], *others])


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", ["wider", "qwen3_moe"])
def test_a_sound_layout_passes_on_every_row(tiny, family, precision):
    if family == "qwen3_moe" and precision == "4 bits":
        pytest.skip("its layers are narrower than a 4-bit block")
    for fork in ten_forks(tiny(family)):
        plan = policy_for(tiny(family), fork, "auto", ADAPTER, **PRECISIONS[precision]).plan
        assert (plan.layout, plan.logits) == ("shared", "chunked")


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("leak", ["whole", "one token"])
def test_a_planted_leak_is_caught_on_every_row(tiny, monkeypatch, capsys, leak, precision):
    if leak == "whole":
        monkeypatch.setattr(packed_attention, "install", lambda model: None)
    else:
        plant(monkeypatch, one_token_of_the_answer_before)
    forks = ten_forks(tiny("wider"))
    for fork in forks:
        assert not policy_for(tiny("wider"), fork, "auto", ADAPTER, **PRECISIONS[precision]).plan.shared
    assert capsys.readouterr().err.count("sees tokens of other answers") == len(forks)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_wrong_positions_and_an_unknown_logit_transform_are_caught(tiny, monkeypatch, capsys, precision):
    monkeypatch.setattr(
        "forktune.models.scoring.scorer.packed_position_ids",
        lambda packing, given, device: packing.unpacked_positions[None],
    )
    monkeypatch.setattr("forktune.models.families.finish_logits", lambda config, logits: logits * 1.001)
    plan = policy_for(tiny("wider"), ten_forks(tiny("wider"))[0], "auto", ADAPTER, **PRECISIONS[precision]).plan
    assert (plan.layout, plan.logits) == ("padded", "scored")
    assert "do not get their own positions" in capsys.readouterr().err


def test_the_fallbacks_give_plain_results(tiny, monkeypatch):
    monkeypatch.setattr(packed_attention, "install", lambda model: None)
    monkeypatch.setattr("forktune.models.families.finish_logits", lambda config, logits: logits)
    forks = forks_for(tiny, "gemma2")
    policy = policy_for(tiny("gemma2"), forks[0], "auto")
    assert (policy.plan.layout, policy.plan.logits) == ("padded", "scored")
    assert_matches(policy, plain_model(tiny("gemma2")), forks)


def raising(error):
    def fail(*arguments, **options):
        raise error

    return fail


def test_our_own_fault_is_not_blamed_on_the_model(train, monkeypatch, capsys):
    monkeypatch.setattr(layouts, "shared", raising(IndexError("planted")))
    assert train("llama").summary["layout"] == "padded"
    assert "a fault of Forktune's and is worth a report (IndexError at test_self_check.py" in capsys.readouterr().err
    with pytest.raises(IndexError, match="planted"):
        train("llama", "train.layout=shared")


def test_running_out_of_memory_is_reported_as_that(train, monkeypatch):
    monkeypatch.setattr(layouts, "shared", raising(torch.OutOfMemoryError("planted")))
    with pytest.raises(RunFailure, match="Out of memory on a single row, at start-up"):
        train("llama")


def test_a_model_that_cannot_share_says_why(train, capsys, monkeypatch):
    monkeypatch.setattr("forktune.models.families.recurrent_layers", lambda model: [])  # as for an unknown kind
    train("qwen3_5_text")
    assert "linear attention layers are recurrent" in capsys.readouterr().err
    with pytest.raises(InputError, match="attention code of its own"):
        train("bloom", "train.layout=shared")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("fault", ["order", "error"])
def test_a_tower_that_cannot_be_split_is_not_cached(train, monkeypatch, capsys, failed_checks, fault, dtype):
    settings = ("llava", LORA, f"model.dtype={dtype}", "method=sft", "train.steps=1")
    sound = train(*settings).metrics[0]["loss"]
    assert failed_checks == []

    def in_reverse(tower, arguments, calls=items._calls):
        return reversed(list(calls(tower, arguments)))

    monkeypatch.setattr(items, "_calls", in_reverse if fault == "order" else raising(KeyError("planted")))
    close(train(*settings).metrics[0]["loss"], sound, 1e-5 if dtype == "float32" else 1e-2)
    assert "The outputs of CLIPVisionModel will not be cached" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("fault", ["gate", "gradient"])
def test_a_wrong_fused_layer_is_not_used(train, monkeypatch, capsys, fault, dtype):
    def backward_without_a(ctx, gradient, backward=fused_linear._FusedFunction.backward):
        *before, of_a, of_b, of_gate = backward(ctx, gradient)
        return *before, None if of_a is None else of_a * 0.99, of_b, of_gate

    if fault == "gate":
        monkeypatch.setattr("forktune.models.patches.gating.silu", lambda x: torch.nn.functional.gelu(x))
    else:
        monkeypatch.setattr(fused_linear._FusedFunction, "backward", staticmethod(backward_without_a))
    metrics = train("llama", LORA, f"model.dtype={dtype}").metrics
    assert "Using peft's own layers" in capsys.readouterr().err
    assert metrics[0]["loss"] == pytest.approx(math.log(2))


@pytest.mark.parametrize("family", [*MEDIA_FAMILIES, *(name for name, twin in TWINS.items() if twin.media)])
def test_checking_a_tower_runs_only_its_first_block(train, monkeypatch, family):
    if family in TWINS:
        TWINS[family].skip_unless_installed()
    called = set()

    def watched(tower, forward, arguments):
        with contextlib.ExitStack() as hooks:
            for name, layer in tower.named_modules():
                if isinstance(layer, torch.nn.Linear):
                    hooks.enter_context(layer.register_forward_hook(lambda *_, name=name: called.add(name)))
            return splitting_differs(tower, forward, arguments)

    monkeypatch.setattr("forktune.models.towers.cache.splitting_differs", watched)
    rows = rows_of(family) if family in TWINS else support.pairs(family, 4)
    train(family, support.LORA, "train.steps=1", rows=rows)
    block_numbers = set(re.findall(r"(?:layers?|blocks|conformer)\.(\d+)\.", " ".join(called)))
    assert block_numbers == (set() if family == "gemma4_12b" else {"0"})  # that one has no towers
