"""Whether a model uses its media: the chosen answer's log-prob with its own, minus that with another row's."""

import torch
from torch import Tensor

from forktune.data.randomness import random_stream
from forktune.data.row import Row
from forktune.data.rows import Rows
from forktune.engine.distributed.micro_batches import score_forks
from forktune.engine.distributed.run_models import Models
from forktune.engine.methods import other_media


def media_reliance(
    models: Models, chosen_logps: list[tuple[Row, float]], held_out: Rows, seed: int
) -> tuple[Tensor, list[int]]:
    """Return the gap for each of this rank's rows that has a partner among `held_out`, and those rows' indices."""
    indices = []
    with_own_media = []
    swapped = []
    for row, logp in chosen_logps:
        partner = other_media.partner(row, held_out, random_stream(seed, "partner", row.index))
        if partner is not None:
            swapped.append(models.renderer.forks(row.best_sides(1).with_example(media=partner.example.media)))
            with_own_media.append(logp)
            indices.append(row.index)
    scores = iter(score_forks(models.batcher, models.policy, [fork for forks in swapped for fork in forks]))
    with_other_media = [sum(float(next(scores).logps.sum()) for _ in forks) for forks in swapped]
    return (torch.tensor(with_own_media) - torch.tensor(with_other_media)).to(models.cluster.device), indices
