"""Forktune's trainer: `run(load_config("quickstart"))`. Importing it does not import torch."""

from forktune.data.errors import InputError
from forktune.engine.api import run
from forktune.engine.config import load_config

__all__ = ["InputError", "load_config", "run"]
