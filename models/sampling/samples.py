"""A completion while it is being written, and the drawing of its next token."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from forktune.models.device import to_device
from forktune.models.sampling.interface import Completion, FinishReason, Request, SamplingParams, Stops

_BLOCK = 256  # tokens


@dataclass(eq=False)
class Sample:
    request: Request
    uniforms: np.ndarray  # a number in [0, 1) for each token, which picks it. So no batching changes a sample.
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        return Completion(self.ids, self.logprobs, self.finish_reason, self.entropies)


def new_samples(request: Request, params: SamplingParams) -> list[Sample]:
    uniforms = np.random.default_rng(request.seed).random((request.count, params.max_new_tokens))
    return [Sample(request, row) for row in uniforms]


def draw(samples: Sequence[Sample], logits: Tensor, params: SamplingParams, stops: Stops) -> None:
    """Add a token to each sample, from its row of `logits`, [samples, V]. The host waits for the device once."""
    logits = params.distribution.apply(logits)
    probabilities, all_logprobs = logits.softmax(-1), logits.log_softmax(-1)
    if params.greedy:
        tokens = all_logprobs.argmax(-1, keepdim=True)
    else:
        uniforms = torch.tensor([sample.uniforms[len(sample.ids)] for sample in samples], dtype=torch.float64)
        tokens = _at_quantiles(probabilities, to_device(uniforms, logits.device)[:, None])
    logprobs = all_logprobs.gather(-1, tokens)
    # A banned token's log-prob is −inf, and its term must be 0.
    entropies = -probabilities.mul_(all_logprobs.clamp_(min=-1e4)).sum(-1, keepdim=True)

    drawn = torch.cat([tokens.double(), logprobs.double(), entropies.double()], dim=1).tolist()  # float64 holds any id
    for sample, (token, logprob, entropy) in zip(samples, drawn, strict=True):
        if np.isnan(logprob):
            raise FloatingPointError("The model's next-token probabilities are not finite.")
        sample.ids.append(int(token))
        sample.logprobs.append(logprob)
        sample.entropies.append(entropy)
        sample.finish_reason = stops.finish_reason(sample.ids, sample.request, params)
        if params.on_token is not None:
            params.on_token(sample.ids, sample.finish_reason)


def _at_quantiles(probabilities: Tensor, quantiles: Tensor) -> Tensor:
    """From [B, V] and [B, 1] to the tokens at which the running sums pass the quantiles, [B, 1].

    Those sums need float64, or they would lose the tail of a large vocabulary. To spare most of them, this finds a
    block of tokens first, and then the token within it.
    """
    vocabulary = probabilities.shape[1]
    if vocabulary % _BLOCK:
        probabilities = torch.nn.functional.pad(probabilities, (0, -vocabulary % _BLOCK))
    blocks = probabilities.unflatten(1, (-1, _BLOCK))
    block, within = _passing(blocks.sum(-1), quantiles)
    token, _ = _passing(blocks.take_along_dim(block[..., None], 1)[:, 0], within)
    return (block * _BLOCK + token).clamp(max=vocabulary - 1)


def _passing(weights: Tensor, quantiles: Tensor) -> tuple[Tensor, Tensor]:
    """Return the entry in which each quantile lies, and how far into it, from 0 to under 1."""
    sums = weights.cumsum(-1, dtype=torch.float64)
    targets = quantiles * sums[:, -1:]
    index = torch.searchsorted(sums, targets, right=True).clamp(max=sums.shape[1] - 1)  # past it on NaN
    return index, (1 - (sums.gather(1, index) - targets) / weights.gather(1, index)).clamp(0, 1 - 1e-12)


def closing_gaps(is_live: Sequence[bool]) -> list[int]:
    """Return the live rows in a new order, in which the last ones fill the gaps and all the others stay in place."""
    count = sum(is_live)
    movers = [row for row in range(count, len(is_live)) if is_live[row]]
    return [row if is_live[row] else movers.pop() for row in range(count)]
