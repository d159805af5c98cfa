"""Pairs whose two answers are shown different media, as ms-swift's rows with `rejected_images` are."""

import dataclasses

from forktune.data.column_names import is_empty
from forktune.data.errors import BadRow
from forktune.data.example import Candidate, Example
from forktune.data.formats.columns import Columns
from forktune.data.formats.options import ReadOptions
from forktune.data.formats.published import published_format
from forktune.data.media.modalities import MODALITIES


def columns_of(row: Columns) -> list[str]:
    """Return those that hold other media to compare the row's own with."""
    columns = filter(None, (row.column_for(f"corrupted_{kind}s") for kind in MODALITIES))
    return [column for column in columns if not is_empty(row.by_name[column])]


def has_one_answer(row: Columns, options: ReadOptions) -> bool:
    """Say whether the row is a pair only by its media."""
    is_pair = options.need == "pair" and options.takes_media_pairs and options.prefer_by is None
    return is_pair and bool(columns_of(row)) and not row.has("rejected") and published_format(row) is None


def is_media_pair(row: Columns, candidates: list[Candidate], options: ReadOptions) -> bool:
    """Beside two answers that differ, `corrupted_images` are for mDPO's own term, and DPO has no use for them."""
    columns = columns_of(row) if options.takes_media_pairs else []
    if not columns or (options.need == "pair" and len(candidates) == 1 and not has_one_answer(row, options)):
        return False  # the last is a scored response, which is paired up with other rows
    has_one_text = options.need == "pair" and all(candidate == candidates[0] for candidate in candidates)
    are_of_rejected = not options.use_corrupted and not all(column.startswith("corrupted_") for column in columns)
    return has_one_text or are_of_rejected


def as_media_pair(example: Example, ranked_pairs: list[tuple[int, int]] | None) -> Example:
    if any(better for better, _ in ranked_pairs or ()):
        raise BadRow("the row has rejected media beside ranked answers. Give one pair, or set data.pairs=extremes.")
    candidates = example.candidates * 2 if len(example.candidates) == 1 else example.candidates
    return dataclasses.replace(example, candidates=candidates, is_media_pair=len(set(media_by_candidate(example))) == 2)


def media_by_candidate(example: Example) -> list[tuple[str, ...]]:
    """Name the media that each side is shown."""
    sides = example.media, example.media | example.corrupted
    return [tuple(file.identity for files in side.values() for file in files) for side in sides]
