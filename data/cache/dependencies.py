"""The one way to say what a result depends on. Every cache is keyed by it, and resuming compares it."""

import functools
import importlib.metadata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from forktune.data.storage import bytes_digest, digest

# All that has a hand in a cached result, beside the result's own dependencies.
_OWN_PACKAGES = ("data", "models", "engine/rewards", "migration")
_LIBRARIES = (
    "torch", "torchvision", "transformers", "tokenizers", "peft", "bitsandbytes", "datasets", "pillow", "soundfile",
    "soxr", "av", "pillow-heif", "python-calamine", "pyarrow", "jinja2",
)  # fmt: skip


Digests = dict[str, str | None]


@dataclass(frozen=True)
class Dependencies:
    # Digests of what the result is made from, such as weights, under the names that a message should give them.
    # A run is not resumed after one has changed. Runs store them, so they must not vary with a library's version.
    content: dict[str, str | None] = field(default_factory=dict)
    # How it is computed, such as the device, as JSON-like values. A change here only makes the caches miss.
    computation: dict[str, Any] = field(default_factory=dict)

    def __or__(self, other: "Dependencies") -> "Dependencies":
        return Dependencies(self.content | other.content, self.computation | other.computation)

    def computed_with(self, **settings: Any) -> "Dependencies":
        return self | Dependencies(computation=settings)

    def owned_by(self, owner: str) -> "Dependencies":
        """Rename "weights" to "reference model's weights", and so on, to keep two owners' apart."""
        return Dependencies(
            {f"{owner}'s {name}": value for name, value in self.content.items()},
            {f"{owner}'s {name}": value for name, value in self.computation.items()},
        )

    def changed_since(self, stored_content: dict[str, str | None]) -> list[str]:
        """Return the names of the content that differs. What was not stored cannot be compared."""
        return [name for name, current in self.content.items() if stored_content.get(name, current) != current]

    @property
    def cache_key(self) -> str:
        return digest(self.content, self.computation, _software())


@functools.cache
def library_version(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)


@functools.cache
def _software() -> str:
    root = Path(__file__).parents[2]
    sources = [path for package in _OWN_PACKAGES for path in sorted((root / package).rglob("*.py"))]
    return digest([bytes_digest(path.read_bytes()) for path in sources], [*map(library_version, _LIBRARIES)])
