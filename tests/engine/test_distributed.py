"""Two real processes on loopback against one."""

import contextlib
import json
import socket
from pathlib import Path

import pytest

from forktune.engine import load_config, run
from tests import support
from tests.support import GRPO, LORA, MODPO, PPO, SGD, VARIED_REWARD, Run, close, plain_model

# Seven rows train in batches of 3, 3 and 1: some ranks get only text, fewer micro-batches, or nothing at all.
COMMON = [*SGD, "train.batch_size=3", "train.micro_batch_tokens=40", "data.eval=0.3"]
CASES = {
    "dpo": ("llava", "model.train_projector=true", "model.train_encoder=true", "train.max_grad_norm=0.5"),
    "mdpo": ("idefics2", "method=mdpo", LORA, "train.layout=padded"),
    "modpo": ("llama", *MODPO, LORA, "train.gradient_checkpointing=true"),
    "sft": ("gpt2", "method=sft"),
    "reward": ("llava", "method=reward", LORA),
    "ppo": ("qwen2_audio", *PPO, VARIED_REWARD, LORA, "model.train_projector=true"),
    "grpo": ("llama", *GRPO, "rollout.max_new_tokens=24"),
    "experts": ("mixtral", "model.lora={r: 4, experts: true}"),
    "tokens": ("llama3", "model.lora={r: 4, tokens: [y, '</s>']}", "train.gradient_checkpointing=true"),
    "tower": ("llava", "model.lora={r: 4, encoder: true, tokens: [y]}"),
}


def launch(*arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    done = support.command(
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        *arguments,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-6000:]


def write_cases(configure):
    files = {
        name: (configure(family, support.pairs(family, 10)), [*COMMON, *own]) for name, (family, *own) in CASES.items()
    }
    files["adam"] = configure(), ["train.schedule=constant", "train.batch_size=3", "train.learning_rate=1e-4"]
    return files


@pytest.fixture(
    scope="module",
    params=[pytest.param(name == "fsdp", id=name, marks=pytest.mark.xdist_group(name)) for name in ("ddp", "fsdp")],
)
def on_two_ranks(request, tmp_path_factory, tiny):
    """Train every case in one launch, since starting the processes takes longer than any of them."""
    folder = tmp_path_factory.mktemp("ranks")
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patched:
        patched.setenv("FORKTUNE_CACHE", str(folder / ".cache"))
        files = write_cases(support.config_writer(tiny))
        sharding = f"train.shard={json.dumps(request.param)}"
        configs = [
            (file, [*overrides, sharding, f"output_dir=two/{name}"]) for name, (file, overrides) in files.items()
        ]
        launch(Path(__file__).with_name("ranks.py"), json.dumps(configs))
    return folder, files, request.param


@pytest.mark.parametrize("name", [*CASES, "adam"])
def test_two_processes_match_one_and_resume_on_one(on_two_ranks, name, monkeypatch):
    folder, files, shard = on_two_ranks
    monkeypatch.chdir(folder)
    file, overrides = files[name]
    run(load_config(file, [*overrides, f"output_dir=one/{name}"]))
    one, two = Run(f"one/{name}"), Run(f"two/{name}")
    close(two.weights, one.weights, 1e-5)
    close(plain_model(two.final).state_dict(), plain_model(one.final).state_dict(), 1e-5)
    for found, expected in zip(two.metrics, one.metrics, strict=True):
        # An accuracy is a comparison of two numbers that are equal, up to rounding, before the first update.
        assert {k: v for k, v in found.items() if "accuracies" not in k} == pytest.approx(
            {k: v for k, v in expected.items() if "accuracies" not in k}, abs=1e-4, rel=1e-4
        )
    assert [s["response"] for s in two.samples] == [s["response"] for s in one.samples]
    held = [float((two.path / f"held-by-{rank}").read_text()) for rank in (0, 1)]
    assert held == pytest.approx([0.5, 0.5] if shard else [1, 1], abs=0.02)
    for where in ("one", "two"):
        run(load_config(file, [*overrides, "train.steps=4", f"output_dir={where}/{name}"]))
    close(two.weights, one.weights, 1e-5)
