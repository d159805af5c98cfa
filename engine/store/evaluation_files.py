"""The files that `evaluate` writes: evaluation.json, evaluation-2.json and so on, each with its rows beside it."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from forktune.data.log import log
from forktune.data.storage import numbered
from forktune.engine.store.folder import RunFolder

FIRST = "evaluation.json"


def rows_file(path: Path) -> Path:
    return path.with_suffix(".jsonl")


def taken(path: Path) -> Path | None:
    """Return whichever of the two files exists."""
    return next((one for one in (path, rows_file(path)) if one.exists()), None)


def unused(path: Path) -> Path:
    return next(one for one in numbered(path) if not taken(one))


def write(path: Path, content: dict[str, Any], rows: Iterable[dict[str, Any]]) -> None:
    path = unused(path)  # only now, since another evaluation may have ended meanwhile
    place = RunFolder(path.parent)
    place.write_records(rows_file(path).name, rows)
    place.write(path.name, content)
    log.info(f"Wrote {path}, and each row to {rows_file(path).name} beside it.")


def newest_first(folder: RunFolder) -> list[dict[str, Any]]:
    names = [re.fullmatch(r"evaluation(?:-(\d+))?\.json", path.name) for path in folder.path.iterdir()]
    in_order = sorted(filter(None, names), key=lambda name: int(name[1] or 1), reverse=True)
    return [folder.read(name[0]) for name in in_order]
