"""What PPO and GRPO share: roll out, estimate advantages, then take clipped steps on minibatches."""

import statistics
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from forktune import losses
from forktune.data.batching import random_stream
from forktune.data.example import Row
from forktune.data.prepared import Rows
from forktune.engine.methods.base import Method, Metrics
from forktune.engine.rewards import Rewards
from forktune.engine.rollouts.collector import Collector, Prompts, Rollout, fitting_groups
from forktune.engine.rollouts.controllers import KlController, RunningMoments, adjusted_scores
from forktune.engine.training.metrics import Means
from forktune.engine.training.model_set import Session
from forktune.models.scoring.layouts import to_device
from forktune.models.scoring.scorer import Scores

_RATIO_GUARD = 10.0


class Targets(NamedTuple):
    advantages: Tensor  # [responses, T]
    returns: Tensor | None  # the same, for a value head


class OnlineMethod(Method):
    def __init__(self, session: Session, rewards: Rewards) -> None:
        super().__init__(session, rewards)
        self.collector = Collector(session, rewards)
        self.kl = KlController(self.config.kl.coef, self.config.kl.target, self.config.kl.horizon)
        self.moments = RunningMoments()

    @abstractmethod
    def estimate_advantages(self, rollout: Rollout, scores: Tensor, penalties: Tensor) -> Targets:
        """`scores` is [responses], and `penalties` is each token's KL penalty."""

    def load(self, rows: list[Row], epoch: int) -> Prompts:
        return Prompts(self.session, rows)

    def step(self, batch: Prompts, step: int) -> Metrics:
        rollout = self.collector.collect(batch, step)
        metrics = {name: float(values.mean()) for name, values in self._measure(rollout).items()}
        metrics["kl/coef"] = self.kl.coef
        scores = adjusted_scores(self.rewards.total(rollout.scores), self.moments, self.config.ppo)
        targets = self.estimate_advantages(rollout, scores, self._penalties(rollout))
        with self.collector.distribution():
            metrics |= self._optimize(rollout, targets, step)
        self.kl.update(metrics["kl/mean"], len(rollout))
        self._warn(metrics, step)
        return metrics

    def evaluate(self, rows: Rows) -> Metrics:
        parts = [self._measure(self.collector.collect(batch, step=0)) for batch in self.batches(rows)]
        return {name: float(torch.cat([part[name] for part in parts]).mean()) for name in parts[0]}

    def state(self) -> dict[str, Any]:
        return {"kl_coef": self.kl.coef, "score_moments": vars(self.moments)}

    def restore(self, state: dict[str, Any]) -> None:
        self.kl.coef, self.moments = state["kl_coef"], RunningMoments(**state["score_moments"])

    def _penalties(self, rollout: Rollout) -> Tensor:
        return losses.kl_penalty(rollout.logps, rollout.ref_logps, estimator=self.config.kl.estimator)

    def _measure(self, rollout: Rollout) -> dict[str, Tensor]:
        return {
            "reward/mean": self.rewards.total(rollout.scores),
            **{f"reward/{label}": rollout.scores[:, index] for index, label in enumerate(self.rewards.labels)},
            "kl/mean": self._penalties(rollout).sum(-1),
            "entropy": rollout.entropy[rollout.mask],
            "response/length": rollout.mask.sum(-1).float(),
            "response/finished": torch.tensor([float(answer[-1] in self.session.stops) for answer in rollout.answers]),
        }

    def _optimize(self, rollout: Rollout, targets: Targets, step: int) -> Metrics:
        stop_kl, measured, norms = self.config.ppo.stop_kl, [], list[float]()
        for responses in self._minibatches(rollout, step):
            measured.append(metrics := self._backward(rollout, targets, responses))
            drift = metrics.pop("drift")
            if stop_kl is not None and drift > 1.5 * stop_kl and norms:
                break
            if not metrics["ppo/ratio"] > _RATIO_GUARD:
                norms.append(self.session.updater.apply(metrics["loss"]))
            else:
                measured.pop()
                self.session.warn_once(
                    "ratio", f"Step {step} skipped a minibatch whose mean ratio passed {_RATIO_GUARD:g}."
                )
        measured = measured or [metrics]
        means = {name: statistics.fmean(part[name] for part in measured) for name in measured[0]}
        return means | {"grad_norm": statistics.fmean(norms or [0]), "ppo/updates": len(norms)}

    def _minibatches(self, rollout: Rollout, step: int) -> Iterator[list[int]]:
        """Shuffle prompts and not single responses, so that a prompt's samples can go on sharing it."""
        size = self.config.ppo.minibatch_size
        for epoch in range(self.config.ppo.epochs):
            prompts = random_stream(self.config.seed, "minibatch", step, epoch).permutation(len(rollout.prompts.rows))
            order = [int(prompt) * rollout.samples + sample for prompt in prompts for sample in range(rollout.samples)]
            yield from (order[start : start + size] for start in range(0, len(order), size))

    def _backward(self, rollout: Rollout, targets: Targets, responses: list[int]) -> Metrics:
        settings, tokens = self.config.ppo, int(rollout.mask[responses].sum())
        by_prompt: dict[int, list[int]] = {}
        for response in responses:
            by_prompt.setdefault(response // rollout.samples, []).append(response)
        prompts = list(by_prompt)
        costs = [len(rollout.prompts.rows[p].prompt_ids) + int(rollout.mask[by_prompt[p]].sum()) for p in prompts]
        groups, items = [], []
        for prompt in (prompts[index] for index in self.cluster.share(costs)):
            fork, own = rollout.prompts[prompt], by_prompt[prompt]
            for part in fitting_groups(
                fork, [rollout.answers[response] for response in own], self.session.passes.budget
            ):
                groups.append(own[part.start : part.stop])
                items.append([fork.with_answers(rollout.answers[response] for response in groups[-1])])

        def loss_share(members: list[int], scores: Scores, means: Means) -> Tensor:
            chosen = [response for member in members for response in groups[member]]

            def kept(per_token: Tensor) -> Tensor:  # [responses, T] on the CPU, to this pass's [N] on the device
                return to_device(per_token[chosen][rollout.mask[chosen]], scores.logps.device)

            logps, old = scores.logps[scores.mask], kept(rollout.logps)
            policy, clipped = losses.clipped_policy_loss(logps, old, kept(targets.advantages), clip=settings.clip)
            value = torch.zeros_like(policy)
            if targets.returns is not None:
                values, returns = scores.values[scores.mask], kept(targets.returns)
                value = losses.clipped_value_loss(values, kept(rollout.values), returns, clip=settings.value_clip)
            means.add({"ppo/policy_loss": policy, "ppo/value_loss": value, "ppo/clip_fraction": clipped})
            means.add(
                {"ppo/approx_kl": (logps - old).square() / 2, "ppo/ratio": (logps - old).exp(), "drift": old - logps}
            )
            return (policy + settings.value_coef * value).sum() / tokens

        return self.session.updater.backward(items, len(prompts), loss_share)

    def _warn(self, metrics: Metrics, step: int) -> None:
        if abs(metrics["kl/mean"]) > (limit := 3 * (self.config.kl.target or 10)):
            self.session.warn_once(
                "kl",
                f"KL is {metrics['kl/mean']:.1f} at step {step}, past {limit:g}: the policy is running away from the "
                "reference. Read samples.jsonl; raise kl.coef or lower train.learning_rate.",
            )
        if metrics["response/finished"] < 0.5:
            self.session.warn_once(
                "length",
                f"Most responses at step {step} were cut at rollout.max_new_tokens. Raise it if they should finish.",
            )
