"""`load_config`. A run that goes on keeps its own value for each key that is left out, so defaults can change."""

import contextlib
import re
from pathlib import Path
from typing import Any

from forktune.data.errors import InputError
from forktune.data.log import log
from forktune.engine.config import Config
from forktune.engine.config.loading import ConfigSource, Overrides, RawConfig, dump_config, flattened
from forktune.engine.store.folder import RunFolder
from forktune.engine.store.inherited import with_inherited_settings

# The folder may be somebody else's, so it cannot by itself have code run or a server called.
_NEVER_INHERITED = (
    "output_dir",
    "model.trust_remote_code",
    "rollout.server",
    "rollout.max_sampler_gap",
    "rollout.lag",
    "teacher.server",
)
_FUNCTION_NAME = re.compile(r"[^\n]*\.pyc?:[^\n:]+|(?!demo:)[\w.]+:\w+")
_SECTIONS = (
    "model",
    "model.lora",
    "model.chat_template_kwargs",
    "data",
    "data.video",
    "loss",
    "corruption",
    "rollout",
    "teacher",
    "kl",
    "ppo",
    "train",
)
_REWARD_LISTS = ("rewards", "eval_rewards")


def load_config(source: ConfigSource, overrides: Overrides = ()) -> Config:
    """Read a YAML file, a bundled recipe or a dict, and apply overrides such as `["train.steps=5"]`.

    If its `output_dir` holds a run, a key that is left out has that run's value. Raises `InputError`, naming the key
    and the fix.
    """
    given = read_config(source).overridden(overrides)
    output_dir = given.tree.get("output_dir") or f"runs/{given.name}"
    return for_folder(given, RunFolder(str(output_dir)))


def for_folder(given: RawConfig, folder: RunFolder) -> Config:
    if folder.path.is_dir() and folder.is_run and folder.has_progress:
        stored = folder.stored_config().tree
        if str(given.tree.get("method", stored["method"])).lower() == stored["method"]:
            # Where the two do not fit together, the run is another one, and is refused with the keys that differ.
            with contextlib.suppress(InputError):
                config = given.with_tree(_merged(stored, given.tree, "")).checked()
                if kept := _inherited_keys(config, given):
                    log.info(f"{folder.path} holds a run, so these keep its values: {', '.join(kept)}.")
                return config
    return with_inherited_settings(given.checked())


def _inherited_keys(config: Config, given: RawConfig) -> list[str]:
    """Return those that a new run would have another value for."""
    with contextlib.suppress(InputError):  # alone, it may be incomplete
        of_new_run = flattened(dump_config(with_inherited_settings(given.checked())))
        return [key for key, value in flattened(dump_config(config)).items() if of_new_run.get(key) != value]
    return ["the keys that the config leaves out"]


def read_config(source: ConfigSource) -> RawConfig:
    """A run's own config.yaml is read as that run meant it."""
    given = RawConfig.read(source)
    path = Path(given.origin).expanduser()
    folder = RunFolder(path.parent)
    return folder.stored_config() if path.name == "config.yaml" and folder.is_run else given


def _merged(stored: dict[str, Any], given: dict[str, Any], section: str) -> dict[str, Any]:
    def key_of(name: str) -> str:
        return f"{section}.{name}".lstrip(".")

    tree = {name: value for name, value in stored.items() if _may_inherit(key_of(name), value)}
    if section == "train" and given.keys() & {"steps", "epochs"}:
        tree = {name: value for name, value in tree.items() if name not in ("steps", "epochs")}
    for name in tree.keys() | given.keys():
        old, new = tree.get(name), given.get(name, {})
        if key_of(name) in _SECTIONS and isinstance(old, dict) and isinstance(new, dict):
            tree[name] = _merged(old, new, key_of(name))
        elif key_of(name) in _REWARD_LISTS and isinstance(new, list):
            tree[name] = _merged_rewards(stored.get(name, []), new)
        elif name in given and not (key_of(name) == "train.learning_rate" and new == "auto"):
            tree[name] = new
    return tree


def _merged_rewards(stored: list[dict[str, Any]], given: list[Any]) -> list[Any]:
    if [one["type"] for one in stored] != [isinstance(one, dict) and one.get("type") for one in given]:
        return given
    addresses = ("function", "url", "api_key_env")
    kept = [{key: value for key, value in one.items() if key not in addresses} for one in stored]
    return [old | new for old, new in zip(kept, given, strict=True)]


def _may_inherit(key: str, value: Any) -> bool:
    return key not in _NEVER_INHERITED and ((key in _SECTIONS and isinstance(value, dict)) or not _names_code(value))


def _names_code(value: Any) -> bool:
    if isinstance(value, dict):
        return value.get("type") == "judge" or _names_code(list(value.values()))
    if isinstance(value, list):
        return any(map(_names_code, value))
    return isinstance(value, str) and bool(_FUNCTION_NAME.fullmatch(value))
