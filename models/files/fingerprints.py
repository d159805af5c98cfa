"""Digests of a model's folder. Only the files that are loaded count, since a hub snapshot gains others over time."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_import_files

from forktune.data.cache import file_digest
from forktune.data.storage import digest
from forktune.models.files.names import REWARD_HEAD_FILE

# Of each of these lists, transformers or peft loads the first that is there.
MODEL_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def of_files(paths: Iterable[Path]) -> str:
    return digest([(path.name, file_digest(path)) for path in paths])


def of_model(folder: Path) -> str:
    config_file = folder / "config.json"
    named_weights = _read(config_file).get("transformers_weights")
    weights = weight_files(folder, [named_weights] if named_weights else MODEL_WEIGHTS)
    weights += weight_files(folder, _ADAPTER_WEIGHTS)
    code = [folder / module for module in named_modules(config_file) if (folder / module).exists()]
    imported = [Path(file) for module in code for file in get_relative_import_files(module)]
    files = {config_file, folder / "adapter_config.json", folder / REWARD_HEAD_FILE, *weights, *code, *imported}
    return of_files(sorted(path for path in files if path.exists()))


def named_modules(config_file: Path) -> list[str]:
    """Return the Python files that a config's `auto_map` names in the model's own folder."""
    classes = [name for name in _read(config_file).get("auto_map", {}).values() if isinstance(name, str)]
    return sorted({f"{name.rpartition('.')[0]}.py" for name in classes if "--" not in name})


def weight_files(folder: Path, choices: Iterable[str]) -> list[Path]:
    for name in choices:
        if (folder / name).exists():
            names = _read(folder / name).get("weight_map", {}).values() if name.endswith(".index.json") else [name]
            return [folder / shard for shard in names]
    return []


def _read(path: Path) -> dict[str, Any]:
    """A file that is missing or damaged names nothing. Loading the model reports it."""
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return {}
