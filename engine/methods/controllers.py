"""The two pieces of state that PPO carries from step to step, beside its weights."""

from dataclasses import dataclass

from torch import Tensor

from forktune.engine.config import schema


@dataclass
class KlController:
    """Moves the KL coefficient so as to hold KL at `target` (Ziegler et al., 2019). None keeps it fixed."""

    coef: float
    target: float | None
    horizon: int

    def update(self, kl: float, responses: int) -> None:
        if self.target is not None:
            error = min(0.2, max(-0.2, kl / self.target - 1))
            self.coef *= 1 + error * responses / self.horizon


@dataclass
class RunningMoments:
    """The mean and spread of every score so far."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # the sum of squared distances from the mean

    def update(self, scores: Tensor) -> None:
        for score in scores.tolist():  # Welford's method
            self.count += 1
            distance = score - self.mean
            self.mean += distance / self.count
            self.squares += distance * (score - self.mean)

    @property
    def std(self) -> float:
        """The sample standard deviation; 1 while all the scores are equal, so that dividing by it is safe."""
        spread = (self.squares / max(self.count - 1, 1)) ** 0.5
        return spread if spread > 1e-8 else 1.0


def adjusted_scores(scores: Tensor, has_reward: Tensor, moments: RunningMoments, settings: schema.Ppo) -> Tensor:
    """Add a step's real scores to the moments, then centre, scale and clip all of them as the settings ask."""
    moments.update(scores[has_reward])
    if settings.center_scores:
        scores = scores - moments.mean
    if settings.scale_scores:
        scores = scores / moments.std
    return scores if settings.clip_scores is None else scores.clamp(-settings.clip_scores, settings.clip_scores)
