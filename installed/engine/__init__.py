"""`import engine` gives the objects of `forktune.engine`."""

from typing import TYPE_CHECKING

from forktune._aliases import alias

if TYPE_CHECKING:
    from forktune.engine import *  # noqa: F403
else:
    __path__, __getattr__ = alias("engine")
