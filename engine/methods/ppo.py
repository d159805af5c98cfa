"""PPO as in Ziegler et al. (2019): a KL-shaped reward on each token, and advantages by GAE from a value head."""

from torch import Tensor

from forktune import losses
from forktune.engine.methods.policy_gradient import OnlineMethod, Targets
from forktune.engine.rollouts.collector import Rollout


class Ppo(OnlineMethod):
    def estimate_advantages(self, rollout: Rollout, scores: Tensor, penalties: Tensor) -> Targets:
        settings, mask = self.config.ppo, rollout.mask
        rewards = losses.shaped_rewards(scores, penalties, mask, kl_coef=self.kl.coef)
        if settings.whiten_rewards:
            rewards = losses.whiten(rewards, mask, shift_mean=False)
        advantages, returns = losses.gae(rewards, rollout.values, mask, gamma=settings.gamma, lam=settings.lam)
        return Targets(losses.whiten(advantages, mask), returns)
