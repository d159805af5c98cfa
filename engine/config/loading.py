"""From a YAML file, a recipe or a dict, with overrides, to a checked `Config`; and back to YAML."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic

from forktune.data import limits
from forktune.data.errors import InputError, nearest
from forktune.engine.config import rules, yaml_text
from forktune.engine.config.method_specs import unread_keys
from forktune.engine.config.mistakes import explain
from forktune.engine.config.rules import KeyMistake
from forktune.engine.config.schema import Config

_RECIPES = Path(__file__).parents[1] / "recipes"
_SHOWN_MISTAKES = 10
_SECTIONS = ("model", "data", "loss", "corruption", "rewards", "eval_rewards", "rollout", "kl", "ppo", "train")


def recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_RECIPES.glob("*.yaml"))}


def load_config(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    """Read a YAML file, a bundled recipe or a dict, and apply overrides such as `train.steps=5`.

    Raises `InputError`, naming the key and the fix.
    """
    return load_with(_for_training, source, overrides)


def _for_training(given: Config, name: str) -> Config:
    config = rules.with_defaults(given, name)
    rules.check_rules(config)
    return config


def load_with(
    complete: Callable[[Config, str], Config],
    source: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Sequence[str],
) -> Config:
    """`complete` takes the config as it was given, and its name. It adds defaults, and raises `KeyMistake`."""
    lines: dict[str, int] = {}
    if isinstance(source, Mapping):
        name = "run"
        origin = "config"
        tree = json.loads(json.dumps(dict(source), default=os.fspath))
    else:
        path = _find(str(source))
        name = path.stem
        origin = str(source)
        tree, lines = yaml_text.parse(_read(path), origin)
    if not isinstance(tree, dict):
        raise InputError(f"{origin} must hold keys and values, starting with model: and data:.")
    tree = json.loads(json.dumps(tree, default=str))  # so that an override does not reach through an alias
    overridden = [_apply_override(tree, override) for override in overrides]

    # In YAML, a section with nothing under it is null.
    given = {key: value for key, value in tree.items() if value is not None or key not in _SECTIONS}
    try:
        config = complete(Config.model_validate(given), name)
    except pydantic.ValidationError as error:
        mistakes = explain(error, tree)
    except KeyMistake as mistake:
        mistakes = {mistake.key: str(mistake)}
    else:
        return config

    def place(key: str) -> str:
        if is_under(key, overridden) or any(is_under(override, [key]) for override in overridden):
            return "override"
        return f"{origin}, line {lines[key]}" if key in lines else origin

    messages = [f"{place(key)}: {key}: {problem}" for key, problem in mistakes.items()]
    raise InputError("\n".join(messages[:_SHOWN_MISTAKES]))


def is_under(key: str, sections: Sequence[str]) -> bool:
    """Say whether a dotted key is one of `sections`, or lies within one."""
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def dump_config(config: Config) -> dict[str, Any]:
    """Return every key that the method reads, defaults included."""
    tree = config.model_dump()
    for key in unread_keys(config.method):
        section, _, name = key.rpartition(".")
        parent = tree.get(section, {}) if section else tree
        parent.pop(name, None)
    return tree


def flattened(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the values by their dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            flat |= flattened(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def _find(source: str) -> Path:
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if source in recipes():
        return recipes()[source]
    raise InputError(f"{source} is neither a file in {Path.cwd()} nor a bundled recipe. {nearest(source, recipes())}")


def _read(path: Path) -> str:
    if path.stat().st_size > limits.CONFIG_BYTES:
        raise InputError(f"{path} is over {limits.CONFIG_BYTES:,} bytes, too large for a config. Is it the data?")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it with the UTF-8 encoding.") from None


def _apply_override(tree: dict[str, Any], override: str) -> str:
    """Set one `key=value` in the tree, and return the key."""
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise InputError(f'The override "{override}" must be written key=value, such as train.steps=5.')
    value, _ = yaml_text.parse(text, f"override {key}")
    node: Any = tree
    parts = key.split(".")
    for depth, part in enumerate(parts):
        is_list_index = isinstance(node, list) and part.isdecimal() and int(part) < len(node)
        if not (isinstance(node, dict) or is_list_index):
            raise InputError(f"override: {key}: {'.'.join(parts[:depth])} has no part {part}. Set it as a whole.")
        index = int(part) if is_list_index else part
        if depth == len(parts) - 1:
            node[index] = value
        else:
            if isinstance(node, dict) and node.get(index) is None:
                node[index] = {}
            node = node[index]
    return key
