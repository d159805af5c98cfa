"""Two SGD steps of tiny models, on the device in each precision, beside the CPU's in float32."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import random_models
from benchmarks.throughput.ours import config_tree
from benchmarks.throughput.presets import BUILDERS
from benchmarks.throughput.workloads import Reward, Workload, write_rows
from forktune import load_config, run

DTYPES = ("float32", "bfloat16", "float16")
_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1, "float16": 0.02}  # of each figure
_METRICS = ("loss", "grad_norm", "logps/chosen", "logps/rejected", "reward/mean")
_CASES = {
    "dpo on text": Workload("text", "dpo", 20, 10, rows=8),
    "mdpo on images": Workload("vision", "mdpo", 10, 10, rows=8),
    "dpo on audio": Workload("audio", "dpo", 10, 10, rows=8),
    "dapo on text": Workload("text", "dapo", 20, 3, rows=8, samples=4, new_tokens=8),
    "dpo on a hybrid": Workload("hybrid", "dpo", 20, 10, rows=8),
    "dapo on a hybrid": Workload("hybrid", "dapo", 20, 3, rows=8, samples=4, new_tokens=8),
}

Result = dict[str, Any]


def _runs(dtypes: Sequence[str]) -> dict[str, tuple[Workload, str]]:
    """Rounding changes what is sampled, so rollouts are compared only in float32. One case will do for float16."""
    return {
        f"{case}, {dtype}": (workload, dtype)
        for dtype in dtypes
        for case, workload in _CASES.items()
        if dtype == "float32" or (workload.method != "dapo" and (dtype == "bfloat16" or workload.model == "text"))
    }


def names(dtypes: Sequence[str]) -> list[str]:
    return list(_runs(dtypes))


def jobs(folder: Path, dtypes: Sequence[str]) -> dict[str, Callable[[], Result]]:
    return {name: functools.partial(_train, folder / name, *settings) for name, settings in _runs(dtypes).items()}


def _train(folder: Path, workload: Workload, dtype: str) -> Result:
    parts = BUILDERS[workload.model](random_models.Size(seconds=10))
    model = random_models.write(parts, folder / "model", _widen)
    tree = config_tree(workload, model, write_rows(workload, folder))
    tree["model"]["dtype"] = dtype
    tree["train"] |= {"optimizer": "sgd", "learning_rate": 1e-3, "max_grad_norm": None}
    figures = {}

    def note(step: int, metrics: dict[str, float]) -> None:
        figures.update({f"{name} at step {step}": metrics[name] for name in _METRICS if name in metrics})

    config = load_config(tree | {"output_dir": str(folder / "run")})
    summary = run(config, rewards=[Reward()] if "ppo" in tree else [], on_step=note)
    return {"device": summary["device"], "layout": summary["layout"], "figures": figures}


def _widen(model: torch.nn.Module) -> None:
    """With the usual small weights, a token hardly depends on what it attends to, and a wrong mask would not show."""
    for weight in model.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.2)


def compared(on_device: dict[str, Result], on_cpu: dict[str, Result]) -> list[Result]:
    """Return a row for each of the device's runs, with an `error` where it does not agree."""
    rows = []
    for name, found in on_device.items():
        case, dtype = name.split(", ")
        expected = on_cpu[f"{case}, float32"]
        row: Result = {"run": case, "dtype": dtype}
        if "error" in found or "error" in expected:
            rows.append(row | {"error": found.get("error") or expected["error"]})
            continue
        differences = {
            figure: abs(found["figures"][figure] - value) / max(abs(value), 0.1)  # a policy loss is about 0
            for figure, value in expected["figures"].items()
        }
        worst = max(differences, key=differences.__getitem__)
        row |= {"device": found["device"], "largest difference": differences[worst], "in": worst}
        if "warnings" in found:
            row["warnings"] = found["warnings"]
        if found["layout"] != "shared":
            row["error"] = "The shared layout failed its check."
        elif differences[worst] > _TOLERANCES[dtype]:
            ours, cpus = found["figures"][worst], expected["figures"][worst]
            row["error"] = f"The {worst} is {ours:.5g}, and the CPU's {cpus:.5g}."
        rows.append(row)
    return rows
