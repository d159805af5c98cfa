"""Every CPU-sized recipe, run as a user would: by its command, each from an empty cache."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.learning.runs import before_and_after
from forktune.engine.store.folder import RunFolder

# In an order that puts each after the one that it starts from, with the held-out figures that matter for it.
_RECIPES = {
    "quickstart": ("rewards/accuracies", "logps/chosen"),
    "kto": ("rewards/accuracies", "logps/chosen", "logps/rejected"),
    "rankings": ("rewards/accuracies", "logps/accuracies"),
    "sft": ("loss",),
    "modpo": ("loss",),
    "reward": ("rewards/accuracies",),
    "ppo-sentiment": ("reward/mean", "kl/mean"),
    "grpo": ("reward/mean", "kl/mean"),
    "dapo": ("reward/mean", "response/finished"),
    "ppo-clip": ("reward/mean", "kl/mean"),
    "quickstart-vision": ("rewards/accuracies", "logps/chosen", "media_reliance"),
    "mdpo": ("rewards/accuracies", "logps/chosen", "media_reliance"),
    "audio-dpo": ("logps/accuracies", "media_reliance"),
    "audio-sft": ("loss",),
    "ppo-audio": ("reward/mean", "kl/mean"),
}


def run_all() -> dict[str, Any]:
    Path("recipes").mkdir(exist_ok=True)  # apart from the other experiments' runs, which are not timed
    with contextlib.chdir("recipes"):
        return _run_each()


def _run_each() -> dict[str, Any]:
    if not Path("whisper-smollm2").exists():
        subprocess.run([sys.executable, "-m", "forktune.engine.assemble", "whisper-smollm2"], check=True)
    results = {}
    for name, keys in _RECIPES.items():
        folder = RunFolder(f"runs/{name}")
        if not folder.read("timing.json"):
            with tempfile.TemporaryDirectory() as cache:
                started, environment = time.perf_counter(), os.environ | {"FORKTUNE_CACHE": cache}
                subprocess.run([sys.executable, "-m", "forktune.engine.train", name], env=environment, check=True)
                folder.write("timing.json", {"wall_seconds": round(time.perf_counter() - started)})
        memory = {"peak_memory_mb": folder.read("summary.json")["peak_memory_mb"]}
        results[name] = folder.read("timing.json") | memory | before_and_after(folder, *keys)
    return results
