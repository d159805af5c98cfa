"""Media from other rows: as mDPO's corruption, and to measure whether a model uses its own."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from forktune.data.errors import InputError
from forktune.data.example import MediaFile
from forktune.data.randomness import random_stream
from forktune.data.row import Row
from forktune.data.rows import Rows
from forktune.engine.distributed.micro_batches import score_forks
from forktune.engine.distributed.run_models import Models

_TRIES = 100


def partner(row: Row, among: Rows, random: np.random.Generator) -> Row | None:
    """Pick a row with as many media of each kind as this one, but different ones."""

    def fits(other: Row) -> bool:
        return _counts(other) == _counts(row) and other.example.media_digests != row.example.media_digests

    return _pick(among, random, fits, _TRIES) if row.example.media else None


def other_files(row: Row, kind: str, among: Rows, random: np.random.Generator) -> list[MediaFile]:
    """Return as many files of this kind as the row has, from a row that has some that are not its own."""
    own = row.example.media[kind]

    def new_in(other: Row) -> list[MediaFile]:
        return [file for file in other.example.media.get(kind, []) if all(file.identity != one.identity for one in own)]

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


def media_reliance(
    models: Models, chosen_logprobs: list[tuple[Row, float]], held_out: Rows, seed: int
) -> tuple[Tensor, list[int]]:
    """Return the gap for each of this rank's rows that has a partner among `held_out`, and those rows' indices."""
    indices = []
    with_own_media = []
    swapped = []
    for row, logprob in chosen_logprobs:
        other = partner(row, held_out, random_stream(seed, "partner", row.index))
        if other is not None:
            swapped.append(models.renderer.forks(row.best_candidates(1).with_example(media=other.example.media)))
            with_own_media.append(logprob)
            indices.append(row.index)
    scores = iter(score_forks(models.batcher, models.policy, [fork for forks in swapped for fork in forks]))
    with_other_media = [sum(float(next(scores).logprobs.sum()) for _ in forks) for forks in swapped]
    return (torch.tensor(with_own_media) - torch.tensor(with_other_media)).to(models.processes.device), indices
