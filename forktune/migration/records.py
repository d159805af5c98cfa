"""The JSON and YAML of a stored run, with what its release did not write filled in. This does not import torch."""

import contextlib
import copy
import dataclasses
import datetime
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pydantic

from forktune.data.errors import InputError
from forktune.engine.config import Config, rules
from forktune.engine.config.idle_keys import idle_keys
from forktune.engine.config.method_specs import unread_keys

if TYPE_CHECKING:
    from forktune.engine.store.folder import RunFolder
    from forktune.models.files.locate import ModelLocation

_OLD_FORMAT = 1
_FIRST_RELEASE_RENDERING = {"version": 1, "hides_special_tokens": True}
# What the first release did, for the keys that it lacked and whose defaults have changed.
_FIRST_RELEASE_DATA = {"train_on": "last", "pairs": "extremes"}
_EVAL_ANSWER_TOKENS = 128


def is_old(folder: "RunFolder") -> bool:
    return folder.read("run.json").get("format") == _OLD_FORMAT and folder.has_progress


def run_record(folder: "RunFolder") -> dict[str, Any]:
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


def dtype(folder: "RunFolder") -> str:
    """Return what `model.dtype` came to. Neither release stored that, and only a finished run says its device."""
    from forktune.models.device import default_device, favoured_dtype  # it needs torch

    device = folder.summary.get("device")
    had_bfloat16 = device == "cuda" if device else favoured_dtype(default_device()) == "bfloat16"
    return folder.config().model.dtype_or("bfloat16" if had_bfloat16 else "float32")


def config_tree(folder: "RunFolder", stored: dict[str, Any]) -> dict[str, Any]:
    """Return config.yaml, with each newer key set to what the run did, and without the keys that did nothing."""
    tree = copy.deepcopy(stored)
    if tree.get("method") == "dapo" and isinstance(tree.get("rollout"), dict):
        tree["rollout"].setdefault("refill", 0)
    if folder.read("run.json").get("format") != _OLD_FORMAT:
        return tree
    with contextlib.suppress(pydantic.ValidationError):  # loading it will name the mistake
        config = Config.model_validate(tree)
        for name, value in _FIRST_RELEASE_DATA.items():
            if f"data.{name}" not in unread_keys(config.method):
                tree.setdefault("data", {}).setdefault(name, value)
        if config.eval_rewards and not config.spec.samples_responses and not config.train.eval_max_new_tokens:
            tree.setdefault("train", {})["eval_max_new_tokens"] = _EVAL_ANSWER_TOKENS
        for reward in (*tree.get("rewards", ()), *tree.get("eval_rewards", ())):
            if reward["type"] == "judge":
                reward.setdefault("media", ["image"])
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


def at_commit_of_run(location: "ModelLocation", digests: Sequence[str | None]) -> "ModelLocation":
    """Neither release recorded a hub model's commit. Look in the Hub's cache for one with a digest of the run's."""
    if location.revision is None:
        return location
    location.config()  # which says so if the model is not there
    commits = sorted(path.parent.name for path in location.base_folder().parent.glob("*/config.json"))
    if len(commits) == 1:
        return location
    for commit in sorted(commits, key=lambda commit: commit != location.revision):
        names = {name: commit if found == location.revision else found for name, found in location.commits.items()}
        candidate = dataclasses.replace(location, revision=commit, commits=names)
        with contextlib.suppress(FileNotFoundError):  # only some of its shards are here
            if candidate.has_fingerprint(*digests):
                return candidate
    return location


def on_its_base(adapter: "ModelLocation", folder: "RunFolder") -> "ModelLocation":
    """A run's adapter had neither its hub base's commit nor its fingerprint. The run has that of its starting model."""
    from forktune.engine.store.folder import STARTING_MODEL  # these three build on this module
    from forktune.engine.store.pins import Pins
    from forktune.engine.store.saved_step import find_model

    name = folder.record.origin["start"]
    if Path(name).is_absolute() and not Path(name).exists():  # an adapter that has gone, and the evidence with it
        return adapter
    with Pins.of(folder).applied():
        start = find_model(name, folder.stored_config().tree["model"]["revision"], adapter.trust_remote_code)
    if start.adapter is None:
        start.download_weights()
        if not start.has_fingerprint(folder.record.content[STARTING_MODEL]):
            raise InputError(
                f"{start.base} is not the model that {folder.path} started from: its files differ. Find the commit of "
                f"that time in its history on the Hub, and fetch it: hf download {start.base} --revision COMMIT"
            )
    return dataclasses.replace(adapter, revision=start.revision)


def checkpoint_state(folder: "RunFolder", state: dict[str, Any], rows: int) -> dict[str, Any]:
    """Neither release had a cursor into its `rows`, and the first kept a step's metrics only in the log."""
    if "cursor" not in state:
        size = folder.config().train.batch_size
        epoch, batches = divmod(state["step"], math.ceil(rows / size))
        state = state | {"cursor": (epoch, batches * size)}
    if "metrics" in state:
        return state
    logged = next((record for record in folder.records("metrics.jsonl") if record["step"] == state["step"]), {})
    return state | {"metrics": {key: value for key, value in logged.items() if not key.startswith(("step", "eval/"))}}
