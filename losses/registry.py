"""Preference losses by name."""

import difflib
from collections.abc import Callable
from typing import Any, TypeVar

Loss = TypeVar("Loss", bound=Callable[..., Any])

_registered: dict[str, Callable[..., Any]] = {}


def register(name: str) -> Callable[[Loss], Loss]:
    """Return a decorator that makes a loss available as `get(name)`."""

    def add(function: Loss) -> Loss:
        # The same module may define a loss again, as a notebook cell does when it is rerun.
        if name in _registered and _registered[name].__module__ != function.__module__:
            raise ValueError(f"A loss named {name!r} already comes from {_registered[name].__module__}; rename yours.")
        _registered[name] = function
        return function

    return add


def get(name: str) -> Callable[..., Any]:
    """Return the loss registered under `name`."""
    if name not in _registered:
        hint = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(name, _registered, n=1))
        raise ValueError(f"There is no loss named {name!r}.{hint} Registered: {', '.join(names())}.")
    return _registered[name]


def names() -> list[str]:
    """Return the registered names in alphabetical order."""
    return sorted(_registered)
