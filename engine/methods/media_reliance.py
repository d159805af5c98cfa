"""Whether a model uses its media: the chosen answer's log-prob with its own, minus that with another row's."""

import numpy as np
import torch
from torch import Tensor

from forktune.data.randomness import random_stream
from forktune.data.row import Row
from forktune.data.rows import Rows
from forktune.engine.training.micro_batches import score_forks
from forktune.engine.training.model_set import ModelSet

_PARTNER_TRIES = 100


def media_reliance(
    models: ModelSet, chosen_logps: list[tuple[Row, float]], held_out: Rows, seed: int
) -> tuple[Tensor, list[int]]:
    """Return the gap for each of this rank's rows that has a partner among `held_out`, and those rows' indices."""
    indices = []
    with_own_media = []
    swapped = []
    for row, logp in chosen_logps:
        partner = _partner(row, held_out, seed)
        if partner is not None:
            swapped.append(models.renderer.forks(row.best_sides(1).with_example(media=partner.example.media)))
            with_own_media.append(logp)
            indices.append(row.index)
    scores = iter(score_forks(models.batcher, models.policy, [fork for forks in swapped for fork in forks]))
    with_other_media = [sum(float(next(scores).logps.sum()) for _ in forks) for forks in swapped]
    return (torch.tensor(with_own_media) - torch.tensor(with_other_media)).to(models.cluster.device), indices


def _partner(row: Row, held_out: Rows, seed: int) -> Row | None:
    """Pick a row with as many pictures and clips as this one, but different ones."""
    if not row.example.media:
        return None
    candidates = random_stream(seed, "partner", row.index).permutation(np.flatnonzero(held_out.index["has_media"]))
    for position in candidates[:_PARTNER_TRIES]:
        other = held_out[position]
        if _media_counts(other) == _media_counts(row) and other.example.media_digests != row.example.media_digests:
            return other
    return None


def _media_counts(row: Row) -> dict[str, int]:
    return {kind: len(files) for kind, files in row.example.media.items()}
