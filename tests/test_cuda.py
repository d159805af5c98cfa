"""The CUDA path against the CPU's. Each test starts a process that sees the devices, which conftest.py hides."""

import functools
import math
import os
import subprocess
import sys

import pytest

from tests import support
from tests.support import GRPO, LORA, PPO, SGD, Run, close

pytestmark = pytest.mark.slow

WITH_DEVICES = {"CUDA_VISIBLE_DEVICES": os.environ["FORKTUNE_TEST_DEVICES"], "NVIDIA_TF32_OVERRIDE": "0"}
CASES = [
    ("llama",),
    ("mistral", LORA, "train.gradient_checkpointing=true"),
    ("llava", "method=mdpo", LORA),
    ("paligemma",),
    ("qwen2_audio", *PPO, LORA),
    ("llama", *GRPO),
    ("gemma2", *GRPO, LORA),
    ("qwen3_5_text", *GRPO),
    ("granite4_hybrid", LORA),
]


@functools.cache
def has_cuda():
    probe = [sys.executable, "-c", "import torch; torch.zeros(1).cuda()"]
    return subprocess.run(probe, env=os.environ | WITH_DEVICES, capture_output=True).returncode == 0


@pytest.fixture
def on_cuda(configure):
    if not has_cuda():
        pytest.skip("needs a CUDA device")

    def trained(family, *overrides):
        done = support.command(
            "engine.train", configure(family), *overrides, "output_dir=cuda", env=os.environ | WITH_DEVICES
        )
        assert done.returncode == 0, done.stderr
        assert (Run("cuda").summary["device"], Run("cuda").summary["layout"]) == ("cuda", "shared")
        return Run("cuda")

    return trained


@pytest.mark.parametrize("case", CASES, ids=str)
def test_float32_ends_at_the_cpus_weights(on_cuda, train, case):
    on_cpu = train(*case, *SGD)
    assert on_cpu.metrics[0]["grad_norm"] > 0
    close(on_cuda(*case, *SGD, "model.dtype=float32").weights, on_cpu.weights)


@pytest.mark.parametrize(
    "setting",
    [
        "model.quantize=null",
        "model.quantize=8bit",
        "model.quantize=4bit",
        "model.dtype=float16",
        "train.optimizer=adamw_8bit",
    ],
)
def test_16_bits_start_at_ln_2_and_learn(on_cuda, setting):
    metrics = on_cuda("wider", LORA, setting, "train.epochs=3").metrics
    assert metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-3) and metrics[-1]["loss"] < 0.4
