"""Training from Python."""

from collections.abc import Callable, Sequence
from typing import Any

from forktune.data.errors import InputError
from forktune.engine.config import Config, check_complete, check_trainable


def run(
    config: Config,
    train_data: Any = None,
    *,
    eval_data: Any = None,
    rewards: Sequence[Callable[..., Any]] = (),
    on_step: Callable[[int, dict[str, float]], Any] | None = None,
) -> dict[str, Any]:
    """Train, or resume, and return what `summary.json` holds.

    `train_data` and `eval_data`, each a `datasets.Dataset`, a pandas frame or a list of dicts, take the place of
    `data.train` and `data.eval`. `rewards` are functions like those of a `python` reward, and follow the config's own.
    `on_step` is given each step's number and metrics. A true result ends the run there, finished and saved.
    """
    if not isinstance(config, Config) or callable(rewards) or not (on_step is None or callable(on_step)):
        raise InputError("Call this as run(load_config(...), rewards=[function, ...], on_step=function).")
    check_complete(config, has_data=train_data is not None, has_eval=eval_data is not None, more_rewards=len(rewards))
    check_trainable(config)

    # The saved config must not name files that the run never read.
    if train_data is not None:
        config = config.updated("data", train=None)
    if eval_data is not None:
        config = config.updated("data", eval=None)

    from forktune.engine.trainer.start import train  # imports torch, which a mistake above should not wait for

    return train(config, train_data, eval_data, rewards, on_step=on_step)
