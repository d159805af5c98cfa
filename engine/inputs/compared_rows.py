"""The rows on which several models are compared."""

import contextlib
import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from forktune.data.errors import InputError, NoRanking, NoUsableRow
from forktune.data.example import Need
from forktune.data.log import log
from forktune.data.rendering.renderer import Renderer
from forktune.data.rows import Rows
from forktune.data.sources.folders import Use
from forktune.engine.config import Config
from forktune.engine.inputs.reading import Reading, reading_for
from forktune.engine.inputs.splits import check_columns_of_eval_rewards, listed
from forktune.engine.store.folder import RunFolder
from forktune.migration import rows as migrated


def untrained_rows(
    config: Config, renderer: Renderer, needs: Sequence[Need], trained: np.ndarray, run: RunFolder | None
) -> Rows:
    """Read `data.eval`, or for a fraction `data.train`, by the first need that some row meets. `run` is the first."""
    reading = reading_for(config, renderer)
    reading = reading if run is None else migrated.reading_to_evaluate(run, reading)
    need = next((need for need in needs[:-1] if _is_met(config, reading, need)), needs[-1])
    rows = _read(config, reading, need)
    if need == "prompt" and len(needs) > 1 and rows.with_prompts:
        log.info(f"{rows.name} has no answers to score, so only what the models write is measured.")

    is_trained = rows.are_among(trained)
    if config.environment is not None:  # a run without one knows these rows by their prompts alone
        with contextlib.suppress(InputError):
            plain = _read(
                config, _lenient(reading_for(config.model_copy(update={"environment": None}), renderer)), need
            )
            places = {row.place for row in plain.where(plain.are_among(trained))}
            is_trained |= np.array([row.place in places for row in rows]) if places else False
    if is_trained.all():
        raise InputError(f"Each row of {rows.name} was trained on by one of them. Give others with data.eval=FILE.")
    rows = rows.where(~is_trained)
    check_columns_of_eval_rewards(config, rows)
    return rows


def _read(config: Config, reading: Reading, need: Need) -> Rows:
    use: Use = "train" if isinstance(config.data.eval, float) else "eval"
    changes: dict[str, Any] = {"prefer_by": None} if need == "prompt" else {"takes_media_pairs": need == "pair"}
    return reading.rows(listed(config.data, use), use, config.eval_rewards, need=need, **changes)


def _lenient(reading: Reading) -> Reading:
    lenient = copy.copy(reading)
    lenient.skips_bad_rows = True
    return lenient


def _is_met(config: Config, reading: Reading, need: Need) -> bool:
    """One malformed row must not change what is measured, and a document meets every need."""
    try:
        return bool(_read(config, _lenient(reading), need).with_prompts)
    except InputError as error:
        if need == "completion" and not isinstance(error, NoUsableRow | NoRanking):
            raise
        return False
