"""`forktune.json`, beside a trained model's weights: how it was made, and from what."""

import json
from pathlib import Path
from typing import Any

from forktune.engine.config import Config

_FILE = "forktune.json"


def write(folder: Path, config: Config) -> None:
    def findable(name: str) -> str:
        path = Path(name).expanduser()
        return str(path.resolve()) if path.is_dir() else name

    model = config.model
    record = {
        "method": config.method,
        "start": findable(model.name),
        "reference": findable(model.reference or model.name),
    }
    (folder / _FILE).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def read(folder: Path) -> dict[str, Any]:
    """Return the record, which is empty for a model that was made elsewhere."""
    return json.loads((folder / _FILE).read_text(encoding="utf-8")) if (folder / _FILE).exists() else {}
