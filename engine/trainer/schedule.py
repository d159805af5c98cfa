"""The length of a run, and the learning rate at each step."""

import math

from forktune.engine.config import schema

_EVALUATIONS_FOR_THE_BEST = 10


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
