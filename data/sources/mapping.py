"""`data.map`: a source's rows, as the user's function converts them."""

import array
import copy
import dataclasses
import hashlib
import pickle
import random
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from forktune.data import progress
from forktune.data.cache import Cache
from forktune.data.errors import BadRow, SkipRow, first_line
from forktune.data.sources.opening import RawRow, Source
from forktune.data.sources.spreadsheets import FAULTY_CELL
from forktune.data.storage import append_record, digest, read_record


def mapped(source: Source, function: Callable[[Any], Any], code_digest: str, known_columns: Collection[str]) -> Source:
    """Run `function` over the source, once, and keep its rows in a file without a name.

    The function may read anything, so only its results can show whether cached rows are current.
    """
    file = Cache("rows").scratch_file()
    results = hashlib.sha256()
    offsets = array.array("q")
    state = random.getstate()
    random.seed(0)  # so that a function that shuffles gives the same rows on every rank, and after resuming
    try:
        with progress.task(f"Mapping {source.name}") as task:
            for raw in source.read(known_columns):
                for record in map(_pickled, _converted(raw, function)):
                    offsets.append(append_record(file, record))
                    results.update(record)
                task.done += 1
    finally:
        random.setstate(state)
    file.flush()

    def read(_: Collection[str]) -> Iterator[RawRow]:
        return (pickle.loads(read_record(file, offset)) for offset in offsets)

    content = digest(source.digest, code_digest, results.hexdigest())
    return dataclasses.replace(source, digest=content, read=read, count=lambda _: len(offsets))


def _converted(raw: RawRow, function: Callable[[Any], Any]) -> list[RawRow]:
    if isinstance(raw.fields, Exception):
        return [raw]
    if raw.in_cells and FAULTY_CELL in raw.fields.values():  # the function may read any column
        return [raw._replace(fields=BadRow("a cell holds an error, or a formula without a saved value. Fix it."))]
    try:
        # A copy, since the rows may be the caller's own.
        result = function(copy.deepcopy(raw.fields))
    except BadRow as problem:
        result = problem
    if result is None or (isinstance(result, list) and not result):
        result = SkipRow("left out by data.map")
    if isinstance(result, list):
        return [raw._replace(place=f"{raw.place}, item {n}", fields=row) for n, row in enumerate(result, 1)]
    if not isinstance(result, Mapping | Exception):
        result = BadRow(f"data.map gave a {type(result).__name__}. Return a dict, a list of dicts or None.")
    return [raw._replace(fields=result)]


def _pickled(row: RawRow) -> bytes:
    try:
        return pickle.dumps(row)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        problem = BadRow(
            f"data.map gave a value that is not data ({first_line(error)}). Return text, numbers or media."
        )
        return pickle.dumps(row._replace(fields=problem))
