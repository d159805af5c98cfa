"""`import losses` gives the objects of `forktune.losses`."""

from typing import TYPE_CHECKING

from forktune._aliases import alias

if TYPE_CHECKING:
    from forktune.losses import *  # noqa: F403
else:
    __path__, __getattr__ = alias("losses")
