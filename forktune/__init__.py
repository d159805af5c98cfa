"""Forktune aligns text, vision and audio language models: `run(load_config("quickstart"))`.

This package is the one import root. Its subpackages are links to the repository's top-level folders of the same names.
"""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["AlreadyFinished", "InputError", "RunFailure", "Scorer", "Stopped", "load", "load_config", "losses", "run"]

if TYPE_CHECKING:
    from forktune import losses
    from forktune.engine import AlreadyFinished, InputError, RunFailure, Stopped, load, load_config, run
    from forktune.models.row_scorer import Scorer
else:

    def __getattr__(name: str) -> Any:
        """Import on first use, so that the losses need only torch, and reading a config does not need it at all."""
        if name == "losses":
            return importlib.import_module("forktune.losses")
        if name == "Scorer":
            return importlib.import_module("forktune.models.row_scorer").Scorer
        if name in __all__:
            return getattr(importlib.import_module("forktune.engine"), name)
        raise AttributeError(f"module 'forktune' has no attribute {name!r}")
