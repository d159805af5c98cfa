"""The top-level names `engine` and `losses`, which stand for our packages without hiding a project's own.

A project's `losses.py`, or `losses/` with an `__init__.py`, comes earlier on the import path and simply wins. A folder
without an `__init__.py` loses to any installed package, so the alias has to serve that folder's modules itself.
"""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any


def alias(name: str) -> tuple[list[str], Callable[[str], Any]]:
    """Return the `__path__` and the `__getattr__` of the top-level package that stands for `forktune.<name>`."""
    folders: list[str] = pkgutil.extend_path([], name)  # every folder of that name, in the order of sys.path

    def forward(attribute: str) -> Any:
        # For a module in one of the folders, AttributeError makes `from losses import focal` go on to import it.
        is_module = any(module.name == attribute for module in pkgutil.iter_modules(folders))
        if not is_module:
            package = importlib.import_module(f"forktune.{name}")
            if attribute == "__all__" or attribute in package.__all__:
                return getattr(package, attribute)
        raise AttributeError(f"module {name!r} has no attribute {attribute!r}")

    return folders, forward
