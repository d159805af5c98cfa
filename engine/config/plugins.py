"""Users' functions: in a module, or in a file, which is loaded by its path so that its name cannot clash."""

import importlib.machinery
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, Self

from forktune.data.errors import InputError, first_line
from forktune.data.storage import digest
from forktune.engine.errors import RunFailure

_DEMO_FILE = Path(__file__).parents[1] / "recipes" / "environments.py"  # for demo:NAME
_SOURCES: dict[Path, bytes] = {}  # of the modules that were imported here


class FunctionName(NamedTuple):
    """`file.py:name` or `package.module:name`, taken apart. The file is empty where the text has no colon."""

    file: str
    name: str

    @classmethod
    def parse(cls, text: str) -> Self:
        file, _, name = text.rpartition(":")
        return cls(file, name)

    @property
    def is_module(self) -> bool:
        *packages, last = self.file.split(".")
        return self.file != "demo" and last not in ("py", "pyc") and all(map(str.isidentifier, [*packages, last]))

    @property
    def path(self) -> Path:
        if self.is_module:
            return _file_of_module(self.file)
        return _DEMO_FILE if self.file == "demo" else Path(self.file).expanduser()


def _file_of_module(name: str) -> Path:
    """Find it without importing its packages, since the user may not yet have agreed to run them."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # last, so that it shadows nothing
    top, *inner = name.split(".")
    spec = importlib.util.find_spec(top) if top != "__main__" else None
    for part in inner:
        folders = list(spec.submodule_search_locations or ()) if spec else []
        folders_of_part = [str(Path(folder, part)) for folder in folders if Path(folder, part).is_dir()]
        spec = importlib.machinery.PathFinder.find_spec(part, folders)
        if spec is not None and not spec.has_location:  # a folder without __init__.py
            spec.submodule_search_locations = folders_of_part
    if spec is None or not spec.has_location:
        raise InputError(f"There is no module {name}, installed or in {Path.cwd()}. Install it, or write file.py:name.")
    return Path(str(spec.origin))


class Plugins:
    """Runs each file once, however many of a run's functions are in it."""

    def __init__(self) -> None:
        self._modules: dict[Path, ModuleType] = {}

    def module(self, function: FunctionName) -> ModuleType:
        path = function.path.resolve()
        if path not in self._modules:
            self._modules[path] = (
                _imported(function.file, path) if function.is_module else _run_file(path, function.file)
            )
        return self._modules[path]

    def functions(self, function: FunctionName, holder: type) -> Any:
        """As `function`, where the name may also be that of a list or a dict of them."""
        found = getattr(self.module(function), function.name, None)
        members = found.values() if isinstance(found, dict) else found
        is_collection = isinstance(found, holder) and members and all(map(callable, members))
        return found if is_collection else self.function(function)

    def function(self, function: FunctionName) -> Any:
        found = getattr(self.module(function), function.name, None)
        if not callable(found):
            raise InputError(f"{function.file} has no function or class named {function.name}.")
        return found


def _imported(name: str, path: Path) -> ModuleType:
    """In a notebook its file may have been edited since the last run, which goes by that file's content."""
    source = path.read_bytes()
    try:
        module = importlib.import_module(name)
        if _SOURCES.setdefault(path, source) != source:
            exec(compile(source, path, "exec"), vars(module))
            _SOURCES[path] = source
        return module
    except (Exception, SystemExit) as error:  # the user's code may raise anything
        raise failure(f"{name} does not import:", error) from error


def _run_file(path: Path, as_written: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"forktune_plugin_{digest(str(path))}", path)
    if spec is None:
        raise InputError(f"{as_written} is not a Python file. Its name must end in .py.")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # last, so that it finds its neighbours and shadows nothing
    try:
        # From source, since cached bytecode misses an edit that is made within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:  # the user's code may raise anything
        raise failure(f"{as_written} does not import:", error) from error
    return module


def failure(opening: str, error: BaseException) -> Exception:
    """Return what to raise for an error in the user's code. A `sys.exit()` there must not pass for success."""
    kind = RunFailure if isinstance(error, SystemExit) else InputError
    return kind(f"{opening} {describe(error)}")


def describe(error: BaseException) -> str:
    """Say what the user's code raised and where, in place of a traceback."""
    description = f"{type(error).__name__}: {first_line(error)}" if str(error) else type(error).__name__
    for frame, line in traceback.walk_tb(error.__traceback__):
        if not frame.f_globals.get("__name__", "").startswith("forktune."):
            return f"{description} ({frame.f_code.co_filename}, line {line})"
    return description


def name_of(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)
