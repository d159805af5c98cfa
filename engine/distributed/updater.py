"""One optimizer update: accumulate the gradient over micro-batches and ranks, clip it, and step."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from forktune.data.fork import Fork
from forktune.engine.config import schema
from forktune.engine.distributed import optimizers
from forktune.engine.distributed.accumulator import MetricAccumulator
from forktune.engine.distributed.loss_scale import GradientOverflow, LossScale
from forktune.engine.distributed.micro_batches import ItemT, MicroBatch, MicroBatcher
from forktune.engine.errors import NotFinite
from forktune.models.loaded_model import LoadedModel
from forktune.models.scoring.head import TokenTerm
from forktune.models.scoring.plan import UNMODIFIED, Balance, Distribution
from forktune.models.scoring.scores import Scores


class Updater:
    def __init__(self, policy: LoadedModel, batcher: MicroBatcher, settings: schema.Train) -> None:
        self.policy = policy
        self.batcher = batcher
        self.processes = batcher.processes
        self.max_grad_norm = settings.max_grad_norm or math.inf
        self.parameters = {name: weight for name, weight in policy.scorer.named_parameters() if weight.requires_grad}
        self.optimizer = optimizers.build(policy, list(self.parameters.values()), settings)
        self.loss_scale = LossScale() if policy.scorer.dtype == torch.float16 else None
        self.updates_begun = 0
        self.has_had_gradient = False  # in any step of the run

        self._uses_ddp = self.processes.size > 1 and not self.processes.sharded
        self._scorer = policy.scorer  # FSDP wraps in place, and has done so already
        if self._uses_ddp:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of accelerate's own arguments
                self._scorer = self.processes.accelerator.prepare_model(policy.scorer, device_placement=False)

    def set_learning_rate(self, rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["rate_factor"]

    def micro_batches(self, items: Sequence[ItemT], are_samples: bool = False) -> Iterator[MicroBatch[ItemT]]:
        """Clear the gradient, and yield this rank's items in passes. Call `forward` and `backward` once for each."""
        self.optimizer.zero_grad()
        micro_batches = self.batcher.split(items, self.policy.plan)
        with self.policy.with_dropout():
            # Even a rank without items runs one pass, to take part in the reduction of the gradient.
            for micro_batch in self.batcher.iterate(micro_batches, self.policy, at_least=1, are_samples=are_samples):
                # DDP needs to reduce only after the last pass.
                defers_reduction = self._uses_ddp and not micro_batch.is_last
                with self.processes.accelerator.no_sync(self._scorer) if defers_reduction else contextlib.nullcontext():
                    if micro_batch.items:
                        yield micro_batch
                    else:
                        self._run_idle_pass(micro_batch.forks)

    def forward(
        self,
        forks: Sequence[Fork],
        distribution: Distribution = UNMODIFIED,
        balance: Balance = "fork",
        token_term: TokenTerm | None = None,
    ) -> Scores:
        """Score with the policy, with gradients."""
        return self._scorer(forks, self.policy.plan, distribution, balance=balance, token_term=token_term)

    def backward(self, loss: Tensor, router_loss: Tensor, metrics: MetricAccumulator) -> None:
        """Add a micro-batch's gradient. Both losses are sums that are already divided by counts over all ranks."""
        if router_loss.requires_grad:  # only a mixture of experts has one
            metrics.add_normalized({"router_loss": router_loss})
            loss = loss + router_loss
        metrics.add_normalized({"loss": loss})
        # DDP and FSDP average the ranks' gradients, where these losses need their sum.
        (loss * (self.processes.size * (self.loss_scale.factor if self.loss_scale else 1))).backward()

    def step(self, loss: float) -> float:
        """Clip the gradient and update the weights. Return the gradient's norm before clipping.

        `loss` is the whole batch's. It is only checked to be finite. In float16, call this under `retry_on_overflow`.
        """
        gradients = [weight.grad for weight in self.parameters.values() if weight.grad is not None]
        if self.loss_scale and gradients:
            torch._foreach_mul_(gradients, 1 / self.loss_scale.factor)
        total_norm = torch.nn.utils.get_total_norm(gradients)
        norm = float(total_norm.full_tensor() if isinstance(total_norm, DTensor) else total_norm)
        if self.loss_scale and self.loss_scale.can_fall and math.isfinite(loss) and not math.isfinite(norm):
            self.loss_scale = self.loss_scale.after_overflow()
            raise GradientOverflow
        if not math.isfinite(loss) or not math.isfinite(norm):
            raise NotFinite(f"The loss is {loss:.4g} and the gradient norm {norm:.4g}, so this update was not made.")
        self.loss_scale = self.loss_scale and self.loss_scale.after_update()
        if norm > self.max_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(self.parameters.values(), self.max_grad_norm, total_norm)
        self.updates_begun += 1
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def _run_idle_pass(self, forks: Sequence[Fork]) -> None:
        scores = self.forward(forks)
        zero = 0 * (scores.logprobs.sum() + scores.values.sum() + scores.rewards.sum())
        zero.backward()
