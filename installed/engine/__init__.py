"""`import engine` gives the objects of `forktune.engine`, and `python -m engine.NAME` runs its commands."""

from pathlib import Path
from typing import TYPE_CHECKING

import forktune
from forktune._aliases import alias

if TYPE_CHECKING:
    from forktune.engine import *  # noqa: F403
else:
    _folders, __getattr__ = alias("engine")
    __path__ = [*_folders, str(Path(forktune.__file__).with_name("engine"))]
