"""`forktune.json`, beside a trained model's weights: how it was made, and from what."""

import datetime
import json
from pathlib import Path
from typing import Any

from forktune.data.rendering.options import RenderOptions
from forktune.data.storage import read_json
from forktune.engine.config import Config
from forktune.migration import records

_FILE = "forktune.json"


def write(
    folder: Path, config: Config, origin: dict[str, Any], rendering: dict[str, Any], step: int, **more: str
) -> None:
    record = {
        "method": config.method,
        "step": step,
        "start": origin["start"],
        "reference": origin["reference"],
        "chat_template_kwargs": config.model.chat_template_kwargs,
        "rendering": rendering,
        **more,
    }
    (folder / _FILE).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def read(folder: Path) -> dict[str, Any]:
    """Return the record, which is empty for a model that was made elsewhere."""
    return records.provenance(read_json(folder / _FILE), folder) if (folder / _FILE).exists() else {}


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
