"""`forktune.json`, beside a trained model's weights: how it was made, and from what."""

import datetime
import json
import re
from pathlib import Path
from typing import Any

from forktune.data.rendering.options import RenderOptions
from forktune.data.storage import read_json
from forktune.engine.config import Config
from forktune.engine.store.state import Origin
from forktune.migration import records
from forktune.models.files.names import is_model

_FILE = "forktune.json"
_HUB_ID = r"\w[\w.-]*(?:/[\w.-]+)?"


def write(folder: Path, config: Config, origin: Origin, rendering: dict[str, Any], step: int, **more: str) -> None:
    record = {
        "method": config.method,
        "step": step,
        "start": origin["start"],
        "reference": origin["reference"],
        "base_model": published_name(_base_of_adapter(folder) or origin["start"]),  # earlier stages may be deleted
        "chat_template_kwargs": config.model.chat_template_kwargs,
        "quantize": config.model.quantize,
        "rendering": rendering,
        **more,
    }
    (folder / _FILE).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def read(folder: Path) -> dict[str, Any]:
    """Return the record, which is empty for a model that was made elsewhere."""
    return records.provenance(read_json(folder / _FILE), folder) if (folder / _FILE).exists() else {}


def published_name(name: str) -> str | None:
    """Return the hub id that a model goes back to, or None where the trail ends in a folder. It needs no Hub."""
    visited = set()
    while Path(name).is_dir():
        if name in visited or not (parent := _made_from(Path(name))):
            return None
        visited.add(name)
        name = parent
    return name if re.fullmatch(_HUB_ID, name) else None


def _made_from(folder: Path) -> str | None:
    if not is_model(folder):  # a run
        return str(folder.resolve() / "final")
    record = read(folder)
    if parent := record.get("base_model") or _base_of_adapter(folder) or record.get("start"):
        return parent
    # An export has no record, which would hold paths, but its card names the base. Anyone else's card names the model
    # before its own.
    base = re.search(f"^base_model: ({_HUB_ID})$", _card_header(folder), re.MULTILINE)
    return base[1] if base and is_export(folder) else None


def is_export(folder: Path) -> bool:
    return "- forktune\n" in _card_header(folder)


def _card_header(folder: Path) -> str:
    card = folder / "README.md"
    return card.read_text(encoding="utf-8", errors="replace").partition("\n---")[0] if card.exists() else ""


def _base_of_adapter(folder: Path) -> str | None:
    settings = folder / "adapter_config.json"
    return read_json(settings).get("base_model_name_or_path") if settings.exists() else None


def new_rendering() -> dict[str, Any]:
    """Return how a new run tokenises its rows, as this file and run.json hold it. A template may print the date."""
    return {"date": datetime.date.today().isoformat()}


def render_options(rendering: dict[str, Any], template_kwargs: dict[str, Any]) -> RenderOptions:
    date = datetime.date.fromisoformat(rendering["date"])
    return RenderOptions(template_kwargs, date, records.answer_writer(rendering))


def options_for_reward(folder: Path, of_run: RenderOptions) -> RenderOptions:
    """A reward model that Forktune trained is given its text as it learned it. Any other takes the run's options."""
    record = read(folder)
    if not record:
        return RenderOptions(of_run.template_kwargs, of_run.date, of_run.writer)
    return render_options(record["rendering"], of_run.template_kwargs | record["chat_template_kwargs"])
