"""Which rows a run of an earlier release read and held out, and its digests of them.

The rows are read by today's reader, which is steered to what the release did wherever that was a choice. Where the
release misread a row, the digest then differs, and the run is not resumed.
"""

import dataclasses
import functools
import shlex
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from forktune.data.column_names import ROLES
from forktune.data.errors import BadRow, InputError, SkipRow, UnusedData
from forktune.data.formats.columns import Columns
from forktune.data.formats.conversations import read_conversation
from forktune.data.formats.options import ReadOptions, TemplateFacts
from forktune.data.log import log
from forktune.data.rendering.renderer import Renderer
from forktune.data.row import Row
from forktune.data.row_file import RowFile
from forktune.data.rows import Rows
from forktune.data.sources.folders import Use
from forktune.data.sources.opening import RawRow, Source
from forktune.data.storage import bytes_digest, digest
from forktune.engine.config import plugin_files
from forktune.engine.inputs import trained_rows
from forktune.engine.inputs.reading import AnySource, Reading, reading_for
from forktune.engine.store.folder import HELD_OUT_DATA, RunFolder
from forktune.engine.store.opened_model import open_start
from forktune.migration import records

_OBEYED_A_LABEL = "by a weight of 0 or a false label"  # in a line of run.json's "data"
_PARTED_EARLY = "the two chats differ before their last turn"
_NO_ROOM = "the prompt leaves no room for an answer"


def reading_to_resume(folder: RunFolder, reading: Reading) -> Reading:
    return _Resuming(folder, reading) if records.is_old(folder) else reading


def reading_to_evaluate(folder: RunFolder, reading: Reading) -> Reading:
    return _OldReading(folder, reading) if records.is_old(folder) else reading


def trained_keys(folder: RunFolder) -> np.ndarray:
    """Make the trained-rows.npy of a run that has none from its data. Rows of doubt count as trained on."""
    from forktune.engine.inputs import splits  # it builds on this module

    config = folder.config()
    try:
        if config.data.train is None or any(key.startswith("data.") for key in plugin_files(config)):
            raise InputError("Python code gave its rows.")
        inherited = trained_rows.of_model(folder.record.origin["start"])
        _, renderer = open_start(folder, trust_remote_code=False)  # none of the run's code runs for this
        reading = reading_to_evaluate(folder, reading_for(config, renderer))
        fraction = config.data.eval if isinstance(config.data.eval, float) else None
        rows = reading.rows(splits.listed(config.data, "train"), "train", config.eval_rewards if fraction else ())
        stored = folder.record.content[HELD_OUT_DATA]
        held_out = reading.held_out_by_the_run(rows, fraction, config.seed, inherited, stored) if fraction else None
    except InputError as error:
        log.warning(f"What {folder.path} trained on is not known, so held-out rows may be among it. {error}")
        return trained_rows.NONE
    if held_out is None:
        return np.union1d(inherited, rows.keys().hashes)
    return np.union1d(inherited, rows.where(~np.isin(rows.index["identity"], held_out.index["identity"])).keys().hashes)


class _OldReading(Reading):
    def __init__(self, folder: RunFolder, reading: Reading) -> None:
        super().__init__(reading.data, reading.renderer, reading.options, reading.uses_documents)
        self.skips_bad_rows = True  # a row that is malformed only today changes the digest
        self._folder = folder

    def must_match(self, setting: str, use: Use | None) -> bool:
        return super().must_match(setting, "eval")  # `data.media_root` could stand beside text

    def open(self, source: AnySource, use: Use | None) -> Source:
        return super().open(source, None if use == "train" else use)  # a test file could be among the shards

    def prepare(self, source: Source, options: ReadOptions, may_be_unmet: Collection[str]) -> RowFile:
        options = dataclasses.replace(options, template=TemplateFacts(options.template.words))
        # A manifest's offset was not read, <video> was only text, and a pair had the same media on both sides.
        placeholders = {kind: token for kind, token in options.placeholders.items() if kind != "video"}
        options = dataclasses.replace(
            options, ignore=[*options.ignore, "offset"], placeholders=placeholders, takes_media_pairs=False
        )
        options = dataclasses.replace(options, learns_unranked=False)
        source = _as_it_was_read(source, options)
        while True:
            try:
                file = super().prepare(source, options, [*may_be_unmet, "media_root"])
                break
            except UnusedData as error:
                if set(error.names) <= set(options.ignore):
                    raise
                options = self._passing_over(error.names, options)
        config = self._folder.config()
        if config.method in ("ppo", "grpo"):
            _drop(file, file.index["prompt_tokens"] + config.rollout.max_new_tokens > self.renderer.max_length)
        return file

    def _passing_over(self, names: list[str], options: ReadOptions) -> ReadOptions:
        """The old reader ignored unknown columns, except a 0/1 label in SFT, whose use run.json records."""
        label = next((name for name in names if name in ROLES["label"]), None)
        said = "\n".join(self._folder.record.data)
        if label and "label" not in options.columns and _OBEYED_A_LABEL in said:
            return dataclasses.replace(options, columns=options.columns | {"label": label})
        return dataclasses.replace(options, ignore=[*options.ignore, *names])

    def split(self, rows: Rows, fraction: float, seed: int, trained: np.ndarray) -> tuple[Rows, Rows]:
        """A permutation of the prompts."""
        prompts = np.unique(rows.index["prompt_hash"])
        count = min(max(1, round(fraction * len(prompts))), len(prompts) - 1)
        is_held_out = np.isin(rows.index["prompt_hash"], np.random.default_rng(seed).permutation(prompts)[:count])
        return rows.where(~is_held_out), rows.where(is_held_out)

    def content(self, rows: Rows) -> str:
        prompts = rows.index["prompt_hash"].astype("<i8").tobytes()
        chains = [functools.reduce(_extended_digest, Rows.of(file), "") for file in rows.files]
        return digest(*chains, bytes_digest(prompts))

    def held_out_by_the_run(
        self, rows: Rows, fraction: float, seed: int, trained: np.ndarray, stored: Any
    ) -> Rows | None:
        """If the run misread its answers, its log still says which prompts it held out."""
        found = super().held_out_by_the_run(rows, fraction, seed, trained, stored)
        logged = {record["prompt_id"] for record in self._folder.held_out_rows(0)}
        return found or rows.where(np.array([f"{one:x}" in logged for one in rows.index["prompt_hash"]])) or None

    def changed_data_advice(self) -> str:
        start = shlex.quote(f"model.name={self._folder.path}")
        return (
            "If the data has not changed, then the version that began the run misread some of its rows, as by their "
            f"ranks, weights or chat template. To go on from its weights, start a new run with {start} and a new "
            "output_dir. "
        )


class _Resuming(_OldReading):
    """The run's later metrics must be of the same rows as its earlier ones."""

    def open(self, source: AnySource, use: Use | None) -> Source:
        return super().open(source, None)  # `data.eval` took the train split too

    def prepare(self, source: Source, options: ReadOptions, may_be_unmet: Collection[str]) -> RowFile:
        try:
            return super().prepare(source, options, may_be_unmet)
        except InputError as error:
            raise type(error)(f"{error}\n{self.changed_data_advice()}") from None

    def without_trained(self, held_out: Rows, trained: np.ndarray) -> Rows:
        count = held_out.are_among(trained).sum()
        if count:
            log.warning(f"{count} of this run's held-out rows are trained on. `forktune evaluate` leaves them out.")
        return held_out


def _as_it_was_read(source: Source, options: ReadOptions) -> Source:
    """JSON was parsed in any string, and under `train_on: last` a pair that parts early was skipped."""

    def read(known_columns: Collection[str]) -> Iterator[RawRow]:
        for raw in source.read(known_columns):
            raw = raw._replace(in_cells=True)
            yield raw._replace(fields=SkipRow(_PARTED_EARLY)) if _parts_early(raw, options) else raw

    return dataclasses.replace(source, digest=digest(source.digest, "format 1"), read=read)


def _parts_early(raw: RawRow, options: ReadOptions) -> bool:
    if options.train_on != "last":
        return False
    try:
        row = Columns(raw, options)
        if options.need in ("completion", "prompt") and (not row.has("chosen") or "completion" in row.by_name):
            return False
        candidates = read_conversation(row, "pair", options).candidates
    except (BadRow, SkipRow, InputError):
        return False
    return any(len(candidate.messages) > 1 for candidate in candidates)


def _drop(file: RowFile, has_no_room: np.ndarray) -> None:
    count = int(has_no_room.sum())
    if count:
        file.index = file.index[~has_no_room]
        file.report.rows_used -= count
        file.report.skipped[_NO_ROOM] = file.report.skipped.get(_NO_ROOM, 0) + count


def _extended_digest(so_far: str, row: Row) -> str:
    example = row.example
    prompt = digest(row.prompt_ids, example.media_digests)
    corruptions = [file.digest for files in example.corrupted.values() for file in files]
    feedback = [(example.ranked_pairs, example.labels)] if example.ranked_pairs or example.labels else []
    return digest(so_far, prompt, _answers(row), corruptions, example.columns, *feedback)


def _answers(row: Row) -> Any:
    def fields(answer: Any) -> dict[str, Any]:
        """A newer field counts once it is set, since the run did not obey it."""
        stored = {"ids": answer.ids, "scored": answer.loss_mask, "side": answer.candidate}
        return stored if answer.weights is None else stored | {"weights": answer.weights}

    forks = [{"prompt": fork.prompt, "answers": [fields(answer) for answer in fork.answers]} for fork in row.forks]
    is_plain = all(answer.loss_mask is None and len(fields(answer)) == 3 for answer in row.answers)
    return [answer.ids for answer in row.answers] if len(forks) == 1 and is_plain else forks


def were_held_out(folder: "RunFolder", renderer: "Renderer", rows: "Rows") -> np.ndarray:
    """Return [rows], true for those whose prompt is in the run's own evaluations."""
    from forktune.engine.inputs.splits import question_of  # it builds on this module

    config = folder.config()
    evaluated = {record["prompt_id"] for record in folder.held_out_rows(0)}
    with_hashes = zip(rows, rows.index["prompt_hash"], strict=True)
    return np.array([question_of(config, renderer, *row)[1] in evaluated for row in with_hashes])
