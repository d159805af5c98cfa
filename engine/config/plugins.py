"""Users' functions, loaded by file path so that their module names cannot clash with ours."""

import importlib.util
import sys
import traceback
from pathlib import Path
from typing import Any

from forktune.data.errors import InputError, first_line
from forktune.data.storage import digest


def load_module(file: str) -> Any:
    path = Path(file).expanduser().resolve()
    spec = importlib.util.spec_from_file_location(f"forktune_plugin_{digest(str(path))}", path)
    if spec is None:
        raise InputError(f"{file} is not a Python file. Its name must end in .py.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # last, so that it finds its neighbours and shadows nothing
    try:
        # From source, since cached bytecode misses an edit that is made within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except Exception as error:  # the user's code may raise anything
        raise InputError(f"{file} does not import: {describe(error)}") from error
    return module


def load_function(reference: str) -> Any:
    file, _, name = reference.rpartition(":")
    if not callable(function := getattr(load_module(file), name, None)):
        raise InputError(f"{file} has no function named {name}.")
    return function


def describe(error: BaseException) -> str:
    """Say what the user's code raised and where, in place of a traceback. Call this in the frame that caught it."""
    theirs = traceback.extract_tb(error.__traceback__)[1:2]
    return f"{type(error).__name__}: {first_line(error)}" + "".join(f" ({f.filename}, line {f.lineno})" for f in theirs)


def name_of(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)
