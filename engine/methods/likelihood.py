"""How likely a model finds given text. It needs no reference, so it measures any model alike, and trains none."""

import torch
from torch import Tensor

from forktune.engine.distributed.accumulator import MetricAccumulator
from forktune.engine.methods.items import Item, Pairs, Totals, first_candidates, row_indices, sum_by_candidate
from forktune.engine.methods.offline import OfflineMethod
from forktune.engine.methods.sft import relative_weights
from forktune.models.scoring.scores import Scores


class Likelihood(OfflineMethod):
    def with_frozen_scores(self, items: list[Item]) -> list[Item]:
        return items

    def loss(self, items: list[Item], scores: Scores, totals: Totals, metrics: MetricAccumulator) -> Tensor:
        """The loss is over the tokens that `Row.chosen_tokens` counts."""
        has_one_answer = items and len(items[0].row.example.candidates) == 1 and items[0].row.example.labels is None
        weights = relative_weights(items, scores, totals) if has_one_answer else 1
        logprobs = sum_by_candidate(items, (weights * scores.logprobs).sum(-1))  # [candidates]
        chosen = []
        for item, first in zip(items, first_candidates(items), strict=True):
            example, own = item.row.example, logprobs[first : first + item.candidate_count]
            if example.pairs:
                pairs = Pairs([item], own.device)
                better, worse = own[pairs.chosen], own[pairs.rejected]
                of_pairs = {
                    "chosen": better,
                    "rejected": worse,
                    "margins": better - worse,
                    "accuracies": better > worse,
                }
                metrics.add(pairs.metrics({f"logps/{name}": one for name, one in of_pairs.items()}), [item.row.index])
            if example.labels is not None:
                chosen.append(own[example.labels].sum())
            else:
                chosen.append(own[[better for better, _ in example.pairs] or [0]].mean())
        shares = -torch.stack(chosen) / max(totals.chosen_tokens, 1)  # [rows]
        metrics.note_rows({"loss": shares * totals.rows}, row_indices(items))  # so that their mean is the loss
        return shares.sum()
