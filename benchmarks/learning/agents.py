"""The two recipes with episodes, on held-out episodes and for two seeds.

The measure is the environment's held-out reward, before and after. Zoom also has a control whose crops are blank.
"""

import statistics
from typing import Any

from benchmarks.learning.runs import before_and_after, held_out_samples, over_seeds, train
from forktune.engine.store.folder import RunFolder

_SEEDS = (0, 1)


def lookups() -> dict[str, Any]:
    return _changes([train(f"lookups-{seed}", "lookups", [f"seed={seed}"]) for seed in _SEEDS])


def zoom() -> dict[str, Any]:
    result = {}
    for environment in ("Zoom", "BlankZoom"):
        runs = []
        for seed in _SEEDS:
            start = train(f"zoom-sft-{seed}", "zoom-sft", [f"seed={seed}"])
            overrides = [f"seed={seed}", f"model.name={start.path}", f"environment=demo:{environment}"]
            runs.append(train(f"{environment}-{seed}", "zoom", overrides))
        result[environment] = _changes(runs)
    return result


def _changes(runs: list[RunFolder]) -> dict[str, Any]:
    by_seed = [_of_run(folder) for folder in runs]
    changes = [after - before for before, after in (one["reward/mean"] for one in by_seed)]
    return {"change": over_seeds(changes), "by seed": by_seed}


def _of_run(folder: RunFolder) -> dict[str, Any]:
    summary = folder.read("summary.json")
    change = summary["eval_changes"]["eval/reward/mean"]
    solved = [statistics.fmean(one["reward"] > 0.99 for one in samples) for samples in held_out_samples(folder)]
    return before_and_after(folder, "reward/mean", "episode/turns") | {
        "interval over rows": [round(change[bound], 3) for bound in ("low", "high")],
        "fully solved": [round(share, 3) for share in solved],
        "held-out rows": summary["rows_held_out"],
        "train seconds": summary["train_seconds"],
    }
