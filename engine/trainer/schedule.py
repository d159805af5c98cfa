"""The length of a run, the learning rate at each step, and rates that are mistakes. This does not import torch."""

import math

from forktune.data.errors import InputError
from forktune.data.log import log
from forktune.engine.config import schema
from forktune.engine.store.folder import RunFolder

_EVALUATIONS_FOR_THE_BEST = 10
# AdamW moves each weight by about the rate, and most weights are under 0.1. SGD's step has the gradient as a factor.
_HIGHEST_USUAL = {"adamw": 0.01, "adamw_8bit": 0.01, "sgd": 1.0}
_HIGHEST = {"adamw": 1.0, "adamw_8bit": 1.0, "sgd": 100.0}


def total_steps(settings: schema.Train, rows: int) -> int:
    return settings.steps or settings.epochs * math.ceil(rows / settings.batch_size)


def is_evaluated(settings: schema.Train, step: int, steps: int) -> bool:
    every = settings.eval_every
    if every is None and settings.keep_best:
        every = math.ceil(steps / _EVALUATIONS_FOR_THE_BEST)
    return step == steps or (every is not None and step % every == 0)


def learning_rate(settings: schema.Train, step: int, steps: int) -> float:
    """The rate of a step (from 1). It reaches its peak as warm-up ends, and would reach 0 just after the last step."""
    peak = float(settings.learning_rate)
    warmup = settings.warmup_steps
    if warmup < 1:  # a fraction of the run
        warmup = math.ceil(warmup * steps)
    if step <= warmup:
        return peak * step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    factors = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return peak * factors[settings.schedule]


def refuse_absurd_rate(train: schema.Train, folder: RunFolder) -> None:
    """A run that has begun with its rate may go on with it."""
    begun_with = folder.config().train.learning_rates if folder.is_run and folder.has_progress else {}
    for key, rate in train.learning_rates.items():
        if rate > _HIGHEST[train.optimizer] and rate != begun_with.get(key):
            mantissa, exponent = f"{rate:e}".split("e")
            meant = f"Did you mean {float(mantissa):g}e-{int(exponent)}? " if int(exponent) > 2 else ""
            automatic = ", and `auto` picks one" if key == "train.learning_rate" else ""
            raise InputError(
                f"{key}: {rate:g} would ruin the weights in one step. {meant}Usual rates are from 1e-6 to "
                f"1e-3{automatic}."
            )


def warn_of_doubts(train: schema.Train, steps: int) -> None:
    rate = float(train.learning_rate)
    if rate > _HIGHEST_USUAL[train.optimizer]:
        log.warning(f"train.learning_rate is {rate:g}, which few models survive. Usual rates are from 1e-6 to 1e-3.")
    if train.warmup_steps > steps:
        log.warning(f"train.warmup_steps is more than the run's {steps} steps, so the rate never peaks.")
