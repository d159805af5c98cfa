"""Learning rates that are typing mistakes. This does not import torch."""

from forktune.data.errors import InputError
from forktune.data.log import log
from forktune.engine.config import schema
from forktune.engine.store.folder import RunFolder

# AdamW moves each weight by about the rate, and most weights are under 0.1. SGD's step has the gradient as a factor.
_HIGHEST_USUAL = {"adamw": 0.01, "sgd": 1.0}
_HIGHEST = {"adamw": 1.0, "sgd": 100.0}


def refuse_absurd_rate(train: schema.Train, folder: RunFolder) -> None:
    """A run that has begun with its rate may go on with it."""
    rate = float(train.learning_rate)
    has_begun = folder.is_run and folder.has_progress and folder.config().train.learning_rate == rate
    if rate > _HIGHEST[train.optimizer] and not has_begun:
        mantissa, exponent = f"{rate:e}".split("e")
        meant = f"Did you mean {float(mantissa):g}e-{int(exponent)}? " if int(exponent) > 2 else ""
        raise InputError(
            f"train.learning_rate: {rate:g} would ruin the weights in one step. {meant}Usual rates are from 1e-6 to "
            "1e-3, and `auto` picks one."
        )


def warn_of_doubts(train: schema.Train, steps: int) -> None:
    rate = float(train.learning_rate)
    if rate > _HIGHEST_USUAL[train.optimizer]:
        log.warning(f"train.learning_rate is {rate:g}, which few models survive. Usual rates are from 1e-6 to 1e-3.")
    if train.warmup_steps > steps:
        log.warning(f"train.warmup_steps is more than the run's {steps} steps, so the rate never peaks.")
