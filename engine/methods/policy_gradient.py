"""The online methods: roll out, estimate advantages, then take a step on each minibatch.

PPO and GRPO differ in their advantages, at the end of this file, and in PPO's value head. DAPO and the other
successors of GRPO are only settings for it, in `engine/config/method_specs.py`.
"""

import dataclasses
import statistics
from abc import abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from forktune import losses
from forktune.data.log import WarnOnce
from forktune.data.row import Row
from forktune.data.rows import Rows
from forktune.engine.config import Config
from forktune.engine.distributed.accumulator import MetricAccumulator, Metrics
from forktune.engine.distributed.micro_batches import retry_on_oom
from forktune.engine.distributed.updater import Updater
from forktune.engine.loading.models import ModelSet
from forktune.engine.loading.user_code import UserCode
from forktune.engine.methods.base import Method, Result, RowResult, sources_of, with_sources
from forktune.engine.methods.controllers import KlController, RunningMoments, adjusted_scores
from forktune.engine.methods.minibatches import Minibatch, minibatches
from forktune.engine.methods.trouble import TroubleWatch
from forktune.engine.rollouts import reporting
from forktune.engine.rollouts.source import Collector
from forktune.engine.rollouts.trajectory import (
    PaddedResponses,
    Prompts,
    Response,
    by_prompt,
    pad_responses,
)
from forktune.losses.policy import bounded_ratio
from forktune.models.device import to_device
from forktune.models.scoring.scorer import Scores

_RATIO_GUARD = 10.0  # a minibatch whose mean probability ratio passes this is skipped
_STOP_KL_SLACK = 1.5  # as in OpenAI's and TRL's PPO
_MOST_IMPORTANCE = 2.0  # a larger weight on a token from a server would add more variance than it removes bias
_EVALUATION_STEP = 0  # training starts at step 1, so every evaluation draws the same numbers, and no step does


class Targets(NamedTuple):
    advantages: Tensor  # [responses, T]
    returns: Tensor | None  # the same, for a value head


class UpdateResult(NamedTuple):
    metrics: Metrics
    grad_norm: float | None = None  # None where the weights were left as they were
    ends_step: bool = False


class PolicyGradient(Method):
    def __init__(self, config: Config, models: ModelSet, user_code: UserCode) -> None:
        super().__init__(config, models, user_code)
        assert user_code.loss is not None, "these methods' specs name a loss"
        self.policy_loss = user_code.loss
        self.collector = Collector(config, models)
        self.kl = KlController(config.kl.coef, config.kl.target, config.kl.horizon)
        self.score_moments = RunningMoments()
        self.trouble = TroubleWatch(config)
        self.warn_once = WarnOnce()

    def step(self, batch: Prompts, updater: Updater, step_number: int) -> Result:
        responses = self.collector.roll_out(batch, step_number)  # with their rewards
        self.trouble.require_scores(step_number, batch.rows, responses)
        responses = self.collector.with_logps(batch, responses, trains=True)
        responses = self.with_advantages(responses)
        if not updater.has_had_gradient:
            self.trouble.require_advantages(step_number, responses)
        updates: list[UpdateResult] = []
        for minibatch in minibatches(responses, self.config, step_number, self.collector.skips_zero_advantages):
            has_updated = any(update.grad_norm is not None for update in updates)
            updates.append(self.update(batch, minibatch, updater, step_number, may_end_step=has_updated))
            if updates[-1].ends_step:
                break
        if updates:
            self.models.generator.sampler.note_new_weights()

        metrics = reporting.rollout_metrics([responses], self.models.rewards, self.config)
        if self.config.has_kl_term:
            metrics["kl/coef"] = self.kl.coef
            self.kl.update(metrics["kl/mean"], len(responses))
        metrics |= _update_metrics(updates)
        self.trouble.check(step_number, responses, metrics)
        return Result(metrics, reporting.sample_records(batch.rows, responses, self.models.rewards, "train"))

    def with_advantages(self, responses: list[Response]) -> list[Response]:
        is_scored = torch.tensor([response.is_scored for response in responses])
        padded = pad_responses(responses)
        padded = padded._replace(mask=padded.mask & is_scored[:, None])  # the others must not move PPO's whitening
        total_rewards = torch.tensor([response.total_reward for response in responses])
        total_rewards = adjusted_scores(total_rewards, is_scored, self.score_moments, self.config.ppo)
        penalties = torch.zeros_like(padded.old_logps)
        if self.config.has_kl_term:
            penalties = losses.kl_penalty(padded.old_logps, padded.ref_logps, estimator=self.config.kl.estimator)
        advantages, returns = self.estimate_advantages(padded, total_rewards, penalties)
        return [
            dataclasses.replace(
                response,
                advantages=advantages[number, : len(response)],
                returns=None if returns is None else returns[number, : len(response)],
            )
            for number, response in enumerate(responses)
        ]

    @abstractmethod
    def estimate_advantages(self, padded: PaddedResponses, total_rewards: Tensor, penalties: Tensor) -> Targets:
        """`total_rewards` is [responses], with a prompt's samples together, and `penalties` each token's KL penalty.

        The penalties have no other way into the loss, so this must apply them, times `self.kl.coef`.
        """

    @retry_on_oom
    def update(
        self, prompts: Prompts, minibatch: Minibatch, updater: Updater, step_number: int, may_end_step: bool
    ) -> UpdateResult:
        metrics = MetricAccumulator()
        drift = MetricAccumulator()  # decides on early stopping, and is not logged
        items = minibatch.local_items(prompts, self.cluster, lambda fork: self.batcher.divide(fork, self.models.policy))
        for micro_batch in updater.micro_batches(items, are_samples=True):
            # Which samples share a fork depends on the budget and the ranks, so experts are balanced over each alone.
            scores = updater.forward(micro_batch.forks, self.collector.distribution, balance="answer")
            responses = [response for item in micro_batch.items for response in item.responses]
            loss = minibatch.average(self.token_losses(responses, scores, metrics, drift), scores.mask)
            updater.backward(loss, scores.router_losses.sum() / len(minibatch.trained), metrics)
        means = {"loss": 0.0} | metrics.all_reduce(self.cluster)  # it has no others if no response had an advantage

        stop_kl = self.config.ppo.stop_kl
        if stop_kl is not None and may_end_step:  # before the step's first update, any drift is only noise
            kl_to_old_policy = drift.all_reduce(self.cluster).get("kl", 0)
            if kl_to_old_policy > _STOP_KL_SLACK * stop_kl:
                return UpdateResult(means, ends_step=True)
        if means.get("ppo/ratio", 1) > _RATIO_GUARD:
            self.warn_once("ratio", f"Step {step_number} skipped a minibatch whose mean ratio passed {_RATIO_GUARD:g}.")
            return UpdateResult(means)
        return UpdateResult(means, grad_norm=updater.step(means["loss"]))

    def token_losses(
        self, responses: list[Response], scores: Scores, metrics: MetricAccumulator, drift: MetricAccumulator
    ) -> Tensor:
        """Return the loss of each token. Every tensor here is [responses, T]."""
        settings = self.config.ppo
        mask = scores.mask
        rollout = PaddedResponses(*(to_device(tensor, mask.device) for tensor in pad_responses(responses)))
        # In a step's only update, the policy is still the one that sampled.
        old_logps = scores.logps.detach() if responses[0].old_logps is None else rollout.old_logps
        if responses[0].old_logps is None:  # so the rollout has no gap of its own to report
            sampled = torch.tensor([logp for response in responses for logp in response.completion.logps])
            metrics.add({"rollout/sampler_gap": (old_logps[mask] - to_device(sampled, mask.device)).abs()})
        policy_loss, is_clipped = self.policy_loss.for_tokens(
            {
                "logprobs": scores.logps,
                "old_logprobs": old_logps,
                "ref_logprobs": rollout.ref_logps,
                "advantages": rollout.advantages,
                "mask": mask,
            }
        )
        if self.config.rollout.server is not None:
            # The server's probabilities are not quite the trainer's, and an importance weight corrects for that.
            log_ratios = pad_sequence([response.sampler_log_ratio for response in responses], batch_first=True)
            policy_loss = policy_loss * to_device(log_ratios.exp().clamp(max=_MOST_IMPORTANCE), mask.device)

        value_loss = torch.zeros_like(policy_loss)
        if self.config.spec.head == "value":
            value_loss = losses.clipped_value_loss(
                scores.values, rollout.old_values, rollout.returns, clip=settings.value_clip
            )

        log_ratio = (scores.logps.detach() - old_logps)[mask]
        drift.add({"kl": -log_ratio})
        metrics.add({"ppo/policy_loss": policy_loss[mask], "ppo/value_loss": value_loss[mask]})
        if is_clipped is not None:
            metrics.add({"ppo/clip_fraction": is_clipped[mask]})
        metrics.add({"ppo/approx_kl": log_ratio.square() / 2, "ppo/ratio": bounded_ratio(log_ratio)})
        return policy_loss + settings.value_coef * value_loss

    def load(self, rows: list[Row], epoch: int, among: Rows) -> Prompts:
        return Prompts(rows, self.models.renderer, self.cluster)

    def evaluate(self, rows: Rows) -> Result:
        def measured(batches: list[list[Response]]) -> Metrics:
            metrics = reporting.rollout_metrics(batches, self.models.rewards, self.config)
            metrics.pop("rollout/sampler_gap", None)  # it says nothing of the model
            return metrics

        rollouts: dict[str, list[list[Response]]] = {}  # each source's batches
        samples = []
        by_row = {}
        for label, source_rows in sources_of(rows).items():
            for prompts in self.batches(source_rows):
                responses = self.collector.roll_out(prompts, _EVALUATION_STEP)
                responses = self.collector.with_logps(prompts, responses, trains=False)
                rollouts.setdefault(label, []).append(responses)
                samples += reporting.sample_records(prompts.rows, responses, self.models.rewards, "eval")
                for index, group in by_prompt(responses).items():
                    figures = measured([group])
                    del figures["entropy"]  # the metric weighs tokens, so it is not the mean of the rows'
                    by_row[prompts.rows[index].index] = RowResult(figures, {"response": group[0].text})

        overall = measured([responses for batches in rollouts.values() for responses in batches])
        by_source = {label: measured(batches) for label, batches in rollouts.items()}
        return Result(with_sources(overall, by_source, rows), samples, by_row)

    def state(self) -> dict[str, Any]:
        return {"kl_coef": self.kl.coef, "score_moments": vars(self.score_moments)}

    def restore(self, state: dict[str, Any]) -> None:
        self.kl.coef = state["kl_coef"]
        self.score_moments = RunningMoments(**state["score_moments"])


def _update_metrics(updates: list[UpdateResult]) -> Metrics:
    """Average over the minibatches. Those that the ratio guard skipped are left out, unless it skipped them all."""
    if not updates:  # every group was tied, or every response masked or unscored
        return {"loss": 0.0, "grad_norm": 0.0, "ppo/updates": 0}
    not_skipped = [update for update in updates if update.grad_norm is not None or update.ends_step]
    counted = not_skipped or updates[-1:]
    names = dict.fromkeys(name for update in counted for name in update.metrics)
    means = {name: statistics.fmean(one.metrics[name] for one in counted if name in one.metrics) for name in names}
    grad_norms = [update.grad_norm for update in updates if update.grad_norm is not None]
    return means | {"grad_norm": statistics.fmean(grad_norms or [0]), "ppo/updates": len(grad_norms)}


class Ppo(PolicyGradient):
    """As in Ziegler et al. (2019): a KL-shaped reward on each token, and advantages by GAE from a value head."""

    def estimate_advantages(self, padded: PaddedResponses, total_rewards: Tensor, penalties: Tensor) -> Targets:
        settings = self.config.ppo
        mask = padded.mask
        shaped = losses.shaped_rewards(total_rewards, penalties, mask, kl_coef=self.kl.coef)  # [responses, T]
        if settings.whiten_rewards:
            shaped = losses.whiten(shaped, mask, shift_mean=False)
        advantages, returns = losses.gae(shaped, padded.old_values, mask, gamma=settings.gamma, lam=settings.lam)
        return Targets(losses.whiten(advantages, mask), returns)


class Grpo(PolicyGradient):
    """Shao et al. (2024): an answer's advantage is its score relative to the other samples of its prompt.

    The paper adds its KL term to the loss. Here each token's penalty is taken off its advantage, which keeps it out of
    the group's normalisation just the same, and lets PPO's estimators and KL controller serve both methods.
    """

    def estimate_advantages(self, padded: PaddedResponses, total_rewards: Tensor, penalties: Tensor) -> Targets:
        by_group = total_rewards.view(-1, self.config.rollout.samples_per_prompt)  # [prompts, samples]
        relative = losses.group_advantages(by_group, estimator=self.config.ppo.advantage).flatten()
        return Targets(relative[:, None] - self.kl.coef * penalties, returns=None)
