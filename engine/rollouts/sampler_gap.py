"""A server's probabilities are not quite the trainer's. A small gap is corrected for, and a large one stops the run."""

from torch import Tensor

from forktune.data.errors import InputError
from forktune.engine.config import schema

_MAX_IMPORTANCE_WEIGHT = 2.0  # truncated importance sampling: past it, variance grows more than bias falls


def importance_weights(log_ratios: Tensor) -> Tensor:
    """From each token's log π − log μ, where μ is the sampler's, to the weight of its loss."""
    return log_ratios.exp().clamp(max=_MAX_IMPORTANCE_WEIGHT)


def require_same_model(gap: float, settings: schema.Rollout, base: str) -> None:
    """A server has its own copy of the weights, which may be another model than `base`."""
    if not gap <= settings.max_sampler_gap:  # true for NaN too
        raise InputError(
            f"The server at {settings.server} samples from another model than this one: their log-probs differ by "
            f"{gap:.2f} nats a token, past rollout.max_sampler_gap={settings.max_sampler_gap:g}. Start it on {base}, "
            "with --logprobs-mode processed_logprobs. If the two differ only in precision or quantisation, raise "
            "that limit."
        )
