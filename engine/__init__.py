"""Forktune's trainer: `run(load_config("quickstart"))`. Importing it does not import torch."""

from engine.shadowing import prefer_own_packages

prefer_own_packages()

from collections.abc import Callable, Sequence  # noqa: E402
from typing import Any  # noqa: E402

from data.errors import InputError  # noqa: E402
from engine.config import Config, check_complete, load_config  # noqa: E402

__all__ = ["InputError", "load_config", "run"]


def run(
    config: Config, train_data: Any = None, *, eval_data: Any = None, rewards: Sequence[Callable[..., Any]] = ()
) -> dict[str, Any]:
    """Train, or resume, and return what `summary.json` holds.

    `train_data` and `eval_data`, each a `datasets.Dataset` or a list of dicts, take the place of `data.train` and
    `data.eval`. `rewards` are functions like those of a `python` reward, and come after the config's own.
    """
    if not isinstance(config, Config) or callable(rewards):
        raise InputError("Call this as run(load_config(...), rewards=[function, ...]).")
    check_complete(config, train_data is not None, eval_data is not None, len(rewards))
    # The saved config must not name files that the run never read.
    replaced = {name: None for name, rows in (("train", train_data), ("eval", eval_data)) if rows is not None}
    config = config.model_copy(update={"data": config.data.model_copy(update=replaced)})
    from engine.loop import train

    return train(config, train_data, eval_data, rewards)
