"""Training from Python, and loading the result."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from forktune.data.errors import InputError
from forktune.engine.config import Config, check_complete, check_trainable
from forktune.engine.config.schema import NUMBERED_ROWS


def run(
    config: Config,
    train_data: Any = None,
    *,
    eval_data: Any = None,
    rewards: Sequence[Callable[..., Any]] = (),
    tools: Sequence[Callable[..., Any]] = (),
    environment: Callable[[], Any] | Mapping[str, Callable[[], Any]] | None = None,
    on_step: Callable[[int, dict[str, float]], Any] | None = None,
) -> dict[str, Any]:
    """Train, or resume, and return what `summary.json` holds.

    `train_data` and `eval_data`, each a `datasets.Dataset`, a pandas frame or a list of dicts, take the place of
    `data.train` and `data.eval`. `rewards` are functions like those of a `python` reward, and follow the config's own.
    So do `tools`, while `environment`, a class or a factory, takes the place of the config's.
    `on_step` is given each step's number and metrics. A true result ends the run there, finished and saved.
    """
    factories = environment.values() if isinstance(environment, Mapping) else filter(None, [environment])
    are_lists = not (callable(rewards) or callable(tools))
    if not (
        isinstance(config, Config) and are_lists and all(map(callable, filter(None, [*tools, *factories, on_step])))
    ):
        raise InputError(
            "Call this as run(load_config(...), rewards=[function, ...], tools=[function, ...], environment=Class, "
            "on_step=function)."
        )
    if environment is not None:
        config = config.model_copy(update={"environment": None}).updated(
            "data", train=config.data.train or NUMBERED_ROWS
        )
    has_data, has_eval = train_data is not None, eval_data is not None
    check_complete(config, has_data, has_eval, len(rewards), bool(tools), has_environment=environment is not None)
    check_trainable(config)

    # The saved config must not name files that the run never read.
    if train_data is not None:
        config = config.updated("data", train=None)
    if eval_data is not None:
        config = config.updated("data", eval=None)

    # These import torch, which a mistake above should not wait for.
    from forktune.engine.loading.user_code import FromPython
    from forktune.engine.trainer.start import train

    return train(config, train_data, eval_data, FromPython(rewards, tools, environment), on_step=on_step)


def load(
    name: str | os.PathLike[str], *, dtype: Any = None, device: Any = None, trust_remote_code: bool = False
) -> tuple[Any, Any]:
    """Return a plain transformers model, with any adapter merged in, and its processor or tokenizer.

    `name` is a run, one of its checkpoints, or any model. By default it goes to the GPU if there is one, in float32.
    """
    from forktune.engine.store.opened_model import load_for_generating  # it imports torch

    return load_for_generating(os.fspath(name), dtype, device, trust_remote_code)
