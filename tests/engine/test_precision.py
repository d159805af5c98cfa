"""float16 with loss scaling, the 8-bit optimizer, and the fused kernels of CUDA."""

import os
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from forktune import InputError, load_config
from forktune.data.fork import Fork
from forktune.engine.distributed import loss_scale
from forktune.engine.distributed.loss_scale import LossScale
from forktune.engine.distributed.process_group import ProcessGroup
from forktune.engine.distributed.updater import Updater
from forktune.engine.errors import NotFinite
from forktune.models.options import LoraOptions, Trainable
from forktune.models.patches import fused_norm, gating
from forktune.models.self_check.layers import form_of_norm, gating_differs
from tests import support
from tests.engine.test_memory import estimated
from tests.models.test_scoring import policy_for
from tests.simulated_cuda import simulated_cuda
from tests.support import GRPO, LORA, SGD, close, plain_model

FLOAT16 = "model.dtype=float16"


def update_of(run, start):
    return torch.cat([(run.weights[name] - start[name]).flatten() for name in sorted(start)])


def starting_at(factor):
    return patch.object(LossScale.__new__, "__defaults__", (factor, 0))


@pytest.mark.parametrize("factor", [2.0**12, 2.0**24], ids=["the usual scale", "one that overflows"])
@pytest.mark.parametrize("method", [(), (*GRPO, "train.steps=1", "rollout.max_new_tokens=1")], ids=["dpo", "grpo"])
def test_float16_makes_the_update_of_float32_and_skips_none(train, factor, method):
    settings = ("llama", *method, *SGD, "train.learning_rate=1e-3")
    start, expected = train(*settings, "train.learning_rate=0").weights, train(*settings)
    with starting_at(factor), support.counted(Updater, "step") as steps:
        found = train(*settings, FLOAT16)
    assert steps.call_args.args[0].loss_scale.factor < 2**24
    ours, theirs = update_of(found, start), update_of(expected, start)
    assert (ours - theirs).norm() < 0.02 * theirs.norm()
    assert found.metrics[0]["grad_norm"] == pytest.approx(expected.metrics[0]["grad_norm"], rel=0.01)


def test_the_scale_keeps_a_small_gradient_from_rounding_away(train):
    settings = ("llama", "loss.beta=1e-7", "train.steps=1")
    expected = train(*settings).metrics[0]["grad_norm"]
    assert train(*settings, FLOAT16).metrics[0]["grad_norm"] == pytest.approx(expected, rel=0.02)
    with starting_at(1.0):
        assert train(*settings, FLOAT16).metrics[0]["grad_norm"] != pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("setting", [FLOAT16, "train.optimizer=adamw_8bit"])
def test_a_run_resumes_to_the_same_bits(train, monkeypatch, setting):
    monkeypatch.setattr(loss_scale, "_UPDATES_BEFORE_GROWTH", 2)
    settings = ("wider", setting, "train.schedule=constant")
    with support.counted(Updater, "step") as steps:
        whole = train(*settings, "train.steps=5")
        scale = steps.call_args.args[0].loss_scale
        train(*settings, "train.steps=3", "output_dir=parts")
        support.assert_same_run(train(*settings, "train.steps=5", "output_dir=parts"), whole)
    assert steps.call_args.args[0].loss_scale == scale != LossScale()


@pytest.fixture
def overflowing(tiny):
    """As in Gemma 3, a layer's output is beyond float16."""
    model = plain_model(tiny("llama"))
    model.model.layers[0].mlp.down_proj.weight.data[0] *= 5e4
    model.save_pretrained("large")
    support.renderer_for(tiny("llama")).tokenizer.save_pretrained("large")
    return "llama", "model.name=./large", LORA


def test_a_t4_takes_float32_for_a_model_that_overflows(train, overflowing, capsys):
    on_cpu = train(*overflowing, *SGD)
    with simulated_cuda(has_bfloat16=False):
        on_t4 = train(*overflowing, *SGD)
    assert "model.layers.0.mlp.down_proj" in capsys.readouterr().err
    assert support.read_json(on_t4.path / "run.json")["dtype"] == "float32"
    close(on_t4.weights, on_cpu.weights)


def test_float16_is_refused_for_a_model_that_overflows(train, overflowing):
    with pytest.raises(InputError, match=r"float16 cannot hold this model, as the output of model\.layers\.0\.mlp"):
        train(*overflowing, FLOAT16)


def test_a_run_that_began_in_float32_stays_in_it_on_a_t4(train):
    train("llama", "output_dir=run")
    with simulated_cuda(has_bfloat16=False):
        assert (
            support.read_json(train("llama", "output_dir=run", "train.steps=3").path / "run.json")["dtype"] == "float32"
        )


def test_after_an_overflow_in_the_forward_pass_the_advice_works(train, monkeypatch):
    with monkeypatch.context() as patches, pytest.raises(NotFinite) as failure:
        support.at_update(patches, 2, lambda: float("nan"))
        with starting_at(1.0):
            train("llama", FLOAT16, "output_dir=run")
    assert "resumes with model.dtype=float32" in " ".join(failure.value.__notes__)
    assert train("llama", "model.dtype=float32", "output_dir=run").summary["steps"] == 2


def test_8_bit_adamw_follows_adamw_with_a_quarter_of_its_state(train, tiny):
    settings = ("wider", "train.steps=4", "train.learning_rate=1e-4", "train.weight_decay=0.1")
    start, expected = train(*settings, "train.learning_rate=0").weights, train(*settings)
    found = train(*settings, "train.optimizer=adamw_8bit")
    ours, theirs = update_of(found, start), update_of(expected, start)
    assert 0 < (ours - theirs).norm() < 0.05 * theirs.norm()

    slots = load_file(next(found.path.glob("checkpoints/step-4/optimizer.safetensors")))
    assert slots["model.model.layers.0.mlp.up_proj.weight/state1"].dtype == torch.uint8
    assert slots["model.model.embed_tokens.weight/state1"].dtype == torch.float32
    state = sum(slot.nbytes for name, slot in slots.items() if "/state" in name or "/absmax" in name)
    gradients = sum(weight.nbytes for weight in start.values())
    # Weights of under 4,096 values keep 32 bits, which counts only in so small a model.
    assert estimated(tiny("wider"), "train.optimizer=adamw_8bit").training == pytest.approx(state + gradients, rel=0.08)


def test_8_bit_adamw_cannot_be_sharded():
    with pytest.raises(InputError, match="adamw_8bit cannot be sharded"):
        load_config({"model": {"name": "any"}, "train": {"optimizer": "adamw_8bit", "shard": True}})


@pytest.mark.parametrize("own", [{}, {"PYTORCH_CUDA_ALLOC_CONF": "a:1"}, {"PYTORCH_ALLOC_CONF": "a:1"}], ids=str)
def test_segments_are_expandable_unless_the_user_has_set_the_allocator(own):
    others = {name: value for name, value in os.environ.items() if "ALLOC_CONF" not in name}
    with patch.dict(os.environ, others | own, clear=True):
        ProcessGroup()
        settings = {name: value for name, value in os.environ.items() if "ALLOC_CONF" in name}
    assert settings == (own or {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("family", "form"), [("llama", 0), ("qwen3", 0), ("gemma2", 1), ("qwen3_5_text", 1)])
def test_a_gpu_fuses_each_norm_in_its_own_form(tiny, family, form, dtype):
    with simulated_cuda():
        model = policy_for(tiny(family), Fork([1, 20], []), "auto", dtype=dtype, device="cuda").scorer.model
    norms = [layer for layer in model.modules() if type(layer).__name__.endswith("RMSNorm")]
    assert {layer.forward.__func__ for layer in norms} == {fused_norm.FORMS[form]}


def test_a_norm_of_another_form_or_a_kernel_without_a_gradient_is_not_fused(tiny, monkeypatch):
    norm = plain_model(tiny("llama")).model.norm
    arguments = (torch.device("cpu"), torch.bfloat16)
    assert form_of_norm(norm, *arguments) is fused_norm.FORMS[0]

    class EpsilonOutsideTheRoot(type(norm)):
        def forward(self, x):
            return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)

    assert form_of_norm(EpsilonOutsideTheRoot(32), *arguments) is None
    monkeypatch.setattr(torch, "rms_norm", lambda x, *more, sound=torch.rms_norm: sound(x.detach(), *more) + 0 * x)
    assert form_of_norm(norm, *arguments) is None


def test_a_gate_that_fails_its_check_is_not_used(tiny, capsys):
    def gatings():
        lora = Trainable(LoraOptions(4, 8))
        model = policy_for(tiny("llama"), Fork([1, 20], []), "auto", lora, device="cuda").scorer.model
        return [layer.gating for layer in model.modules() if hasattr(layer, "gating")]

    wrong = gating.PLAIN._replace(
        backward=lambda gate, x, gradient: (0 * gate, *gating.PLAIN.backward(gate, x, gradient)[1:])
    )
    with simulated_cuda():
        assert len(gatings()) == 2
        with patch.object(gating, "compiled", lambda: wrong):
            assert gatings() == []
    assert "The feed-forward gate will not be fused" in capsys.readouterr().err


@pytest.mark.slow
def test_the_compiled_gate_is_right_in_bfloat16_and_serves_every_shape():
    """A CPU compiles the same graphs, to C++ in place of Triton."""
    compiled = gating.compiled()
    assert gating_differs(compiled, torch.device("cpu"), torch.bfloat16) is None
    gate, x = torch.randn(2, 3, 5, 7, dtype=torch.bfloat16)
    with torch.compiler.set_stance("fail_on_recompile"), torch.no_grad():
        close(compiled.forward(gate, x).float(), torch.nn.functional.silu(gate.float()) * x, 0.03)
