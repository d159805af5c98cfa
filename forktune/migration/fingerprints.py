"""The first release's digest of a model. It differs from today's where the folder has files that are not loaded."""

from pathlib import Path

from forktune.models.files import fingerprints

_FILES = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin", "config.json", "adapter_config.json", "*.py")


def of_model(folder: Path) -> str:
    return fingerprints.of_files(sorted({path for pattern in _FILES for path in folder.glob(pattern)}))
