"""Align text, vision and audio language models. `forktune COMMAND --help` describes a command."""

import argparse
import importlib
import json
import shutil
from pathlib import Path

from forktune.data.errors import InputError, nearest
from forktune.engine.commands import parsing
from forktune.engine.config import Config, recipes

_NAMES = (
    "train",
    "check",
    "evaluate",
    "compare",
    "chat",
    "generate",
    "sample",
    "export",
    "sweep",
    "assemble",
    "report",
)


def _recipes(arguments: parsing.Arguments) -> None:
    """List the bundled recipes, or copy one out for editing."""
    parser = parsing.parser("recipes", _recipes.__doc__)
    parser.add_argument("name", nargs="?", help="the recipe to copy")
    parser.add_argument("file", nargs="?", type=Path, help="where to; default: NAME.yaml")
    given = parser.parse_args(arguments)
    if given.name is None:
        for name, path in recipes().items():
            print(f"{name:<22}{path.read_text(encoding='utf-8').splitlines()[0].removeprefix('# ')}")
        return
    if given.name not in recipes():
        raise InputError(f"There is no recipe {given.name}. {nearest(given.name, recipes())}")
    target = given.file or Path(f"{given.name}.yaml")
    if target.exists():
        raise InputError(f"{target} exists already. Name a new file.")
    target.parent.mkdir(parents=True, exist_ok=True)
    print(f"Wrote {shutil.copyfile(recipes()[given.name], target)}.")


def _schema(arguments: parsing.Arguments) -> None:
    """Print the config's JSON schema, for editors."""
    parsing.parser("schema", _schema.__doc__).parse_args(arguments)
    print(json.dumps(Config.model_json_schema(), indent=2))


def main(arguments: parsing.Arguments = None) -> int:
    modules = {name: importlib.import_module(f"forktune.engine.{name}") for name in _NAMES}
    commands = {name: (module.main, module.__doc__) for name, module in modules.items()}
    commands |= {"recipes": (_recipes, _recipes.__doc__), "schema": (_schema, _schema.__doc__)}
    listing = "\n".join(f"  {name:<10}{summary}" for name, (_, summary) in commands.items())
    parser = argparse.ArgumentParser(
        "forktune", description=__doc__, epilog=f"commands:\n{listing}", formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("command", choices=commands, metavar="COMMAND")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the command's own")
    given = parser.parse_args(arguments)
    command, _ = commands[given.command]
    return parsing.exit_status(lambda _: command(given.arguments), arguments)
