"""LoRA on random weights. The first step shows the attention kernels and warms up, and the next ones are timed."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.throughput.ours import config_tree, ending_as_in
from benchmarks.throughput.presets import model_for
from benchmarks.throughput.work import Work, counting, matmul_flops
from benchmarks.throughput.workloads import MAIN, MORE, Reward, Workload, write_rows
from forktune import load_config, run
from forktune.engine.distributed.updater import Updater
from forktune.engine.loading import memory
from forktune.models.device import default_device, peak_memory_bytes

_LONG_ROLLOUTS = dataclasses.replace(MORE["rollouts-full"], samples=4, new_tokens=512)  # each takes several pages
# By the kind of model. A step has 16 prompts on a GPU.
WORKLOADS = {
    "text": {"dialogue": MAIN["dialogue"], "rollouts": MORE["rollouts"], "long-rollouts": _LONG_ROLLOUTS},
    "hybrid": {"hybrid": MORE["hybrid"]},
    "vision": {"vision": MAIN["vision"]},
    "audio": {"audio": MORE["audio"]},
}
_MAX_TIMED_STEPS = 4
_ENOUGH_SECONDS = 5

Result = dict[str, Any]


def jobs(folder: Path, size: str, kind: str) -> dict[str, Callable[[], Result]]:
    model = model_for(size, kind, folder / "model")
    rate = matmul_flops(preset=size)
    return {
        name: functools.partial(_measure, _sized(workload, size), model, folder / name, rate)
        for name, workload in WORKLOADS[kind].items()
    }


def _sized(workload: Workload, size: str) -> Workload:
    """No row comes twice, so nothing comes from a cache. There is one step more, since a last step saves the run."""
    batch_size = 2 if size == "tiny" else 16
    new_tokens = 8 if size == "tiny" else workload.new_tokens
    timed_steps = 1 if size == "tiny" else _MAX_TIMED_STEPS
    rows = batch_size * (1 + timed_steps + 1)
    return dataclasses.replace(workload, rows=rows, batch_size=batch_size, new_tokens=new_tokens)


def _measure(workload: Workload, model: str, folder: Path, matmul_rate: float) -> Result:
    folder.mkdir()
    tree = config_tree(workload, model, write_rows(workload, folder))
    config = load_config(tree | {"output_dir": str(folder / "run")})
    device = default_device()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    reward = Reward()
    marks = []  # the clock and the counts at the end of each step

    def has_timed_enough(step: int, metrics: dict[str, float]) -> bool:
        marks.append((time.perf_counter(), work.tokens, reward.sampled_tokens, work.flops, work.sampling_seconds))
        return step + 1 == workload.rows // workload.batch_size or marks[-1][0] - marks[0][0] > _ENOUGH_SECONDS

    with (
        counting() as work,
        ending_as_in(workload),
        _attention_of_first_pass() as kernels,
        patch.object(memory, "compare", wraps=memory.compare) as comparison,
    ):
        summary = run(config, rewards=[reward] if "ppo" in tree else [], on_step=has_timed_enough)
    needs, *_ = comparison.call_args.args
    changes = [last - first for first, last in zip(marks[0], marks[-1], strict=True)]
    seconds, tokens, sampled_tokens, flops, sampling_seconds = changes
    return {
        "steps": len(marks) - 1,
        "tokens/s": round((sampled_tokens or tokens) / seconds),
        **_of_sampler(work, sampled_tokens, sampling_seconds),
        "of matmul rate": f"{flops / seconds / matmul_rate:.1%}",
        "TFLOP/s of matmul": matmul_rate / 1e12,
        "peak GiB": peak_memory_bytes(device) / 2**30,
        "estimated GiB": (needs.fixed + work.largest_pass * needs.per_token) / 2**30,
        "attention": ", ".join(sorted(kernels)),
        "layout": summary["layout"],
    }


def _of_sampler(work: Work, tokens: float, seconds: float) -> Result:
    if work.sampling_plan is None:
        return {}
    ways = ("continuous_batching", "flash_decoding", "cuda_graphs")
    used = [way.replace("_", " ") for way in ways if getattr(work.sampling_plan, way)]
    return {"sampling alone, tokens/s": round(tokens / seconds), "sampler": ", ".join(used)}


class _AttentionKernels(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: set[str] = set()

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        name = operation.overloadpacket.__name__
        if name in ("_safe_softmax", "logsumexp"):  # torch's and our own formula, in plain operations
            self.seen.add("math")
        self.seen.update(kernel for kernel in ("flash", "efficient", "cudnn") if f"{kernel}_attention" in name)
        return operation(*arguments, **named or {})


@contextlib.contextmanager
def _attention_of_first_pass() -> Iterator[set[str]]:
    """Watch the first pass that trains. Watching is slow, and a frozen tower has run before it."""
    kernels = _AttentionKernels()
    forward = Updater.forward

    def watched(*arguments: Any, **named: Any) -> Any:
        with contextlib.nullcontext() if kernels.seen else kernels:
            return forward(*arguments, **named)

    with patch.object(Updater, "forward", watched):
        yield kernels.seen
