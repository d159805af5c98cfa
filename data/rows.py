"""Prepared rows, which stay in their file and are read one at a time."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from forktune.data import split_groups
from forktune.data.errors import InputError
from forktune.data.report import Report
from forktune.data.row import Row
from forktune.data.row_file import RowFile
from forktune.data.storage import bytes_digest, digest


@dataclass(frozen=True)
class Rows:
    """The usable rows of one source or of several, or a part of them."""

    files: tuple[RowFile, ...]  # one for each source
    index: np.ndarray  # of INDEX_DTYPE

    @classmethod
    def of(cls, *files: RowFile) -> Self:
        index = np.concatenate([file.index for file in files])
        index["source"] = np.repeat(np.arange(len(files)), [len(file.index) for file in files])
        index["identity"] = np.arange(len(index))
        return cls(files, index)

    @property
    def reports(self) -> list[Report]:
        return [file.report for file in self.files]

    @property
    def report(self) -> Report:
        """That of rows from a single source."""
        (report,) = self.reports
        return report

    @property
    def name(self) -> str:
        return ", ".join(report.source for report in self.reports)

    def by_source(self) -> dict[str, Self]:
        """Return each source's rows, which may be none, under a short name that can be a part of a metric's."""
        parts: dict[str, Self] = {}
        for number, file in enumerate(self.files):
            index = self.index[self.index["source"] == number]
            index["source"] = 0
            label = re.sub(r"[^\w.-]+", "_", Path(file.report.source).name).strip("_.") or "source"
            while label in parts:
                label = f"{label}_{number + 1}"
            parts[label] = type(self)((file,), index)
        return parts

    def repeated(self, times: Sequence[int]) -> Self:
        """Return each source's rows so many times. A copy has an identity of its own, and so its own random draws."""
        all_rows = sum(len(file.index) for file in self.files)
        copies = []
        for copy_number in range(max(times)):
            copy = self.index[np.array(times)[self.index["source"]] > copy_number]
            copy["identity"] += copy_number * all_rows
            copies.append(copy)
        return dataclasses.replace(self, index=np.concatenate(copies))

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, position: int) -> Row:
        entry = self.index[position]
        row = self.files[entry["source"]].row(int(entry["number"]))
        return dataclasses.replace(row, index=int(entry["identity"]))

    def __iter__(self) -> Iterator[Row]:
        return (self[position] for position in range(len(self)))

    @property
    def content(self) -> str:
        """A hash of these rows, wherever they are stored."""
        prompts = self.index["prompt_hash"].astype("<i8").tobytes()
        return digest(*(report.content for report in self.reports), bytes_digest(prompts))

    @property
    def have_answers(self) -> bool:
        return bool(self.index["chosen_tokens"].any())

    @property
    def have_pairs(self) -> bool:
        return bool(self.index["rejected_tokens"].any())

    @property
    def documents(self) -> Self:
        return self.where(self.index["is_document"] == 1)

    @property
    def with_prompts(self) -> Self:
        """All but the documents."""
        return self.where(self.index["is_document"] == 0)

    def representative(self) -> Row:
        """Return the first row that has media, or else a prompt, or else the first document."""
        return self[int((self.index["has_media"] - self.index["is_document"]).argmax())]

    def skipped(self) -> Iterator[dict[str, str]]:
        """Yield the place, reason and detail of each row that was left out."""
        return (skip for file in self.files for skip in file.skipped())

    def where(self, is_kept: np.ndarray) -> Self:
        return dataclasses.replace(self, index=self.index[is_kept])

    def keys(self, distinctive: bool = True) -> split_groups.Keys:
        """Return the keys by which rows are grouped, with each row's position among these. None may be repeated."""
        parts = []
        for source, file in enumerate(self.files):
            keys = split_groups.distinctive(file.keys, file.row_count) if distinctive else file.keys
            of_source = np.flatnonzero(self.index["source"] == source)
            position_of = np.full(file.row_count, -1)
            position_of[self.index["number"][of_source]] = of_source
            keys = keys._replace(rows=position_of[keys.rows])
            parts.append(keys.where(keys.rows >= 0))
        return split_groups.Keys(*map(np.concatenate, zip(*parts, strict=True)))

    def group_of_each(self) -> np.ndarray:
        """Return each row's group, [rows]."""
        return split_groups.groups_of(split_groups.linking(self.keys(), self.index["source"]), len(self))

    def are_among(self, trained: np.ndarray) -> np.ndarray:
        """Return [rows], true for those that have one of the `trained` hashes."""
        return np.isin(np.arange(len(self)), self.keys(distinctive=False).rows_with(trained))

    def split(self, fraction: float, seed: int, trained: np.ndarray) -> tuple[Self, Self]:
        """Hold out each group whose draw is under `fraction`, and leave at least one on each side.

        A group with one of the `trained` hashes is not held out. That with the next lowest draw takes its place.
        """
        keys = self.keys()
        group_of_row = self.group_of_each()
        names = np.unique(group_of_row)
        if len(names) < 2:
            raise InputError(
                f"The rows of {self.name} all share a prompt, a media file or a value of data.group_by, so none "
                "can be held out. Give data.eval=FILE or data.eval=null, or name with data.group_by the column that "
                "tells them apart."
            )
        draws = split_groups.draws(names, seed)
        count = np.clip((draws < fraction).sum(), 1, len(names) - 1)
        candidates = names[np.argsort(draws)]
        candidates = candidates[~np.isin(candidates, group_of_row[keys.rows_with(trained)])]
        if not len(candidates):
            raise InputError(
                f"The starting model was trained on every row of {self.name}, so none can be held out. Give other "
                "rows with data.eval=FILE, or set data.eval=null."
            )
        is_held_out = np.isin(group_of_row, candidates[:count])
        return self.where(~is_held_out), self.where(is_held_out)
