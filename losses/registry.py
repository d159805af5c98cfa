"""Losses by name."""

import difflib
from collections.abc import Callable
from typing import Any, TypeVar

Loss = TypeVar("Loss", bound=Callable[..., Any])

# What a loss takes: two answers, one answer with its label, a sampled response's tokens, or two models' logits.
_KINDS = ("pair", "unpaired", "policy", "divergence")

_registered: dict[str, dict[str, Callable[..., Any]]] = {kind: {} for kind in _KINDS}


def register(name: str, kind: str = "pair") -> Callable[[Loss], Loss]:
    """Return a decorator that makes a loss available as `get(name)`."""
    _check_kind(kind)

    def add(function: Loss) -> Loss:
        earlier = next((of_kind[name] for of_kind in _registered.values() if name in of_kind), None)
        # The same module may define a loss again, as a notebook cell does when it is rerun.
        if earlier is not None and earlier.__module__ != function.__module__:
            raise ValueError(f"A loss named {name!r} already comes from {earlier.__module__}; rename yours.")
        _registered[kind][name] = function
        return function

    return add


def get(name: str, kind: str | None = None) -> Callable[..., Any]:
    """Return the loss registered under `name`. With a `kind`, it must be of that kind."""
    kinds = _KINDS if kind is None else (kind,)
    for one_kind in kinds:
        if name in names(one_kind):
            return _registered[one_kind][name]
    for other_kind in _KINDS:
        if name in names(other_kind):
            raise ValueError(f"The loss {name!r} is of the kind {other_kind!r}, and not {kind!r}.")
    known = sorted(other for one_kind in kinds for other in names(one_kind))
    hint = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(name, known, n=1))
    raise ValueError(f"There is no loss named {name!r}.{hint} Registered: {', '.join(known)}.")


def names(kind: str = "pair") -> list[str]:
    """Return the names of the losses of one kind, in alphabetical order."""
    _check_kind(kind)
    return sorted(_registered[kind])


def _check_kind(kind: str) -> None:
    if kind not in _KINDS:
        raise ValueError(f"kind must be one of {', '.join(_KINDS)}, not {kind!r}.")
