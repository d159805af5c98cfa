"""`import engine` gives the objects of `forktune.engine`, and `python -m engine.NAME` runs its commands."""

from typing import TYPE_CHECKING

from forktune._aliases import alias, folder_of

if TYPE_CHECKING:
    from forktune.engine import *  # noqa: F403
else:
    _folders, __getattr__ = alias("engine")
    __path__ = [*_folders, folder_of("engine")]
