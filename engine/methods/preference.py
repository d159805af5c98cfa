"""DPO and its variants, mDPO and MODPO: one method, which computes whatever its loss declares.

Two departures from mDPO's own code: policy and reference see the same corruption, and a row without media is its own
corruption, so its media term is a constant ln 2 with no gradient.
"""

import torch
from torch import Tensor

from forktune.data.batching import random_stream
from forktune.data.example import Row
from forktune.data.fork import Fork
from forktune.data.media import decoding
from forktune.data.media.corruption import corrupt
from forktune.engine.methods.loss_binding import BoundLoss
from forktune.engine.methods.offline import Item, OfflineMethod, Totals, first_answers
from forktune.engine.rewards import Rewards
from forktune.engine.training.metrics import Means
from forktune.engine.training.model_set import Session
from forktune.losses import MediaPreferenceLoss
from forktune.models.scoring.scorer import Scores


class Preference(OfflineMethod):
    def __init__(self, session: Session, rewards: Rewards) -> None:
        super().__init__(session, rewards)
        self.function = BoundLoss(self.config)
        self.reference = session.reference() if self.function.needs_reference else None
        if self.reference is None and self.config.model.reference:
            session.warn_once("reference", f"The loss {self.function.name} has no use for model.reference.")

    def forks(self, row: Row, epoch: int) -> list[Fork]:
        if self.config.method != "mdpo" or not row.example.media:
            return super().forks(row, epoch)
        decoded = self.encoder.decode(row.example)
        random = random_stream(self.config.seed, "corruption", epoch, row.index)
        corrupted = corrupt(decoded, self.config.corruption.model_dump(), random)
        corrupted |= decoding.decode(row.example.corrupted, self.encoder.sampling_rate)
        return [self.encoder.fork(row, decoded), self.encoder.fork(row, corrupted).with_answers(row.answer_ids[:1])]

    def fix(self, items: list[Item]) -> None:
        if self.reference is not None:
            for item, logps in zip(items, self.reference.summed_logps([item.forks for item in items]), strict=True):
                chosen, rejected, corrupted = torch.tensor([*logps, logps[0]][:3])
                item.fixed.update(ref_chosen=chosen, ref_rejected=rejected, ref_corrupted=corrupted)
        if self.config.method == "modpo":
            for item, margins in zip(items, self.rewards.margins([item.row for item in items]), strict=True):
                item.fixed.update(margin_chosen=margins[0], margin_rejected=margins[1])

    def loss(self, items: list[Item], scores: Scores, totals: Totals, means: Means) -> Tensor:
        device = scores.logps.device
        chosen = torch.tensor(first_answers(items), device=device)
        with_media = [index for index, item in enumerate(items) if len(item.forks) == 2]
        corrupted = chosen + torch.tensor([2 * (len(item.forks) == 2) for item in items], device=device)
        logps, lengths = scores.logps.sum(-1), scores.mask.sum(-1)
        inputs = {name: torch.stack([item.fixed[name] for item in items]).to(device) for name in items[0].fixed}
        inputs |= {
            "policy_chosen": logps[chosen],
            "policy_rejected": logps[chosen + 1],
            "policy_corrupted": logps[corrupted],
        }
        inputs |= {"chosen_lengths": lengths[chosen], "rejected_lengths": lengths[chosen + 1]}

        result = self.function(inputs)
        means.add(reward_metrics(result.chosen_rewards, result.rejected_rewards))
        means.add({"logps/chosen": logps[chosen], "logps/rejected": logps[chosen + 1]})
        means.add(
            {"logps/accuracies": logps[chosen] > logps[chosen + 1], "logps/corrupted": logps[corrupted][with_media]}
        )
        if isinstance(result, MediaPreferenceLoss):
            means.add(_media_metrics(result, with_media))
        loss = result.losses.sum() / totals.rows
        if self.config.loss.sft_weight:
            nll = -logps[chosen].sum() / totals.first_answer_tokens
            means.add_shares({"loss/sft": nll})
            loss = loss + self.config.loss.sft_weight * nll
        return loss


def reward_metrics(chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
    return {
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/margins": chosen - rejected,
        "rewards/accuracies": chosen > rejected,
    }


def _media_metrics(result: MediaPreferenceLoss, with_media: list[int]) -> dict[str, Tensor]:
    margins = (result.chosen_rewards - result.corrupted_rewards)[with_media]
    return {
        "rewards/corrupted": result.corrupted_rewards[with_media],
        "rewards/corrupted_margins": margins,
        "rewards/corrupted_accuracies": margins > 0,
        "loss/preference": result.preference_losses,
        "loss/media": result.media_losses,
        "loss/anchor": result.anchor_losses,
    }
