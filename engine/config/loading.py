"""From a YAML file, a recipe or a dict, with overrides, to a checked `Config`; and back to YAML."""

import json
import os
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic

from forktune.data import limits
from forktune.data.errors import InputError, nearest
from forktune.engine.config import rules, schema, yaml_text
from forktune.engine.config.rules import KeyMistake
from forktune.engine.config.schema import Config

_RECIPES = Path(__file__).parents[1] / "recipes"
_SECTIONS = ("model", "data", "loss", "corruption", "rewards", "rollout", "kl", "ppo", "train")


def recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_RECIPES.glob("*.yaml"))}


def load_config(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    """Read a YAML file, a bundled recipe or a dict, and apply overrides such as `train.steps=5`.

    Raises `InputError`, naming the key and the fix.
    """
    lines: dict[str, int] = {}
    if isinstance(source, Mapping):
        name, origin, tree = "run", "config", json.loads(json.dumps(dict(source), default=os.fspath))
    else:
        path = _find(str(source))
        name, origin = path.stem, str(source)
        tree, lines = yaml_text.parse(_read(path), origin)
    if not isinstance(tree, dict):
        raise InputError(f"{origin} must hold keys and values, starting with model: and data:.")
    tree = json.loads(json.dumps(tree, default=str))  # so that an override does not reach through an alias
    overridden = [_override(tree, override) for override in overrides]
    try:
        config = Config.model_validate({k: v for k, v in tree.items() if v is not None or k not in _SECTIONS})
        config = rules.resolved(config, name)
        rules.check_rules(config)
    except pydantic.ValidationError as error:
        mistakes = _explain(error, tree)
    except KeyMistake as mistake:
        mistakes = {mistake.key: str(mistake)}
    else:
        return config

    def place(key: str) -> str:
        if any(f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in overridden):
            return "override"
        return f"{origin}, line {lines[key]}" if key in lines else origin

    raise InputError("\n".join(f"{place(key)}: {key}: {problem}" for key, problem in list(mistakes.items())[:10]))


def dump_config(config: Config) -> dict[str, Any]:
    """Return every key that the method reads, defaults included."""
    tree = config.model_dump()
    for key in rules.unread_keys(config.method):
        section, _, name = key.rpartition(".")
        (tree.get(section, {}) if section else tree).pop(name, None)
    return tree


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


def _override(tree: dict[str, Any], override: str) -> str:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise InputError(f'The override "{override}" must be written key=value, such as train.steps=5.')
    value, _ = yaml_text.parse(text, f"override {key}")
    node: Any = tree
    *parents, last = key.split(".")
    for depth, part in enumerate([*parents, last]):
        at: Any = int(part) if isinstance(node, list) and part.isdecimal() else part
        if not (isinstance(node, dict) or (isinstance(node, list) and at in range(len(node)))):
            raise InputError(f"override: {key}: {'.'.join(parents[:depth])} has no part {part}. Set it as a whole.")
        if depth == len(parents):
            node[at] = value
        else:
            if isinstance(node, dict) and node.get(at) is None:
                node[at] = {}
            node = node[at]
    return key


def known_keys(annotation: Any = Config, prefix: str = "") -> list[str]:
    """Return the dotted keys under a type, without list indices."""
    if isinstance(annotation, type) and issubclass(annotation, schema.Section):
        fields = annotation.model_fields.items()
        keys = [
            key for name, field in fields for key in (prefix + name, *known_keys(field.annotation, f"{prefix}{name}."))
        ]
    else:
        keys = [key for argument in typing.get_args(annotation) for key in known_keys(argument, prefix)]
    return list(dict.fromkeys(keys))


def _explain(error: pydantic.ValidationError, tree: dict[str, Any]) -> dict[str, str]:
    """Turn pydantic's errors, which have an entry for each branch of a union, into one sentence for each key."""
    expectations: dict[str, list[str]] = {}
    mistakes = {}
    for item in error.errors():
        location = ("loss", *item["loc"]) if error.title == "LossKeywords" else item["loc"]
        path, node = [], tree
        for part in location:  # keep the parts that are the user's keys, and not names of branches
            if (isinstance(node, dict) and part in node) or (isinstance(node, list) and isinstance(part, int)):
                path.append(str(part))
                node = node[part]
        key = ".".join(path)
        if item["type"] == "missing":
            missing = ".".join([*path, str(location[-1])])
            mistakes["model.name" if missing == "model" else missing] = "this key is required."
        elif item["type"] == "extra_forbidden":
            mistakes[key] = f"there is no such key. {_suggest(path, location)}"
        elif location[-1] == "[key]":
            mistakes[key] = f"there is no such column role. {nearest(path[-1], typing.get_args(schema.Role))}"
        elif item["type"].startswith("union_tag") and location[0] == "rewards":
            mistakes[key] = f"a reward needs a type: {', '.join(_reward_types())}."
        else:
            wanted = item["msg"].removeprefix("Input should be ")
            wanted = "a section of keys and values" if item["type"] == "model_type" else wanted
            wanted = "a path or a section of keys" if item["type"].startswith("union_tag") else wanted
            expectations.setdefault(key, []).append(wanted)
            mistakes[key] = (
                f"expected {' or '.join(dict.fromkeys(expectations[key]))}, but found {item['input']!r:.60}."
            )
    return mistakes


def _reward_types() -> dict[str, Any]:
    kinds = schema.RewardBase.__subclasses__()
    return {typing.get_args(kind.model_fields["type"].annotation)[0]: kind for kind in kinds}


def _suggest(path: list[str], location: tuple[Any, ...]) -> str:
    if path[0] == "rewards":
        return nearest(path[-1], _reward_types()[location[2]].model_fields)
    keys = [*known_keys(), *(f"loss.{keyword}" for keyword in schema.LossKeywords.model_fields)]
    siblings = [key.rpartition(".")[2] for key in keys if key.rpartition(".")[0] == ".".join(path[:-1])]
    elsewhere = [key for key in keys if f".{key}".endswith(f".{path[-1]}") and not key.startswith("rewards.")]
    return f"Did you mean {' or '.join(elsewhere)}?" if elsewhere else nearest(path[-1], siblings)
