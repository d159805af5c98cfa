"""Whole runs on a simulated CUDA device. tests/test_cuda.py has those that need a real one."""

from unittest.mock import patch

import pytest
import torch

from forktune import InputError, load_config, run
from forktune.engine.config.method_specs import METHODS
from forktune.engine.distributed.updater import Updater
from forktune.models.build import build_model
from tests import support
from tests.simulated_cuda import simulated_cuda
from tests.support import GRPO, LORA, MODPO, PPO, SGD, VARIED_REWARD, close

GROUPS = (VARIED_REWARD, "rollout={max_new_tokens: 4, samples_per_prompt: 3, mask_truncated: false}")
CASES = {
    "sft": ("gpt2",),
    "reward": ("llava", LORA),
    "dpo": ("mistral", LORA, "train.gradient_checkpointing=true"),
    "mdpo": ("idefics2", LORA, "model.train_projector=true"),
    "modpo": ("mixtral", *MODPO),
    "kto": ("paligemma", LORA),
    "ppo": ("qwen2_audio", *PPO, VARIED_REWARD, LORA),
    "grpo": ("llama", *GRPO),
    "dapo": ("llama", *GROUPS, LORA, "train.micro_batch_tokens=16"),
    "dr_grpo": ("llava", *GROUPS, LORA),
    "gspo": ("gemma2", *GROUPS),
    "cispo": ("idefics3", *GROUPS, LORA),
    "rloo": ("llama3", *GROUPS, "model.lora={r: 4, tokens: [y]}"),
    "distill": ("llava", LORA, "rollout.max_new_tokens=4", "teacher.prompt='{prompt} Say yes.'"),
}


def test_the_device_refuses_mixed_tensors_and_counts_waits():
    with simulated_cuda() as device:
        on_gpu = torch.ones(3, device="cuda") * 2
        assert on_gpu.device.type == "cuda" and not device.waits
        assert on_gpu.sum().item() == 6 and on_gpu.cpu().device.type == "cpu"
        assert device.waits == {"tests/test_simulated_cuda.py": 2}
        with pytest.raises(RuntimeError, match="same device"):
            on_gpu + torch.ones(3)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_keeps_the_shared_layout_and_ends_at_the_cpus_weights(train, method, failed_checks):
    family, *settings = CASES[method]
    rows = support.labelled(family, 5) if method == "kto" else support.pairs(family, 5)
    settings += [f"method={method}", *SGD, "model.dtype=float32", "data.eval=0.2"]
    on_cpu = train(family, *settings, rows=rows)
    with simulated_cuda() as device, support.counted(Updater, "__init__") as updaters:
        on_gpu = train(family, *settings, rows=rows)
    assert (on_gpu.summary["device"], on_gpu.summary["layout"]) == ("cuda", "shared")
    plan = updaters.call_args.args[1].plan
    assert failed_checks == [] and plan.logits == "chunked"
    assert plan.continuous_batching == plan.cuda_graphs == (method != "reward")  # the others answer held-out rows
    assert plan.reuses_prefix_kv == METHODS[method].samples_responses
    assert device.kernels > 0 and max(metrics.get("grad_norm", 0) for metrics in on_cpu.metrics) > 0
    close(on_gpu.weights, on_cpu.weights)


def of_second_step(configure, rows, *settings):
    """Return the waits and the attention kernels of a step in bfloat16."""
    counts = {}

    def at_end_of(step, metrics):
        counts[step] = device.waits.copy(), device.attention.copy()
        device.reset()

    config = load_config(configure("llama", rows), [LORA, "train.steps=3", "train.save_every=9", *settings])
    with simulated_cuda() as device:
        run(config, on_step=at_end_of)
    return counts[2]


def test_every_answer_gets_the_flash_kernel_after_a_common_prefix_too(configure):
    rows = [row | {"system": "A prefix for every prompt."} for row in support.ranked(count=12)]
    _, attention = of_second_step(configure, rows, "data.pairs=all")
    assert set(attention) == {"flash"}


def test_float32_never_gets_the_kernel_that_holds_all_scores(configure):
    _, attention = of_second_step(configure, support.pairs(count=12), "model.dtype=float32")
    assert set(attention) == {"efficient"}


@pytest.mark.parametrize(
    ("method", "most_waits"), [("sft", 5), ("dpo", 17), ("reward", 7), ("kto", 33), ("ppo", 34), ("rloo", 14)]
)
def test_the_hosts_waits_do_not_grow_with_the_rows_of_a_pass(configure, method, most_waits):
    def waits(size):
        rows = support.labelled("llama", 3 * size) if method == "kto" else support.pairs(count=3 * size)
        online = {"ppo": (*PPO, VARIED_REWARD, f"ppo.minibatch_size={size}"), "rloo": GROUPS}.get(method, ())
        settings = [f"train.batch_size={size}", "train.learning_rate=1e-4"]  # so that the ratio guard skips nothing
        return of_second_step(configure, rows, f"method={method}", *online, *settings)[0]

    few, many = waits(2), waits(8)
    assert few == many and few.total() <= most_waits


def test_a_sampled_token_waits_once(configure):
    rows = support.pairs(count=12)
    short, _ = of_second_step(configure, rows, "method=rloo", *GROUPS, "rollout.max_new_tokens=4")
    long, _ = of_second_step(configure, rows, "method=rloo", *GROUPS, "rollout.max_new_tokens=7")
    assert (long - short).total() == 3


@pytest.mark.parametrize(
    ("has_bfloat16", "asked", "dtype", "warning"),
    [
        (True, "auto", torch.bfloat16, None),
        (False, "auto", torch.float16, None),
        (False, "bfloat16", torch.bfloat16, "only emulates bfloat16"),
    ],
)
def test_the_dtype_follows_the_gpu(train, capsys, has_bfloat16, asked, dtype, warning):
    with simulated_cuda(has_bfloat16=has_bfloat16), support.counted(Updater, "step") as steps:
        train("llama", f"model.dtype={asked}", "train.steps=1")
    assert steps.call_args.args[0].policy.scorer.dtype == dtype
    said = capsys.readouterr().err
    assert warning in said if warning else "This GPU" not in said


def test_a_run_that_cannot_fit_stops_before_it_loads_weights(train):
    with (
        simulated_cuda(free_bytes=100_000),
        patch("forktune.engine.loading.models.build_model", wraps=build_model) as builds,
        pytest.raises(InputError, match=r"of the GPU's memory is free.*train\.shard"),
    ):
        train("llama")
    assert not builds.called


def test_a_run_that_may_not_fit_is_warned(train, capsys):
    with simulated_cuda(free_bytes=2**30):
        assert train("llama", "train.steps=1").summary["steps"] == 1
    assert "may not fit" in capsys.readouterr().err
