"""`forktune.json`, beside a trained model's weights: how it was made, and from what."""

import datetime
import json
from pathlib import Path
from typing import Any

from forktune.data.rendering.options import RenderOptions
from forktune.data.storage import read_json
from forktune.engine.config import Config
from forktune.migration.answers import OldWriter

_FILE = "forktune.json"


def write(folder: Path, config: Config, origin: dict[str, Any], options: RenderOptions, step: int, **more: str) -> None:
    record = {
        "method": config.method,
        "step": step,
        "start": origin["start"],
        "reference": origin["reference"],
        "chat_template_kwargs": config.model.chat_template_kwargs,
        "rendering": rendering_record(options),
        **more,
    }
    (folder / _FILE).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def read(folder: Path) -> dict[str, Any]:
    """Return the record, which is empty for a model that was made elsewhere."""
    return read_json(folder / _FILE) if (folder / _FILE).exists() else {}


def rendering_record(options: RenderOptions) -> dict[str, Any]:
    """Return how rows were tokenised, as this file and run.json hold it. The first release wrote no such record."""
    old = options.writer if isinstance(options.writer, OldWriter) else OldWriter(False, False)
    version = 1 if old.ignores_template else 2
    return {"version": version, "date": options.date.isoformat(), "hides_special_tokens": old.hides_special_tokens}


def render_options(record: dict[str, Any], template_kwargs: dict[str, Any]) -> RenderOptions:
    date = datetime.date.fromisoformat(record["date"])
    hides_special_tokens = record.get("hides_special_tokens", True)
    return RenderOptions(template_kwargs, date, OldWriter(record["version"] == 1, hides_special_tokens))


def options_for_reward(folder: Path, of_run: RenderOptions) -> RenderOptions:
    """A reward model that Forktune trained is given its text as it learned it. Any other takes the run's options."""
    record = read(folder)
    if not record:
        return RenderOptions(of_run.template_kwargs, of_run.date, of_run.writer)
    if "rendering" not in record:
        return RenderOptions(date=of_run.date, writer=OldWriter(True, False))
    return render_options(record["rendering"], of_run.template_kwargs | record["chat_template_kwargs"])
