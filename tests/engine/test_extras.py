"""The optional packages: bitsandbytes and TensorBoard."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import GRPO, LORA, MODPO, PPO, SGD, close, forks_of, pairs, plain_logps


@pytest.mark.parametrize("bits", ["8bit", "4bit"])
def test_quantised_runs_start_at_ln_2_and_learn_in_every_method(train, bits):
    settings = ("wider", LORA, f"model.quantize={bits}")
    metrics = train(*settings, "train.epochs=3").metrics
    assert metrics[0]["loss"] == pytest.approx(0.693147, abs=1e-5) and metrics[-1]["loss"] < 0.4
    for method in (PPO, GRPO, MODPO, ["method=reward"], ["method=sft"]):
        first = train(*settings, *method, "train.steps=1").metrics[0]
        assert first["grad_norm"] > 0 and first.get("kl/mean", 0) == 0
    assert train("llava", *settings[1:], "method=mdpo").metrics[0]["loss"] == pytest.approx(3 * 0.693147, abs=1e-5)


@pytest.mark.parametrize("has_avx512_bf16", [False, True])
def test_a_4_bit_update_is_pefts_on_any_cpu(train, tiny, monkeypatch, has_avx512_bf16):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: has_avx512_bf16)
    rows = pairs(count=4)
    settings = ("wider", "method=sft", LORA, "model.quantize=4bit", *SGD)
    start = train(*settings, "train.learning_rate=0", rows=rows)
    tuned = train(*settings, "train.learning_rate=1", rows=rows)

    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny("wider"), quantization_config=nf4, device_map="cpu")
    model = peft.PeftModel.from_pretrained(base, start.final, is_trainable=True).train()
    logps = torch.cat([plain_logps(model, fork, fork.answers[0]) for fork in forks_of(start.final, rows)])
    (-logps.mean()).backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    close(load_file(f"{tuned.final}/adapter_model.safetensors"), peft.get_peft_model_state_dict(model))


def test_tensorboard_gets_the_metrics(train):
    trained = train("llama", "train.log_with=[tensorboard]")
    events = EventAccumulator(str(next(trained.path.rglob("events.out.*")))).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [
        (m["step"], pytest.approx(m["loss"])) for m in trained.metrics
    ]
