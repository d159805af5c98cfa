"""The JSON and YAML of a stored run, with what its release did not write filled in. This does not import torch."""

import contextlib
import copy
import datetime
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pydantic

from forktune.engine.config import Config, rules
from forktune.engine.config.idle_keys import idle_keys
from forktune.engine.config.method_specs import unread_keys

if TYPE_CHECKING:
    from forktune.engine.runs.folder import RunFolder

_OLD_FORMAT = 1
_FIRST_RELEASE_RENDERING = {"version": 1, "hides_special_tokens": True}
# What the first release did, for the keys that it lacked and whose defaults have changed.
_FIRST_RELEASE_DATA = {"train_on": "last", "pairs": "extremes"}
_EVAL_ANSWER_TOKENS = 128


def is_old(folder: "RunFolder") -> bool:
    return folder.read("run.json").get("format") == _OLD_FORMAT and folder.has_progress


def description(folder: "RunFolder") -> dict[str, Any]:
    """Return run.json. The first release wrote no origin, rendering or steps."""
    stored = folder.read("run.json")
    if "origin" not in stored:
        model = folder.stored_config().tree["model"]
        names = {"start": model["name"], "reference": model.get("reference") or model["name"]}
        stored["origin"] = names | {"chat_template": model["chat_template"]}
    if "rendering" not in stored:
        began = min(path.stat().st_mtime for path in folder.path.iterdir())
        stored["rendering"] = _FIRST_RELEASE_RENDERING | {"date": datetime.date.fromtimestamp(began).isoformat()}
    if "steps" not in stored:
        stored["steps"] = folder.last_logged_step
    return stored


def config_tree(folder: "RunFolder", stored: dict[str, Any]) -> dict[str, Any]:
    """Return config.yaml, with each newer key set to what the run did, and without the keys that did nothing."""
    if folder.read("run.json").get("format") != _OLD_FORMAT:
        return stored
    tree = copy.deepcopy(stored)
    with contextlib.suppress(pydantic.ValidationError):  # loading it will name the mistake
        config = Config.model_validate(tree)
        for name, value in _FIRST_RELEASE_DATA.items():
            if f"data.{name}" not in unread_keys(config.method):
                tree.setdefault("data", {}).setdefault(name, value)
        if config.eval_rewards and not config.spec.samples_responses and not config.train.eval_max_new_tokens:
            tree.setdefault("train", {})["eval_max_new_tokens"] = _EVAL_ANSWER_TOKENS
        for key in idle_keys(rules.with_defaults(config, "")):
            section, name = key.split(".")
            del tree[section][name]
    return tree


def provenance(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return the forktune.json in a model's folder. The first release wrote only the method and the origin."""
    if "rendering" in stored:
        return stored
    written = datetime.date.fromtimestamp((folder / "forktune.json").stat().st_mtime)
    rendering = _FIRST_RELEASE_RENDERING | {"date": written.isoformat()}
    return {"step": None, "chat_template_kwargs": {}, "rendering": rendering} | stored


def answer_writer(rendering: dict[str, Any]) -> Callable[..., Any] | None:
    """Return the `RenderOptions.writer` of a record of rendering. Today's has only a date."""
    version = rendering.get("version")
    hides_special_tokens = version is not None and rendering.get("hides_special_tokens", True)
    if version != 1 and not hides_special_tokens:
        return None
    from forktune.migration.answers import OldWriter  # it needs the media libraries

    return OldWriter(version == 1, hides_special_tokens)


def rendering_to_resume(rendering: dict[str, Any]) -> dict[str, Any]:
    """A run trains on only with today's tokens. If the first release's were others, its digest of the data differs."""
    return rendering | {"version": 2} if rendering.get("version") == 1 else rendering


def checkpoint_state(folder: "RunFolder", state: dict[str, Any]) -> dict[str, Any]:
    """The first release kept a step's metrics only in the log."""
    if "metrics" in state:
        return state
    logged = next((record for record in folder.records("metrics.jsonl") if record["step"] == state["step"]), {})
    return state | {"metrics": {key: value for key, value in logged.items() if not key.startswith(("step", "eval/"))}}
