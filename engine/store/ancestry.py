"""The published model that a tuned one goes back to."""

import contextlib
from collections.abc import Mapping

from forktune.data.errors import InputError
from forktune.engine.store import provenance
from forktune.models.files import locate
from forktune.models.files.locate import ModelLocation


def original_model(tuned: ModelLocation, revision: str | None, commits: Mapping[str, str]) -> ModelLocation | None:
    """Follow a tuned model back through earlier runs. Return None where one's starting model can no longer be found.

    `revision` is that of the model with which the last run started, and `commits` are that run's.
    """
    location = tuned
    visited = set()
    while location not in visited:
        visited.add(location)
        if location.adapter is not None:
            location = location.without_adapter()
        elif start := provenance.read(location.folder).get("start"):
            with contextlib.suppress(InputError):
                asked_for = revision if location == tuned else None
                found = locate.find(start, asked_for, location.trust_remote_code, commits)
                found.config()
                location = found
    return None if provenance.read(location.folder) else location
