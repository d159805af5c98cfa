"""The online methods: roll out, estimate advantages, then take a step on each minibatch.

PPO and GRPO differ in their advantages, at the end of this file, and in PPO's value head. DAPO and the other
successors of GRPO are only settings for it, in `engine/config/method_specs.py`.
"""

import dataclasses
import statistics
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from forktune import losses
from forktune.data.fork import Fork
from forktune.data.log import WarnOnce
from forktune.data.rows import Rows
from forktune.engine.config import Config
from forktune.engine.distributed.accumulator import MetricAccumulator
from forktune.engine.distributed.loss_scale import retry_on_overflow
from forktune.engine.distributed.micro_batches import retry_on_oom
from forktune.engine.distributed.run_models import Models
from forktune.engine.distributed.updater import Updater
from forktune.engine.methods import rollout_tensors
from forktune.engine.methods.base import Method, Result, RowResult, sources_of, with_sources
from forktune.engine.methods.controllers import KlController, RunningMoments, adjusted_scores
from forktune.engine.methods.minibatches import Minibatch, shuffled_batches
from forktune.engine.methods.rollout_tensors import Padded, pad, rollout_metrics, sample_records
from forktune.engine.methods.trouble import TroubleWatch
from forktune.engine.metrics.corpus import with_corpus_rates
from forktune.engine.metrics.definitions import Metrics, mean_by_name
from forktune.engine.rollouts.sampler_gap import importance_weights, require_same_model
from forktune.engine.rollouts.trajectory import Group, Trajectory, trajectories_of, without_failures
from forktune.loss_keywords import POLICY_LOSSES
from forktune.losses.policy import bounded_ratio
from forktune.models import families
from forktune.models.device import to_device
from forktune.models.scoring.scores import Scores

_RATIO_GUARD = 10.0  # a minibatch whose mean probability ratio passes this is skipped
_STOP_KL_SLACK = 1.5  # as in OpenAI's and TRL's PPO


class Targets(NamedTuple):
    advantages: Tensor  # [trajectories, T]
    returns: Tensor | None  # the same, for a value head


class UpdateResult(NamedTuple):
    metrics: Metrics
    grad_norm: float | None = None  # None where the weights were left as they were
    ends_step: bool = False


class PolicyGradient(Method):
    def __post_init__(self) -> None:
        super().__post_init__()
        config, models = self.config, self.models
        self.distribution = self.sampling.distribution(models.policy)  # which every pass scores too
        self.skips_zero_advantages = _learns_only_from_advantages(config, models)
        self.kl = KlController(config.kl.coef, config.kl.target, config.kl.horizon)
        self.score_moments = RunningMoments()
        self.trouble = TroubleWatch(config.rollout, config.kl, config.spec.compares_samples, self.teacher is not None)
        self.warn_once = WarnOnce()

    def step(self, batch: list[Group], updater: Updater, step_number: int) -> Result:
        # The batch is sampled and rewarded already, by `source`. A failed episode counts in nothing that follows.
        groups = without_failures(batch)
        trajectories = trajectories_of(groups)
        if not groups:
            return Result(
                self._measured(batch) | _update_metrics([]), sample_records(batch, self.rewards.labels, "train")
            )
        self.trouble.require_rewards(step_number, groups)
        self.add_logprobs(self._groups_needing_old_logprobs(groups))
        if self.teacher is not None:
            self.teacher.add_logprobs(groups, self.processes)
        self.add_advantages(groups)
        if not updater.has_had_gradient:
            self.trouble.require_advantages(step_number, trajectories)

        updates = self.update_on_minibatches(groups, updater, step_number)
        if updates:
            self.sampler.note_new_weights()

        metrics = with_corpus_rates(self._measured(batch))
        if self.config.has_kl_term:
            metrics["kl/coef"] = self.kl.coef
            self.kl.update(metrics["kl/mean"], len(trajectories))
        metrics |= _update_metrics(updates)
        self.trouble.check(step_number, trajectories, metrics)
        return Result(metrics, sample_records(batch, self.rewards.labels, "train"))

    def _measured(self, groups: list[Group]) -> Metrics:
        return rollout_metrics(groups, self.rewards.labels, self.config.kl.estimator)

    def add_logprobs(self, groups: list[Group]) -> None:
        if groups:
            rollout_tensors.add_logprobs(groups, self.models, self.distribution)
        fresh = [one for one in trajectories_of(groups) if not one.is_stale]
        if fresh and self.config.rollout.server is not None:
            gap = torch.cat([one.sampler_log_ratio for one in fresh]).abs().mean()
            require_same_model(float(gap), self.config.rollout, self.models.policy.location.base)

    def _groups_needing_old_logprobs(self, groups: list[Group]) -> list[Group]:
        """Usually none: in a step's only update the policy is still the old one, so `token_losses` uses that pass."""
        if self._has_other_logprobs or self.config.spec.head == "value":
            return groups
        settings = self.config.ppo
        step_size = sum(len(group) for group in groups if not (settings.drop_tied_groups and group.is_tied))
        if settings.epochs == 1 and (settings.minibatch_size or step_size) >= step_size:
            return []
        leaves_out_ties = self.skips_zero_advantages or settings.drop_tied_groups
        return [group for group in groups if not (leaves_out_ties and group.is_tied)]

    @property
    def _has_other_logprobs(self) -> bool:
        """Say whether the policy's are compared with a reference's, or with a server's."""
        return self.models.reference is not None or self.config.rollout.server is not None

    def add_advantages(self, groups: list[Group]) -> None:
        trajectories = trajectories_of(groups)
        has_reward = torch.tensor([one.has_reward for one in trajectories])
        padded = pad(trajectories)
        padded = padded._replace(mask=padded.mask & has_reward[:, None])  # the others must not move PPO's whitening
        total_rewards = torch.tensor([one.total_reward for one in trajectories])
        total_rewards = adjusted_scores(total_rewards, has_reward, self.score_moments, self.config.ppo)
        penalties = torch.zeros_like(padded.old_logprobs)
        if self.config.has_kl_term:
            penalties = losses.kl_penalty(padded.old_logprobs, padded.ref_logprobs, estimator=self.config.kl.estimator)

        advantages, returns = self.estimate_advantages(padded, total_rewards.split([*map(len, groups)]), penalties)
        for row, trajectory in enumerate(trajectories):
            trajectory.advantages = advantages[row, : len(trajectory)]
            trajectory.returns = None if returns is None else returns[row, : len(trajectory)]

    @abstractmethod
    def estimate_advantages(self, padded: Padded, rewards: Sequence[Tensor], penalties: Tensor) -> Targets:
        """`rewards` has each group's totals, and `penalties` each token's KL penalty, [trajectories, T].

        The penalties have no other way into the loss, so this must apply them, times `self.kl.coef`.
        """

    def update_on_minibatches(self, groups: list[Group], updater: Updater, step_number: int) -> list[UpdateResult]:
        updates: list[UpdateResult] = []
        for trajectories in shuffled_batches(groups, self.config.ppo, self.config.seed, step_number):
            minibatch = Minibatch(trajectories, self.config.rollout, self.skips_zero_advantages)
            if minibatch.rewarded:
                has_updated = any(update.grad_norm is not None for update in updates)
                updates.append(self.update(minibatch, updater, step_number, may_end_step=has_updated))
                if updates[-1].ends_step:
                    break
        return updates

    @retry_on_overflow
    @retry_on_oom
    def update(self, minibatch: Minibatch, updater: Updater, step_number: int, may_end_step: bool) -> UpdateResult:
        metrics = MetricAccumulator()
        drift = MetricAccumulator()  # decides on early stopping, and is not logged
        items = minibatch.local_items(self.processes, self._divided)
        for micro_batch in updater.micro_batches(items, are_samples=True):
            # Which samples share a fork depends on the budget and the ranks, so experts are balanced over each alone.
            scores = updater.forward(micro_batch.forks, self.distribution, balance="answer")
            trajectories = [trajectory for item in micro_batch.items for trajectory in item.trajectories]
            scores = scores.merged([trajectory.answer_count for trajectory in trajectories])
            token_losses = self.token_losses(trajectories, scores, metrics, drift)
            loss = minibatch.aggregate(token_losses, scores.mask, self.config.ppo.average)
            updater.backward(loss, scores.router_losses.sum() / len(minibatch.unmasked), metrics)

        means = {"loss": 0.0} | metrics.all_reduce(self.processes)  # it has no others if no response had an advantage

        stop_kl = self.config.ppo.stop_kl
        if stop_kl is not None and may_end_step:  # before the step's first update, any drift is only noise
            kl_to_old_policy = drift.all_reduce(self.processes).get("kl", 0)
            if kl_to_old_policy > _STOP_KL_SLACK * stop_kl:
                return UpdateResult(means, ends_step=True)
        if means.get("ppo/ratio", 1) > _RATIO_GUARD:
            self.warn_once("ratio", f"Step {step_number} skipped a minibatch whose mean ratio passed {_RATIO_GUARD:g}.")
            return UpdateResult(means)
        return UpdateResult(means, grad_norm=updater.step(means["loss"]))

    def _divided(self, group: Group) -> list[Fork]:
        return self.batcher.divide(group.fork, self.models.policy, group.answer_counts)

    def token_losses(
        self, trajectories: list[Trajectory], scores: Scores, metrics: MetricAccumulator, drift: MetricAccumulator
    ) -> Tensor:
        """Return the loss of each token. Every tensor here is [trajectories, T]."""
        settings = self.config.ppo
        mask = scores.mask
        rollout = Padded(*(to_device(tensor, mask.device) for tensor in pad(trajectories)))
        old_logprobs = rollout.old_logprobs
        if trajectories[0].old_logprobs is None:  # the step's only update, so this pass is the old policy's too
            old_logprobs = scores.logprobs.detach()
            sampled = torch.cat([one.sampler_logprobs for one in trajectories])
            metrics.add({"rollout/sampler_gap": (old_logprobs[mask] - to_device(sampled, mask.device)).abs()})

        advantages = rollout.advantages
        if self.config.teacher is not None:  # this term's expected gradient is that of the reverse KL
            advantages = advantages + self.config.teacher.weight * (rollout.teacher_logprobs - old_logprobs) * mask
            metrics.add({"distill/kl": (old_logprobs - rollout.teacher_logprobs)[mask]})

        policy_loss, is_clipped = self.loss_function.for_tokens(
            {
                "logprobs": scores.logprobs,
                "old_logprobs": old_logprobs,
                "ref_logprobs": rollout.ref_logprobs,
                "advantages": advantages,
                "mask": mask,
            }
        )
        if self.config.rollout.server is not None:
            log_ratios = pad_sequence([one.sampler_log_ratio for one in trajectories], batch_first=True)
            policy_loss = policy_loss * to_device(importance_weights(log_ratios), mask.device)

        value_loss = torch.zeros_like(policy_loss)
        if self.config.spec.head == "value":
            value_loss = losses.clipped_value_loss(
                scores.values, rollout.old_values, rollout.returns, clip=settings.value_clip
            )

        log_ratio = (scores.logprobs.detach() - old_logprobs)[mask]
        drift.add({"kl": -log_ratio})
        metrics.add({"ppo/policy_loss": policy_loss[mask], "ppo/value_loss": value_loss[mask]})
        if is_clipped is not None:
            metrics.add({"ppo/clip_fraction": is_clipped[mask]})
        metrics.add({"ppo/approx_kl": log_ratio.square() / 2, "ppo/ratio": bounded_ratio(log_ratio)})
        return policy_loss + settings.value_coef * value_loss

    def evaluate(self, rows: Rows, samples: int = 0) -> Result:
        def measured(groups: list[Group]) -> Metrics:
            metrics = self._measured(groups)
            metrics.pop("rollout/sampler_gap", None)  # it says nothing of the model
            return metrics

        by_source: dict[str, list[Group]] = {label: [] for label in sources_of(rows)}
        for label, source_rows in sources_of(rows).items():
            for groups in self.batches(source_rows):
                self.add_logprobs(without_failures(groups) if self._has_other_logprobs or self.teacher else [])
                if self.teacher is not None:
                    self.teacher.add_logprobs(without_failures(groups), self.processes)
                by_source[label] += groups
        everything = [group for groups in by_source.values() for group in groups]

        by_row = {}
        for group in everything:
            values = measured([group])
            values.pop("entropy", None)  # the metric weighs tokens, so it is not the mean of the rows'
            by_row[group.prompt.row.index] = RowResult(values, group[0].description() | self._disagreement(group[0]))
        metrics = with_sources(measured(everything), {label: measured(own) for label, own in by_source.items()}, rows)
        return Result(metrics, sample_records(everything, self.rewards.labels, "eval"), by_row)

    def _disagreement(self, one: Trajectory) -> dict[str, Any]:
        if self.teacher is None or one.old_logprobs is None or one.teacher_logprobs is None:
            return {}
        ids = [token for turn in one.turns for token in turn.ids]
        return {"disagreement": self.teacher.disagreement(ids, one.old_logprobs - one.teacher_logprobs)}

    def state(self) -> dict[str, Any]:
        return {"kl_coef": self.kl.coef, "score_moments": dataclasses.asdict(self.score_moments)}

    def restore(self, state: dict[str, Any]) -> None:
        self.kl.coef = state["kl_coef"]
        self.score_moments = RunningMoments(**state["score_moments"])


def _learns_only_from_advantages(config: Config, models: Models) -> bool:
    """Say whether a trajectory whose advantage is 0 is sure to give no gradient."""
    has_router_loss = bool(families.router_loss_weight(models.policy.scorer.model.config))
    has_other_terms = config.has_kl_term or config.spec.head == "value" or has_router_loss or config.teacher is not None
    return config.loss.name in POLICY_LOSSES and not has_other_terms


def _update_metrics(updates: list[UpdateResult]) -> Metrics:
    """Average over the minibatches. Those that the ratio guard skipped are left out, unless it skipped them all."""
    if not updates:  # every group was tied, or every response masked or unscored
        return {"loss": 0.0, "grad_norm": 0.0, "ppo/updates": 0}
    not_skipped = [update for update in updates if update.grad_norm is not None or update.ends_step]
    counted = not_skipped or updates[-1:]
    means = mean_by_name([update.metrics for update in counted])
    grad_norms = [update.grad_norm for update in updates if update.grad_norm is not None]
    return means | {"grad_norm": statistics.fmean(grad_norms or [0]), "ppo/updates": len(grad_norms)}


class PpoMethod(PolicyGradient):
    """As in Ziegler et al. (2019): a KL-shaped reward on each token, and advantages by GAE from a value head."""

    def estimate_advantages(self, padded: Padded, rewards: Sequence[Tensor], penalties: Tensor) -> Targets:
        settings = self.config.ppo
        mask = padded.mask
        shaped = losses.shaped_rewards(
            torch.cat([*rewards]), penalties, mask, kl_coef=self.kl.coef
        )  # [trajectories, T]
        if settings.whiten_rewards:
            shaped = losses.whiten(shaped, mask, shift_mean=False)
        advantages, returns = losses.gae(shaped, padded.old_values, mask, gamma=settings.gamma, lam=settings.lam)
        return Targets(losses.whiten(advantages, mask), returns)


class GrpoMethod(PolicyGradient):
    """Shao et al. (2024): an answer's advantage is its score relative to the other samples of its prompt.

    The paper adds its KL term to the loss. Here each token's penalty is taken off its advantage, which keeps it out of
    the group's normalisation just the same, and lets PPO's estimators and KL controller serve both methods.
    """

    def estimate_advantages(self, padded: Padded, rewards: Sequence[Tensor], penalties: Tensor) -> Targets:
        def compared(group: Tensor) -> Tensor:
            if len(group) == 1:  # the others' environments failed
                return torch.zeros(1)
            return losses.group_advantages(group[None], estimator=self.config.ppo.advantage)[0]

        relative = torch.cat([compared(group) for group in rewards])  # [trajectories]
        return Targets(relative[:, None] - self.kl.coef * penalties, returns=None)
