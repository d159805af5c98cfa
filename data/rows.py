"""Prepared rows, which stay in a cache file and are read one at a time."""

import dataclasses
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from forktune.data.errors import InputError
from forktune.data.report import Report
from forktune.data.row import Row
from forktune.data.storage import bytes_digest, digest


class IndexEntry(NamedTuple):
    """What stays in memory for each row: where it is in the file, and what batching and splitting need to know."""

    offset: int
    prompt_tokens: int
    chosen_tokens: int  # the scored ones; an SFT row's answer counts as chosen
    rejected_tokens: int
    longest_tokens: int  # in a prompt and one answer, which is what max_length bounds
    fork_tokens: int
    scored_turns: int  # of the side that has the most
    has_media: bool
    prompt_hash: int


INDEX_DTYPE = np.dtype([(name, np.int64) for name in IndexEntry._fields])


@dataclass(frozen=True)
class Rows:
    """The usable rows of a source, or a part of them."""

    folder: Path
    report: Report
    index: np.ndarray  # of INDEX_DTYPE

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, position: int) -> Row:
        with (self.folder / "rows.jsonl").open("rb") as file:
            file.seek(self.index["offset"][position])
            return Row.from_json(json.loads(file.readline()))

    def __iter__(self) -> Iterator[Row]:
        return (self[position] for position in range(len(self)))

    def batches(self, size: int) -> Iterator[list[Row]]:
        for start in range(0, len(self), size):
            yield [self[position] for position in range(start, min(start + size, len(self)))]

    @property
    def content(self) -> str:
        """A hash of these rows, wherever they are stored."""
        return digest(self.report.content, bytes_digest(self.index["prompt_hash"].astype("<i8").tobytes()))

    def representative(self) -> Row:
        """Return the first row that has media, or else the first row."""
        return self[int(self.index["has_media"].argmax())]

    def skipped(self) -> Iterator[dict[str, str]]:
        """Yield the place, reason and detail of each row that was left out."""
        with (self.folder / "skipped.jsonl").open(encoding="utf-8") as file:
            yield from map(json.loads, file)

    def split(self, fraction: float, seed: int) -> tuple[Self, Self]:
        """Hold out a fraction of the prompts, so that none is on both sides."""
        prompts = np.unique(self.index["prompt_hash"])
        if len(prompts) < 2:
            raise InputError(f"{self.report.source} has a single prompt, so none can be held out. Set data.eval=null.")
        count = min(max(1, round(fraction * len(prompts))), len(prompts) - 1)
        held_out_prompts = np.random.default_rng(seed).permutation(prompts)[:count]
        is_held_out = np.isin(self.index["prompt_hash"], held_out_prompts)
        train = dataclasses.replace(self, index=self.index[~is_held_out])
        held_out = dataclasses.replace(self, index=self.index[is_held_out])
        return train, held_out
