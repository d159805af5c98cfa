"""Media from other rows: as mDPO's corruption, and to measure whether a model uses its own."""

from collections.abc import Callable

import numpy as np

from forktune.data.errors import InputError
from forktune.data.example import MediaFile
from forktune.data.row import Row
from forktune.data.rows import Rows

_TRIES = 100


def partner(row: Row, among: Rows, random: np.random.Generator) -> Row | None:
    """Pick a row with as many pictures and clips as this one, but different ones."""

    def fits(other: Row) -> bool:
        return _counts(other) == _counts(row) and other.example.media_digests != row.example.media_digests

    return _pick(among, random, fits, _TRIES) if row.example.media else None


def other_files(row: Row, kind: str, among: Rows, random: np.random.Generator) -> list[MediaFile]:
    """Return as many files of this kind as the row has, from a row that has some that are not its own."""
    own = row.example.media[kind]

    def new_in(other: Row) -> list[MediaFile]:
        return [file for file in other.example.media.get(kind, []) if all(file.digest != one.digest for one in own)]

    other = _pick(among, random, lambda candidate: bool(new_in(candidate)), len(among))
    if other is None:
        raise InputError(f"{row.place}: no other row of its data has another {kind}. Set corruption.{kind} to crop.")
    files = new_in(other)
    return [files[number % len(files)] for number in range(len(own))]


def _pick(among: Rows, random: np.random.Generator, fits: Callable[[Row], bool], tries: int) -> Row | None:
    positions = random.permutation(np.flatnonzero(among.index["has_media"]))[:tries]
    return next(filter(fits, (among[position] for position in positions)), None)


def _counts(row: Row) -> dict[str, int]:
    return {kind: len(files) for kind, files in row.example.media.items()}
