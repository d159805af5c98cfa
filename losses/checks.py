"""Argument checks shared by the built-in losses, so that each body can read like its formula."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def same_shape(**tensors: Tensor) -> None:
    """Refuse tensors that would broadcast: [B] against [B, 1] gives a plausible and wrong [B, B]."""
    if len({tensor.shape for tensor in tensors.values()}) > 1:
        shapes = ", ".join(f"{name} is {list(tensor.shape)}" for name, tensor in tensors.items())
        raise ValueError(f"These arguments must have the same shape, but {shapes}.")


def checked(loss: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Check a preference loss's per-pair tensors and its common keywords, by parameter name."""
    signature = inspect.signature(loss)
    per_pair = [name for name in signature.parameters if name.startswith(("policy_", "ref_")) or "_lengths" in name]

    @functools.wraps(loss)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        given = signature.bind(*args, **kwargs).arguments
        same_shape(**{name: given[name] for name in per_pair})
        if given["policy_chosen"].ndim > 1:
            shape = list(given["policy_chosen"].shape)
            raise ValueError(f"Log-probs must have shape [B], not {shape}; sum them over each answer's tokens.")
        for name in ("beta", "discopop_tau"):
            if name in given and not 0 < given[name] < math.inf:
                raise ValueError(f"{name} must be a number greater than 0, not {given[name]}.")
        if not 0 <= given.get("label_smoothing", 0) < 0.5:
            raise ValueError(f"label_smoothing must be at least 0 and below 0.5, not {given['label_smoothing']}.")
        return loss(*args, **kwargs)

    return call
