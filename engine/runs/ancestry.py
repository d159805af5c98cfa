"""The published model that a tuned one goes back to."""

import contextlib
import re
from pathlib import Path

from forktune.data.errors import InputError
from forktune.data.storage import read_json
from forktune.engine.runs import provenance
from forktune.models.io import locate
from forktune.models.io.locate import ModelLocation

_HUB_ID = r"\w[\w.-]*(?:/[\w.-]+)?"


def original_model(tuned: ModelLocation, revision: str | None) -> ModelLocation | None:
    """Follow a tuned model back through earlier runs. Return None where one's starting model can no longer be found.

    `revision` is that of the model with which the last run started.
    """
    location = tuned
    visited = set()
    while location not in visited:
        visited.add(location)
        if location.adapter is not None:
            location = location.without_adapter()
        elif start := provenance.read(location.folder).get("start"):
            with contextlib.suppress(InputError):
                found = locate.find(start, revision if location == tuned else None, location.trust_remote_code)
                found.config()
                location = found
    return None if provenance.read(location.folder) else location


def published_name(tuned: Path) -> str | None:
    """Return the hub id that a tuned model goes back to, or None where the trail ends in a folder. It needs no Hub."""
    name = str(tuned)
    visited = set()
    while Path(name).is_dir():
        if name in visited or not (parent := _made_from(Path(name))):
            return None
        visited.add(name)
        name = parent
    return name if re.fullmatch(_HUB_ID, name) else None


def _made_from(folder: Path) -> str | None:
    if (folder / "adapter_config.json").exists():
        return read_json(folder / "adapter_config.json").get("base_model_name_or_path")
    if record := provenance.read(folder):
        return record.get("start")
    # An export has no record, which would hold paths, but its card names the base. Anyone else's card names the model
    # before its own.
    card = folder / "README.md"
    header = card.read_text(encoding="utf-8", errors="replace").partition("\n---")[0] if card.exists() else ""
    base = re.search(f"^base_model: ({_HUB_ID})$", header, re.MULTILINE)
    return base[1] if base and "- forktune\n" in header else None
