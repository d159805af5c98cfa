"""From a YAML file, a recipe or a dict, with overrides, to a checked `Config`; and back to YAML."""

import copy
import dataclasses
import json
import numbers
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import pydantic

from forktune.data import limits
from forktune.data.errors import InputError, nearest
from forktune.engine.config import rules, yaml_text
from forktune.engine.config.key_checks import KeyMistake
from forktune.engine.config.method_specs import unread_keys
from forktune.engine.config.mistakes import explain
from forktune.engine.config.schema import Config

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
Overrides = Sequence[str] | Mapping[str, Any]
Completed = TypeVar("Completed")

_RECIPES = Path(__file__).parents[1] / "recipes"
_SHOWN_MISTAKES = 10
_SECTIONS = ("model", "data", "loss", "corruption", "rewards", "eval_rewards", "rollout", "kl", "ppo", "train")


def recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_RECIPES.glob("*.yaml"))}


def _for_training(given: Config, name: str) -> Config:
    config = rules.with_defaults(given, name)
    rules.check_rules(config)
    return config


@dataclasses.dataclass(frozen=True)
class RawConfig:
    """A config as the user wrote it, not yet checked."""

    tree: dict[str, Any]
    name: str
    origin: str
    lines: dict[str, int]  # of each dotted key
    overridden_keys: tuple[str, ...] = ()

    @classmethod
    def read(cls, source: ConfigSource) -> Self:
        if isinstance(source, Mapping):
            return cls(_as_json(source, ""), "run", "config", {})
        path = _find(str(source))
        tree, lines = yaml_text.parse(_read(path), str(source))
        if not isinstance(tree, dict):
            raise InputError(f"{source} must hold keys and values, starting with model: and data:.")
        return cls(json.loads(json.dumps(tree, default=str)), path.stem, str(source), lines)

    def with_tree(self, tree: dict[str, Any]) -> Self:
        return dataclasses.replace(self, tree=tree)

    def overridden(self, overrides: Overrides) -> Self:
        tree = copy.deepcopy(self.tree)
        keys = tuple(_set(tree, key, value) for key, value in _keys_and_values(overrides))
        # A length for the run takes the place of the file's, whichever of the two keys that has.
        for name, other in (("steps", "epochs"), ("epochs", "steps")):
            if f"train.{name}" in keys and f"train.{other}" not in keys and tree["train"][name] is not None:
                tree["train"].pop(other, None)
        # In YAML, a section with nothing under it is null.
        tree = {key: value for key, value in tree.items() if value is not None or key not in _SECTIONS}
        return dataclasses.replace(self, tree=tree, overridden_keys=keys)

    def checked(self) -> Config:
        return self.completed(_for_training)

    def completed(self, complete: Callable[[Config, str], Completed]) -> Completed:
        """`complete` takes the config as it was given, and its name. It adds defaults, and raises `KeyMistake`."""
        try:
            return complete(Config.model_validate(self.tree), self.name)
        except pydantic.ValidationError as error:
            mistakes = explain(error, self.tree)
        except KeyMistake as mistake:
            mistakes = {mistake.key: str(mistake)}
        messages = [f"{self._place(key)}: {key}: {problem}" for key, problem in mistakes.items()]
        raise InputError("\n".join(messages[:_SHOWN_MISTAKES]))

    def _place(self, key: str) -> str:
        if is_under(key, self.overridden_keys) or any(is_under(one, [key]) for one in self.overridden_keys):
            return "override"
        return f"{self.origin}, line {self.lines[key]}" if key in self.lines else self.origin


def _as_json(value: Any, key: str) -> Any:
    """Copy a config that Python gave, which may hold only what a file could."""
    if isinstance(value, Mapping):
        return {str(name): _as_json(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item, f"{key}.{number}") for number, item in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, numbers.Real):  # numpy's too
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise InputError(
        f"config: {key}: expected text, a number, a list or a dict, but found a {type(value).__name__}. Name a model "
        "by its folder or hub id, and give rows and reward functions to run(config, rows, rewards=[...])."
    )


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


def _keys_and_values(overrides: Overrides) -> Iterator[tuple[str, Any]]:
    if isinstance(overrides, str):
        raise InputError(f"The overrides must be a list or a dict, such as [{overrides!r}].")
    if not isinstance(overrides, Mapping):
        yield from map(_parsed, overrides)
        return
    for key, value in _as_json(overrides, "").items():
        yield from [(key, value)] if "." in key else _within_sections(key, value)


def _within_sections(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A section that is given as a dict keeps its other keys."""
    if key in (*_SECTIONS, "teacher", "model.lora", "data.video") and isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _within_sections(f"{key}.{name}", item)
    else:
        yield key, value


def _parsed(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise InputError(f'The override "{override}" must be written key=value, such as train.steps=5.')
    return key, parse_value(key, text)


def parse_value(key: str, text: str) -> Any:
    """Read an override's value. A command line has no comments, so a # in plain text is a part of it."""
    try:
        value = yaml_text.parse(text, f"override {key}", has_comments=False)[0]
    except InputError as error:
        raise InputError(f"""{error} To give text with braces or colons, write '{key}="TEXT"'.""") from None
    is_plain_text = isinstance(value, str | None) and not text.lstrip().startswith(("'", '"', "|", ">"))
    return text.strip() if is_plain_text and "#" in text else value


def _set(tree: dict[str, Any], key: str, value: Any) -> str:
    """Set a dotted key in the tree, and return it."""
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
