"""Our packages have common names. Keep a user's own `data/` or `models.py` from being imported in their place."""

import sys
from importlib.machinery import PathFinder
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[1]
_PACKAGES = ("data", "models", "losses")


def _is_foreign(origin: str | None) -> bool:
    return origin is not None and Path(origin).resolve().parents[1] != _ROOT


def prefer_own_packages() -> None:
    for name in _PACKAGES:
        if _is_foreign(origin := getattr(sys.modules.get(name), "__file__", None)):
            raise ImportError(
                f"Forktune has its own package named {name!r}, but {origin} is imported already. Rename that."
            )
    for entry in list(sys.path):
        if any(_is_foreign(getattr(PathFinder.find_spec(name, [entry]), "origin", None)) for name in _PACKAGES):
            sys.path.remove(entry)
            sys.path.append(entry)
