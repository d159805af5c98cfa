"""GRPO (Shao et al., 2024): an answer's advantage is its score relative to the other samples of its prompt.

The paper adds its KL term to the loss. Here each token's penalty is taken off its advantage, which keeps it out of the
group's normalisation just the same, and lets PPO's estimators and KL controller serve both methods.
"""

from torch import Tensor

from forktune import losses
from forktune.engine.methods.policy_gradient import OnlineMethod, Targets
from forktune.engine.rollouts.collector import Rollout


class Grpo(OnlineMethod):
    def estimate_advantages(self, rollout: Rollout, scores: Tensor, penalties: Tensor) -> Targets:
        relative = losses.group_advantages(scores.view(-1, rollout.samples)).flatten()
        return Targets(relative[:, None] - self.kl.coef * penalties, None)
