"""Quantised weights: those of `model.quantize`, and checkpoints that are stored so."""

import json
import logging
import math
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from forktune import InputError
from forktune.engine import check, export
from tests.support import (
    GRPO,
    LORA,
    MODPO,
    PPO,
    SGD,
    close,
    forks_of,
    pairs,
    plain_logprobs,
    plain_model,
    summed_logprobs,
)

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
INT8 = {"load_in_8bit": True, "llm_int8_threshold": 0.0}


def quantised(folder, settings, **options):
    config = transformers.BitsAndBytesConfig(**settings)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cpu", **options
    )


@pytest.mark.parametrize("bits", ["8bit", "4bit"])
def test_quantised_runs_start_at_ln_2_and_learn_in_every_method(train, bits):
    settings = ("wider", LORA, f"model.quantize={bits}")
    metrics = train(*settings, "train.epochs=3").metrics
    assert metrics[0]["loss"] == pytest.approx(0.693147, abs=1e-5) and metrics[-1]["loss"] < 0.4
    for method in (PPO, GRPO, MODPO, ["method=reward"], ["method=sft"]):
        first = train(*settings, *method, "train.steps=1").metrics[0]
        assert first["grad_norm"] > 0 and first.get("kl/mean", 0) == 0
    assert train("llava", *settings[1:], "method=mdpo").metrics[0]["loss"] == pytest.approx(3 * 0.693147, abs=1e-5)


@pytest.mark.parametrize(
    ("bits", "has_avx512_bf16", "recompute"),
    [
        ("4bit", False, False),
        ("4bit", True, False),
        ("4bit", True, True),
        ("8bit", False, False),
        ("8bit", False, True),
    ],
)
def test_a_quantised_update_is_pefts_on_any_cpu(train, tiny, monkeypatch, bits, has_avx512_bf16, recompute):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: has_avx512_bf16)
    # In 8 bits the inputs are rounded too, so a last bit that differs can move one by a whole step. A pass of one
    # padded row has exactly the arithmetic of peft's.
    rows, layout = (pairs(count=4), "shared") if bits == "4bit" else (pairs(count=1), "padded")
    settings = (
        "wider",
        "method=sft",
        LORA,
        f"model.quantize={bits}",
        f"train.gradient_checkpointing={recompute}",
        *SGD,
    )
    settings += (f"train.layout={layout}",)
    start = train(*settings, "train.learning_rate=0", rows=rows)
    tuned = train(*settings, "train.learning_rate=1", rows=rows)

    base = quantised(tiny("wider"), NF4 if bits == "4bit" else INT8)
    model = peft.PeftModel.from_pretrained(base, start.final, is_trainable=True)
    # On a CPU, 4 bits need train mode for a backward pass, and 8 bits need eval mode to round inputs as a GPU does.
    model.train(bits == "4bit")
    logprobs = torch.cat([plain_logprobs(model, fork, fork.answers[0]) for fork in forks_of(start.final, rows)])
    (-logprobs.mean()).backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    close(load_file(f"{tuned.final}/adapter_model.safetensors"), peft.get_peft_model_state_dict(model))


def test_8_bit_scores_do_not_depend_on_the_batch(train, tiny):
    model = plain_model(tiny("wider"))
    for name, weight in model.named_parameters():
        if "layernorm" in name:
            weight.data[:8] = 3.5  # these columns pass bitsandbytes' threshold of 6 for some tokens only
    model.save_pretrained("outliers")
    transformers.AutoTokenizer.from_pretrained(tiny("wider")).save_pretrained("outliers")
    settings = (
        "wider",
        "model.name=./outliers",
        LORA,
        "model.quantize=8bit",
        "train.learning_rate=0",
        "train.epochs=3",
    )
    assert [line["loss"] for line in train(*settings).metrics] == pytest.approx([math.log(2)] * 6, abs=1e-4)
    assert {line["ppo/clip_fraction"] for line in train(*settings, *PPO).metrics} == {0}


def rewritten(source, weights, settings):
    """Return a copy of a checkpoint with other weights, which its config says are quantised."""
    shutil.copytree(source, "stored")
    save_file(weights, "stored/model.safetensors", {"format": "pt"})
    config = json.loads(Path("stored/config.json").read_text()) | {"quantization_config": settings}
    Path("stored/config.json").write_text(json.dumps(config))
    return str(Path("stored").absolute())


def in_fp8(folder):
    """Return a checkpoint with a scale for each block of 16 × 16, and the model that it stands for."""
    weights = load_file(f"{folder}/model.safetensors")
    rounded = dict(weights)
    for name in [name for name in weights if name.endswith("proj.weight")]:
        blocks = weights[name].unflatten(1, (-1, 16)).unflatten(0, (-1, 16))  # [rows, 16, columns, 16]
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        codes = (blocks / scales).to(torch.float8_e4m3fn)
        weights |= {name: codes.view_as(weights[name]), f"{name}_scale_inv": scales[:, 0, :, 0].contiguous()}
        rounded[name] = (codes.float() * scales).view_as(weights[name])
    save_file(rounded, shutil.copytree(folder, "rounded") + "/model.safetensors", {"format": "pt"})
    model = plain_model("rounded")
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    return rewritten(folder, weights, settings), model


def in_mxfp4(folder):
    """Return gpt-oss's format: two 4-bit codes a byte, and a power of two for each 32 values."""
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([magnitudes, -magnitudes])
    generator = torch.Generator().manual_seed(0)
    model = plain_model(folder)
    weights = load_file(f"{folder}/model.safetensors")
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=generator)
        exponents = torch.randint(-5, -3, codes.shape[:3], generator=generator)
        weights[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        weights[f"{name}_scales"] = (exponents + 127).to(torch.uint8)
        model.get_parameter(name).data = (values[codes] * 2.0 ** exponents[..., None]).flatten(2).mT.contiguous()
    return rewritten(folder, weights, {"quant_method": "mxfp4"}), model


def in_nf4(folder):
    shutil.copytree(folder, "stored")
    quantised(folder, NF4).save_pretrained("stored")
    return str(Path("stored").absolute()), quantised(folder, NF4).dequantize(torch.float32)


@pytest.mark.parametrize("lora", [[LORA], []], ids=["lora", "whole"])
@pytest.mark.parametrize(("family", "store"), [("llama", in_fp8), ("gpt_oss", in_mxfp4), ("wider", in_nf4)])
def test_a_stored_format_trains_and_exports_as_the_weights_that_it_stands_for(
    train, tiny, monkeypatch, family, store, lora
):
    stored, model = store(tiny(family))
    model.save_pretrained("expanded")
    transformers.AutoTokenizer.from_pretrained(tiny(family)).save_pretrained("expanded")
    # As on a GPU that can compute in these formats, where transformers does not expand them unasked.
    for quantizer in ("finegrained_fp8.FineGrainedFP8HfQuantizer", "mxfp4.Mxfp4HfQuantizer"):
        monkeypatch.setattr(
            f"transformers.quantizers.quantizer_{quantizer}.validate_environment", lambda *_, **__: None
        )

    runs = [train(family, f"model.name={name}", *lora, *SGD) for name in (stored, "./expanded")]
    for key in ("logps/chosen", "grad_norm"):
        close(*([line[key] for line in run.metrics] for run in runs), 1e-3)
    export.main([str(runs[0].path), "out"])
    assert "quantization_config" not in json.loads(Path("out/config.json").read_text())
    forks = forks_of(tiny(family), pairs())
    close(summed_logprobs("out", forks), summed_logprobs(runs[1].final, forks), 1e-3)


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("gptq", [], "is quantised by gptq, which cannot be trained"),
        ("of-next-year", [], "is quantised by of-next-year"),
        ("fp8", [LORA, "model.quantize=4bit"], "is stored in fp8"),
    ],
)
def test_check_refuses_other_formats(configure, tiny, method, settings, message):
    stored = rewritten(tiny("llama"), {}, {"quant_method": method})
    with pytest.raises(InputError, match=message):
        check.main([configure("llama"), f"model.name={stored}", *settings])


@pytest.mark.parametrize("bits", ["8bit", "4bit"])
def test_a_quantised_run_asks_for_no_kernels_and_logs_no_casts(train, monkeypatch, caplog, bits):
    asked = []
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda model, **_: asked.append(model))
    caplog.set_level(logging.WARNING, "bitsandbytes")
    train("wider", LORA, f"model.quantize={bits}", "train.steps=1")
    assert not asked and "MatMul8bitLt" not in caplog.text

    quantised(train("wider", "train.steps=1").final, NF4)  # transformers does ask, unless it is told not to
    assert len(asked) == 1


@pytest.mark.parametrize(
    ("family", "stages", "saved"),
    [("wider", 1, ""), ("wider", 2, ""), ("wider", 1, "checkpoints/step-2"), ("gpt2", 1, ""), ("llava", 1, "")],
)
def test_a_4_bit_runs_export_scores_as_the_run_did(train, tiny, family, stages, saved):
    rows, start = pairs(family, 12)[8:], tiny(family)
    for _ in range(stages):
        run = train(family, f"model.name={start}", LORA, "model.quantize=4bit", eval_data=rows)
        start = run.path
    export.main([str(run.path / saved), "out"])
    assert "quantization_config" not in json.loads(Path("out/config.json").read_text())
    found = summed_logprobs("out", forks_of("out", rows))[:, 0].mean().item()
    close(found, run.summary["eval_after"]["eval/logps/chosen"])


def test_a_later_stage_starts_from_the_quantised_model_that_was_trained_or_is_refused(train):
    rows = pairs("llama", 12)[8:]
    first = train("llama", LORA, "model.quantize=4bit", eval_data=rows)
    tuned = first.summary["eval_after"]["eval/logps/chosen"]
    shutil.copytree(first.final, "copy")
    for name in (first.path, "./copy"):
        second = train("llama", f"model.name={name}", LORA, eval_data=rows)
        close(second.summary["eval_before"]["eval/logps/chosen"], tuned)

    implicit = f"rewards=[{{type: implicit, name: {first.path}, beta: 0.1}}]"
    for settings in ([f"model.name={first.path}"], [f"model.reference={first.path}"], [*MODPO, implicit]):
        with pytest.raises(InputError, match=r"quantised to 4bit.*forktune export"):
            train("llama", *settings)
    export.main([str(first.path), "out"])
    close(train("llama", "model.name=./out", eval_data=rows).summary["eval_before"]["eval/logps/chosen"], tuned)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("bits", "settings"), [("4bit", NF4), ("8bit", INT8)])
def test_a_quantised_runs_export_is_pefts_merge_onto_the_expanded_weights(train, tiny, bits, settings, dtype):
    run = train("wider", LORA, f"model.quantize={bits}", f"model.dtype={dtype}")
    export.main([str(run.path), "out"])
    base = quantised(tiny("wider"), settings, dtype=dtype).dequantize(torch.float32).float()
    merged = peft.PeftModel.from_pretrained(base, run.final).merge_and_unload()
    found = plain_model("out").state_dict()
    for name, weight in merged.state_dict().items():
        if "proj" in name:
            close(found[name], weight, 1e-6)
