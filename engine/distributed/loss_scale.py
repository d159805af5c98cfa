"""Loss scaling for float16, in which small gradients would round to 0.

An update whose gradient overflows is repeated at a lower scale, and not skipped, so no batch is lost.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

_UPDATES_BEFORE_GROWTH = 200

MethodT = TypeVar("MethodT", bound=Callable[..., Any])


class LossScale(NamedTuple):
    factor: float = 2.0**12
    updates_since_change: int = 0

    def after_overflow(self) -> "LossScale":
        return LossScale(self.factor / 4)

    def after_update(self) -> "LossScale":
        if self.updates_since_change + 1 < _UPDATES_BEFORE_GROWTH:
            return LossScale(self.factor, self.updates_since_change + 1)
        return LossScale(min(2 * self.factor, 2.0**24))

    @property
    def can_fall(self) -> bool:
        return self.factor > 2.0**-8


class GradientOverflow(Exception):
    """The scale has been lowered, and the gradient is to be computed again. All ranks raise this together."""


def retry_on_overflow(method: MethodT) -> MethodT:
    @functools.wraps(method)
    def retried(*args: Any, **kwargs: Any) -> Any:
        while True:
            try:
                return method(*args, **kwargs)
            except GradientOverflow:
                continue

    return cast(MethodT, retried)
