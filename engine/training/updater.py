"""One optimizer update: accumulate over micro-batches and ranks, clip, step."""

import contextlib
import math
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from forktune.engine.config import schema
from forktune.engine.errors import RunFailure
from forktune.engine.training.metrics import Means
from forktune.engine.training.micro_batches import Item, Passes
from forktune.models.loaded_model import Policy
from forktune.models.scoring.scorer import Scores

# Takes the indices of a pass's items, their scores, and the metrics to add to. Returns the pass's share of the loss:
# a sum that is already divided by the count over the whole batch, on all ranks.
LossShare = Callable[[list[int], Scores, Means], Tensor]


def learning_rate(settings: schema.Train, step: int, steps: int) -> float:
    """The rate of a step (from 1). It reaches its peak as warm-up ends, and would reach 0 just after the last step."""
    peak, warmup = float(settings.learning_rate), settings.warmup_steps
    warmup = math.ceil(warmup * steps) if warmup < 1 else warmup
    if step <= warmup:
        return peak * step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    return peak * {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[settings.schedule]


class Updater:
    def __init__(self, policy: Policy, passes: Passes, settings: schema.Train) -> None:
        self.policy, self.passes, self.cluster = policy, passes, passes.cluster
        self.max_grad_norm = settings.max_grad_norm or math.inf
        self.parameters = {name: p for name, p in policy.scorer.named_parameters() if p.requires_grad}
        self.replicated = self.cluster.size > 1 and not self.cluster.sharded
        self.scorer = policy.scorer
        if self.replicated:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of accelerate's own arguments
                self.scorer = self.cluster.accelerator.prepare_model(policy.scorer, device_placement=False)
        groups = [
            {"params": [p for p in self.parameters.values() if p.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [p for p in self.parameters.values() if p.ndim <= 1], "weight_decay": 0.0},  # biases and norms
        ]
        self.optimizer = (
            torch.optim.AdamW(groups, fused=True) if settings.optimizer == "adamw" else torch.optim.SGD(groups)
        )

    def set_learning_rate(self, rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = rate

    def backward(self, items: Sequence[Item], forks_in_batch: int, loss_share: LossShare) -> dict[str, float]:
        """Leave the whole batch's gradient in the parameters, from this rank's items. Return the batch's metrics."""

        def attempt() -> Means:
            self.optimizer.zero_grad()
            means, scorer = Means(), self.policy.scorer
            for batch, forks, last in self.passes.each(scorer, items, self.passes.cut(scorer, items), at_least=1):
                waits = self.replicated and not last
                with self.cluster.accelerator.no_sync(self.scorer) if waits else contextlib.nullcontext():
                    scores = self.scorer(forks)
                    if not batch:
                        loss = 0 * (scores.logps.sum() + scores.values.sum() + scores.rewards.sum())
                    else:
                        loss = loss_share(batch, scores, means)
                        if scores.router_losses.requires_grad:
                            router_loss = scores.router_losses.sum() / forks_in_batch
                            means.add_shares({"router_loss": router_loss})
                            loss = loss + router_loss
                        means.add_shares({"loss": loss})
                    (loss * self.cluster.size).backward()  # DDP and FSDP average over ranks, and these are shares
            return means

        with self.policy.with_dropout():
            return self.passes.retrying(attempt).result(self.cluster)

    def apply(self, loss: float) -> float:
        """Clip and step. Return the gradient's norm before clipping."""
        total = torch.nn.utils.get_total_norm([p.grad for p in self.parameters.values() if p.grad is not None])
        norm = float(total.full_tensor() if isinstance(total, DTensor) else total)
        if not math.isfinite(loss + norm):
            raise RunFailure(
                f"The loss is {loss:.4g} and the gradient norm {norm:.4g}, so this update was not made; the saved "
                "checkpoints are from before it. Lower train.learning_rate, or check your own loss or reward."
            )
        if norm > self.max_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(self.parameters.values(), self.max_grad_norm, total)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm
