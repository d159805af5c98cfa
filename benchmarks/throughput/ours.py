"""Forktune's side of a trial, whole or with one technique taken out."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from transformers import AutoTokenizer

from benchmarks.throughput import episodes, workloads
from benchmarks.throughput.work import counting
from benchmarks.throughput.workloads import Workload
from forktune import load_config
from forktune.engine.loading.user_code import FromPython
from forktune.engine.trainer.start import train
from forktune.models import families
from forktune.models.options import Optimizations


class Variant(NamedTuple):
    layout: str = "auto"
    optimizations: Optimizations = Optimizations()
    micro_batch_tokens: int | str = "auto"


VARIANTS = {
    "forktune": Variant(),
    "padded": Variant(layout="padded"),
    "full-logits": Variant(optimizations=Optimizations(scored_logits_only=False)),
    "padded-full-logits": Variant("padded", Optimizations(scored_logits_only=False)),
    "plain-layers": Variant(optimizations=Optimizations(fused_lora=False, onednn=False)),
    "no-gate-recompute": Variant(optimizations=Optimizations(recompute_gate=False)),
    "no-fused-kernels": Variant(optimizations=Optimizations(fused_kernels=False)),
    "no-stem": Variant(optimizations=Optimizations(common_prefix=False)),
    "no-onednn": Variant(optimizations=Optimizations(onednn=False)),
    "no-tower-cache": Variant(optimizations=Optimizations(tower_cache=False)),
    "small-passes": Variant(micro_batch_tokens=256),
}


def config_tree(workload: Workload, model: str, rows: Path) -> dict[str, Any]:
    """One that has a `ppo` section needs a reward."""
    tree: dict[str, Any] = {
        "method": workload.method,
        "model": {"name": model, "lora": workloads.LORA, "dtype": workload.dtype},
        "data": {"train": str(rows), "shuffle": False},
        "train": {"batch_size": workload.batch_size, "learning_rate": workloads.LEARNING_RATE},
    }
    if "SmolVLM" in model:
        tree["model"]["processor"] = {"do_image_splitting": False}
    if workload.ranked:
        tree["data"]["pairs"] = "all"
    if workload.method == "distill":
        tree |= {"teacher": {"name": workload.teacher}, "rollout": {"max_new_tokens": workload.new_tokens}}
    elif workload.method not in ("dpo", "mdpo"):
        epochs = workloads.PPO_EPOCHS if workload.method == "ppo" else 1
        tree["rollout"] = {
            "max_new_tokens": workload.new_tokens,
            "samples_per_prompt": workload.samples,
            "mask_truncated": False,
            "refill": 0,
        }
        tree["ppo"] = {"epochs": epochs, "minibatch_size": workload.minibatch_size}
    if workload.turns > 1:
        tree["model"]["chat_template"] = "with_tools"
        tree["rollout"]["max_new_tokens"] = episodes.TURN_TOKENS
    if workload.method == "grpo":
        tree["kl"] = {"coef": workloads.GRPO_KL}
    return tree


def ending_as_in(workload: Workload) -> AbstractContextManager[Any]:
    """A sampler that is built within this has no stop tokens, if the workload's samples are of full length."""
    return patch.object(families, "stop_ids", return_value=set()) if workload.full_length else nullcontext()


def time_forktune(workload: Workload, model: str, rows: Path, folder: Path, variant: Variant) -> dict[str, Any]:
    """`seconds` is the steps' time, and `setup_seconds` that of preparing the rows and checking the model."""
    tree = config_tree(workload, model, rows)
    tree["train"] |= {"layout": variant.layout, "micro_batch_tokens": variant.micro_batch_tokens}
    reward = workloads.Reward()
    rewards = [reward] if "ppo" in tree else []
    script = episodes.Script(workload, AutoTokenizer.from_pretrained(model)) if workload.turns > 1 else None
    code = FromPython(rewards, tools=[episodes.search] if script else [])
    for number in range(2 if workload.warm else 1):
        config = load_config(tree, [f"output_dir={folder / f'run-{number}'}"])
        with counting() as work, ending_as_in(workload), script.in_forktune() if script else nullcontext():
            summary = train(config, more=code, optimizations=variant.optimizations)
    if summary["rows_skipped"]:
        raise ValueError(f"{summary['rows_skipped']} row(s) do not fit this model, so the time would mislead.")
    counts = {"tokens": work.tokens, "sampled_tokens": reward.sampled_tokens, "flops": work.flops}
    times = {"seconds": work.seconds, "sampling_seconds": work.sampling_seconds}
    return times | {"setup_seconds": summary["train_seconds"] - work.seconds} | counts
