"""DPO and its variants, mDPO and MODPO: one method, which gives its loss whatever that declares.

Its step is `OfflineMethod.step`, which calls `loss` below for each micro-batch.

Two departures from mDPO's own code: policy and reference see the same corruption, and a row without media is its own
corruption, so its media term is a constant ln 2 with no gradient. Where a pair differs only in its media, it is
the preference term that is ln 2.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from forktune.data.media.decoding import Decoded
from forktune.data.media.modalities import corrupt
from forktune.data.randomness import random_stream
from forktune.data.row import Row
from forktune.data.rows import Rows
from forktune.engine.distributed.accumulator import MetricAccumulator
from forktune.engine.methods.items import (
    Item,
    Pairs,
    Totals,
    reference_logprobs,
    reward_metrics,
    row_indices,
    sum_by_candidate,
)
from forktune.engine.methods.offline import OfflineMethod
from forktune.engine.methods.other_media import other_files
from forktune.losses import MediaPreferenceLoss, PreferenceLoss
from forktune.models.scoring.scores import Scores


class Preference(OfflineMethod):
    def loss(self, items: list[Item], scores: Scores, totals: Totals, metrics: MetricAccumulator) -> Tensor:
        pairs = Pairs(items, scores.logprobs.device, self.config.spec.corrupts_media)
        logprobs = sum_by_candidate(items, scores.logprobs.sum(-1))  # [answers, T] to [candidates]
        lengths = sum_by_candidate(items, scores.mask.sum(-1))
        tensors = {  # [pairs] each
            "policy_chosen": logprobs[pairs.chosen],
            "policy_rejected": logprobs[pairs.rejected],
            "policy_corrupted": logprobs[pairs.corrupted],  # only mDPO's loss takes it
            "chosen_lengths": lengths[pairs.chosen],
            "rejected_lengths": lengths[pairs.rejected],
        } | _frozen_tensors(items, pairs)
        keywords = {}
        if self.config.spec.has_margins:
            keywords["weights"] = logprobs.new_tensor(self.loss_function.keywords["weights"])
        result = self.loss_function(tensors, PreferenceLoss, **keywords)
        _add_metrics(metrics, items, pairs, tensors, result)

        loss = pairs.mean_by_row(result.losses).sum() / totals.rows
        if self.config.loss.sft_weight:
            nll = -pairs.mean_by_row(tensors["policy_chosen"]).sum() / totals.chosen_tokens
            metrics.add_normalized({"loss/sft": nll})
            loss = loss + self.config.loss.sft_weight * nll
        return loss

    def with_frozen_scores(self, items: list[Item]) -> list[Item]:
        items = super().with_frozen_scores(items)
        if not self.config.spec.has_margins:
            return items
        margin_rewards = self.rewards.margins([item.row for item in items], self.processes)  # cached too
        return [
            dataclasses.replace(item, margin_rewards=by_candidate)
            for item, by_candidate in zip(items, margin_rewards, strict=True)
        ]

    def item(self, row: Row, epoch: int, all_rows: Rows) -> Item:
        """Under mDPO, a row with media gets a second fork: its chosen answers after the corrupted media."""
        if not self._is_corrupted(row):
            return super().item(row, epoch, all_rows)
        renderer = self.models.renderer
        media = renderer.media_of(row)
        corrupted_media = self._corrupted(row, media, epoch, all_rows)
        candidates = len(row.example.candidates)
        corrupted_forks = [
            fork.with_answers(
                dataclasses.replace(answer, candidate=candidates + answer.candidate) for answer in fork.answers
            )
            for fork in renderer.forks(row.best_candidates(_winners(row)), corrupted_media)
        ]
        return Item(row, renderer.forks(row, media) + corrupted_forks)

    def _corrupted(self, row: Row, media: Decoded, epoch: int, all_rows: Rows) -> Decoded:
        renderer = self.models.renderer
        settings = self.config.corruption
        random = random_stream(self.config.seed, "corruption", epoch, row.index)
        users_own = renderer.media_of(row, corruptions=True)
        methods = {kind: getattr(settings, kind) for kind in media}
        swapped = [kind for kind in media if methods[kind] == "other" and kind not in users_own]
        files = {kind: other_files(row, kind, all_rows, random) for kind in swapped}
        others = renderer.media_of(row.with_example(media=files))
        least, most = settings.crop_range
        return corrupt(media, methods, (least, most), random, media | others) | users_own

    def fork_count(self, row: Row) -> int:
        with_winners = [fork for fork in row.forks if any(answer.candidate < _winners(row) for answer in fork.answers)]
        return len(row.forks) + (len(with_winners) if self._is_corrupted(row) else 0)

    def _is_corrupted(self, row: Row) -> bool:
        return self.config.spec.corrupts_media and bool(row.example.media) and not row.example.is_media_pair


def _winners(row: Row) -> int:
    """Return how many of the row's candidates, from the best, it takes to have the chosen one of every pair."""
    return max(better for better, _ in row.example.pairs) + 1


def _frozen_tensors(items: list[Item], pairs: Pairs) -> dict[str, Tensor]:
    """Return what `with_frozen_scores` added, under the names that the losses give it."""
    tensors = {}
    device = pairs.chosen.device
    reference = reference_logprobs(items, device)
    if reference is not None:
        tensors["ref_chosen"] = reference[pairs.chosen]
        tensors["ref_rejected"] = reference[pairs.rejected]
        tensors["ref_corrupted"] = reference[pairs.corrupted]
    margins = [item.margin_rewards for item in items if item.margin_rewards is not None]
    if margins:
        by_candidate = torch.cat(margins).to(device)  # [candidates, rewards]
        tensors["margin_chosen"] = by_candidate[pairs.chosen]
        tensors["margin_rejected"] = by_candidate[pairs.rejected]
    return tensors


def _add_metrics(
    metrics: MetricAccumulator, items: list[Item], pairs: Pairs, tensors: dict[str, Tensor], result: Any
) -> None:
    # A pair that mDPO takes by its media term alone is still measured by its two sides.
    by_media = pairs.chosen == pairs.rejected
    rejected = torch.where(by_media, tensors["policy_corrupted"], tensors["policy_rejected"])
    rejected_rewards = result.rejected_rewards
    if isinstance(result, MediaPreferenceLoss):
        rejected_rewards = torch.where(by_media, result.corrupted_rewards, rejected_rewards)
    of_all_rows = reward_metrics(result.chosen_rewards, rejected_rewards) | {
        "logps/chosen": tensors["policy_chosen"],
        "logps/rejected": rejected,
        "logps/accuracies": tensors["policy_chosen"] > rejected,
    }
    of_rows_with_media = {"logps/corrupted": tensors["policy_corrupted"]}
    if isinstance(result, MediaPreferenceLoss):
        media_margins = result.chosen_rewards - result.corrupted_rewards
        of_rows_with_media |= {
            "rewards/corrupted": result.corrupted_rewards,
            "rewards/corrupted_margins": media_margins,
            "rewards/corrupted_accuracies": media_margins > 0,
        }
        of_all_rows |= {
            "loss/preference": result.preference_losses,
            "loss/media": result.media_losses,
            "loss/anchor": result.anchor_losses,
        }
    with_media = [number for number, has_corrupted in enumerate(pairs.has_corrupted) if has_corrupted]
    metrics.add(pairs.metrics(of_all_rows), row_indices(items))
    metrics.add(
        {name: by_row[with_media] for name, by_row in pairs.metrics(of_rows_with_media).items()},
        row_indices([items[number] for number in with_media]),
    )
