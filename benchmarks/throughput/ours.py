"""Forktune's side of a trial, through its public API, whole or with one technique taken out."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import Tensor

from benchmarks.throughput import workloads
from benchmarks.throughput.work import counting
from benchmarks.throughput.workloads import Workload
from forktune.engine import load_config, run
from forktune.models.scoring.layouts import Batch
from forktune.models.scoring.scorer import Scorer


class _FullLogits(Scorer):
    """The classic pass, in which the head runs on every position."""

    chunked = property(lambda self: False, lambda self, value: None)

    def _hooks(self, before_decoder: Any, before_head: Callable[[Tensor], Tensor]) -> Any:
        return super()._hooks(before_decoder, lambda hidden: (before_head(hidden), hidden)[1])

    def _hidden_states(self, batch: Batch, extra: dict[str, Any]) -> tuple[Tensor, Any]:
        hidden, output = super()._hidden_states(batch, extra)
        output.logits = output.logits.flatten(0, 1)[None, batch.predicting]
        return hidden, output


# Config overrides, and what to replace in the engine.
VARIANTS: dict[str, tuple[list[str], dict[str, Any]]] = {
    "forktune": ([], {}),
    "padded": (["train.layout=padded"], {}),
    "full-logits": ([], {"forktune.models.loaded_model.Scorer": _FullLogits}),
    "padded-full-logits": (["train.layout=padded"], {"forktune.models.loaded_model.Scorer": _FullLogits}),
    "plain-layers": ([], {"forktune.models.patches.fused_linear.speed_up": lambda *arguments: None}),
    "no-gate-recompute": ([], {"forktune.models.families.is_silu_gated": lambda module: False}),
    "no-stem": ([], {"forktune.models.scoring.layouts.stem_length": lambda *arguments: 0}),
    "plain-allocator": ([], {"forktune.engine.training.memory.keep_freed_memory": lambda: None}),
    "no-onednn": ([], {"forktune.models.patches.fused_linear.USE_ONEDNN": False}),
    "no-tower-cache": ([], {"forktune.models.patches.tower_cache.TowerCache.attach": lambda *arguments: None}),
}


def time_forktune(workload: Workload, model: str, rows: Path, folder: Path, variant: str) -> dict[str, Any]:
    tree: dict[str, Any] = {
        "method": workload.method,
        "model": {"name": model, "lora": workloads.LORA},
        "data": {"train": str(rows), "shuffle": False},
        "train": {"batch_size": workload.batch_size, "learning_rate": workloads.LEARNING_RATE},
    }
    if "SmolVLM" in model:
        tree["model"]["processor"] = {"do_image_splitting": False}
    if online := workload.method in ("ppo", "grpo"):
        epochs = workloads.PPO_EPOCHS if workload.method == "ppo" else 1
        tree["rollout"] = {"max_new_tokens": workloads.NEW_TOKENS, "samples_per_prompt": workload.samples}
        tree["ppo"] = {"epochs": epochs, "minibatch_size": workload.minibatch_size}
    overrides, replacements = VARIANTS[variant]
    with contextlib.ExitStack() as stack:
        for target, replacement in replacements.items():
            stack.enter_context(patch(target, replacement))
        for number in range(1 + workload.warm):
            config = load_config(tree, [*overrides, f"output_dir={folder / f'run-{number}'}"])
            with counting() as work:
                summary = run(config, rewards=[workloads.reward] * online)
    if summary["rows_skipped"]:
        raise ValueError(f"{summary['rows_skipped']} row(s) do not fit this model, so the time would mislead.")
    return {"seconds": summary["train_seconds"], "tokens": work.tokens, "flops": work.flops}
