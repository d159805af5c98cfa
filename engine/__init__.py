"""Forktune's trainer: `run(load_config("quickstart"))`. Importing it does not import torch."""

from forktune.data.errors import InputError
from forktune.engine import console  # noqa: F401 (it sends the log to stderr)
from forktune.engine.api import load, run
from forktune.engine.errors import AlreadyFinished, RunFailure, Stopped
from forktune.engine.store.own_settings import load_config

__all__ = ["AlreadyFinished", "InputError", "RunFailure", "Stopped", "load", "load_config", "run"]
