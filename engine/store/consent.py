"""Whether a command may run the Python code that a run's folder names. It may if the user has run that code before.

Somebody else's folder can claim anything, so what counts is evidence that does not travel with it: a note in the user's
own state folder.
"""

import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import platformdirs

from forktune.data import progress
from forktune.data.cache import file_digest
from forktune.data.errors import InputError
from forktune.data.log import log, printable
from forktune.data.storage import digest
from forktune.engine.config import Config, plugin_files
from forktune.engine.config.loading import is_under
from forktune.engine.config.rules import named_functions
from forktune.engine.config.schema import SERVER_KEY_VARIABLE
from forktune.engine.store.folder import RunFolder
from forktune.engine.store.saved_step import SavedStep


class _Code(NamedTuple):
    description: str
    identity: str  # it changes if the code, or where it comes from, does


def remember(saved: SavedStep | None, config: Config) -> None:
    """Note the code of a run that the user trains. `saved` is None before it has a model."""
    _note_as_trusted(_own_files(config) + _judges(config) + _remote_code(saved, config))


def remember_model(saved: SavedStep, config: Config) -> None:
    """Note a model that was written just now, by code that the user had agreed to."""
    _note_as_trusted(_remote_code(saved, config))


def require(saved: SavedStep, config: Config, is_given: bool, plugin_overrides: Sequence[str] | None = None) -> None:
    """Name the code that a command is about to run, and stop unless the user has agreed to it.

    A command that runs the loss and the rewards passes its overrides, as a file that those name is the user's choice.
    """
    folder = saved.folder
    code = _remote_code(saved, config)
    if plugin_overrides is not None:
        overridden = [override.partition("=")[0] for override in plugin_overrides]
        code += _own_files(config, overridden) + _judges(config, overridden)
    if not code:
        return
    listing = "\n".join(f"  {piece.description}" for piece in code)
    if all(_note_for(piece).exists() for piece in code):
        log.info(f"Running the Python code that {folder.path} names:\n{listing}")
        return
    warning = f"{folder.path} was not made here, or its code has changed. This command would run:\n{listing}"
    if is_given:
        log.info(warning)
    elif not _user_agrees(warning):
        raise InputError(f"{warning}\nRead that code, and add --trust-code if you trust it.")
    _note_as_trusted(code)


def _user_agrees(warning: str) -> bool:
    can_ask = sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty() and "RANK" not in os.environ
    if not can_ask:
        return False
    with progress.paused():
        print(printable(f"{warning}\nRun it? [y/N] "), end="", file=sys.stderr, flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")


def _own_files(config: Config, except_under: Sequence[str] = ()) -> list[_Code]:
    """A module may be any on the machine, so what counts there is also which function is called, and with what."""
    calls = {f"{key}.function": reward.call for key, reward in config.all_rewards.items() if reward.type == "python"}
    code = []
    for key, function in named_functions(config).items():
        if is_under(key, except_under):
            continue
        path = function.path.resolve()
        if function.is_module or calls.get(key, "").endswith(")"):
            call = calls.get(key, ":".join(function))
            code.append(_Code(f"{call}, in the file {path}", digest(call, str(path), _content(path))))
        else:
            code.append(_Code(f"the file {path}", digest(str(path), _content(path))))
    return list(dict.fromkeys(code))


def _judges(config: Config, except_under: Sequence[str] = ()) -> list[_Code]:
    """A judge is no code, but it is sent the user's rows, and whichever of their variables the run names."""
    judges = []
    if config.teacher and config.teacher.server and not is_under("teacher.server", except_under):
        address = config.teacher.server
        judges.append(
            _Code(f"calls to {address}, with the rows and ${SERVER_KEY_VARIABLE}", digest("teacher", address))
        )
    for key, reward in config.all_rewards.items():
        if reward.type != "judge":
            continue
        named = {"url": reward.url} | ({"api_key_env": reward.api_key_env} if reward.api_key_env else {})
        if not all(is_under(f"{key}.{name}", except_under) for name in named):
            sent = f"the rows and ${reward.key_variable}" if reward.key_variable else "the rows"
            judges.append(_Code(f"calls to {reward.url}, with {sent}", digest("judge", *named.values())))
    return judges


def _remote_code(saved: SavedStep | None, config: Config) -> list[_Code]:
    model = config.model
    if not model.trust_remote_code:
        return []
    # These name the starting model, the reference and an adapter's base, or are code themselves.
    patterns = ("forktune.json", "*config.json", "*.py")
    files = [path for pattern in patterns for path in saved.model.glob(pattern)] if saved else []
    reward_models = [name for reward in config.all_rewards.values() for name in reward.models()]
    reward_models += [config.teacher.name] if config.teacher and config.teacher.name else []
    named = reward_models
    if saved is None or not saved.is_final:  # a checkpoint's model may have no files yet
        named = [*reward_models, model.name, model.reference or model.name]
    identity = digest(
        sorted((path.name, _content(path)) for path in files), [str(Path(name).resolve()) for name in named]
    )
    models = dict.fromkeys([str(saved.model) if saved else None, model.name, model.reference, *reward_models])
    names = ", ".join(name for name in models if name)
    return [_Code(f"any code that comes with {names} or an adapter's base (model.trust_remote_code)", identity)]


def _content(path: Path) -> str | None:
    return file_digest(path) if path.is_file() else None


def _note_for(code: _Code) -> Path:
    return Path(platformdirs.user_state_dir("forktune"), "trusted-code", code.identity)


def _note_as_trusted(code: list[_Code]) -> None:
    for piece in code:
        with contextlib.suppress(OSError):  # without a home to write to, the user is asked again
            _note_for(piece).parent.mkdir(parents=True, exist_ok=True)
            _note_for(piece).write_text(f"{piece.description}\n", encoding="utf-8")


def code_digests(config: Config) -> dict[str, str]:
    """Return the "code" of run.json: a digest of each Python file that the config names."""
    return {str(path): file_digest(path) for path in plugin_files(config).values()}


def changed_files(folder: RunFolder, config: Config) -> list[str]:
    """A `data.map` does not count, since the rows that it gives are compared."""
    stored = folder.record.code
    files = {str(path): file_digest(path) for key, path in plugin_files(config).items() if not key.startswith("data.")}
    return [file for file, now in files.items() if stored.get(file, now) != now]
