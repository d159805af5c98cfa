"""What the names of a run's models meant when it began. A branch on the Hub moves, and a run gets a new final/.

Rewards and estimates look their models up by name, far from the run's folder. So the pins are put in force around all
that loading, and `find_model` consults them.
"""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Self

from forktune.engine.store.folder import RunFolder
from forktune.migration import records as migrated

if TYPE_CHECKING:
    from forktune.models.files.locate import ModelLocation

_COMMIT_OF = "commit of "  # among a run's digests. It is stored, so its spelling is fixed.


class Pins:
    """`content` is as run.json holds it:

    "commit of lab/tiny": "12fd25…"         the commit at which that name is loaded
    "reference model's weights": "9be0…"    a fingerprint, which picks among the models that a run has had
    """

    def __init__(self, content: Mapping[str, str | None] | None = None) -> None:
        content = content or {}
        self.digests = [value for value in content.values() if value]
        self.commits = {
            key.removeprefix(_COMMIT_OF): commit for key, commit in content.items() if commit and _COMMIT_OF in key
        }

    @classmethod
    def of(cls, folder: RunFolder | None) -> Self:
        """A run that has taken no step is bound to nothing."""
        return cls(folder.record.content if folder is not None and folder.is_run and folder.has_progress else None)

    @property
    def content(self) -> dict[str, str | None]:
        """The commits, with those that have been looked up since, for a run to store."""
        return {_COMMIT_OF + name: commit for name, commit in self.commits.items()}

    @contextlib.contextmanager
    def applied(self, found: "ModelLocation | None" = None) -> Iterator[Self]:
        """A model that was `found` before keeps its commit."""
        self.commits |= found.commits if found else {}
        token = _IN_FORCE.set(self)
        try:
            yield self
        finally:
            _IN_FORCE.reset(token)

    def find(self, name: str, revision: str | None, trust_remote_code: bool) -> "ModelLocation":
        """As `locate.find`. A hub name that is new keeps, from now on, the commit that it has now."""
        from forktune.models.files import locate  # it needs torch

        location = locate.find(name, revision, trust_remote_code, self.commits)
        if self.digests and not location.commits.keys() <= self.commits.keys():
            location = migrated.at_commit_of_run(location, self.digests)
        self.commits |= location.commits
        return location


_IN_FORCE: ContextVar[Pins] = ContextVar("pins")


def in_force() -> Pins:
    return _IN_FORCE.get(None) or Pins()
