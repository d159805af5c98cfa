"""The files by which a model's folder is known. This module is light enough to import before torch."""

from pathlib import Path

REWARD_HEAD_FILE = "reward_head.safetensors"
SNAPSHOTS = "snapshots"  # beside a run's final/


def is_model(folder: Path) -> bool:
    return (folder / "config.json").exists() or (folder / "adapter_config.json").exists()
