"""From hidden states to log-probs, a bounded chunk of the vocabulary-wide logits at a time."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# Logits alive at once. A GPU needs large chunks to stay busy; a CPU gains nothing from them.
_CHUNK_LOGITS = {"cpu": 6 * 2**20, "cuda": 2**27}


def token_logps(
    logits_of: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor, vocabulary: int, frozen: bool, entropy: bool
) -> tuple[Tensor, Tensor | None]:
    """Return each target's log-prob, and the entropy at its position if asked, both [N]. `hidden` is [N, H].

    `logits_of` maps hidden states to float32 logits; `frozen` says that it has no trainable weights.
    """
    entropies = []

    def picked(logps: Tensor, tokens: Tensor) -> Tensor:
        if entropy:
            entropies.append(torch.special.entr(logps.detach().exp()).sum(-1))
        return logps.gather(-1, tokens[:, None]).squeeze(-1)

    def score(states: Tensor, tokens: Tensor) -> Tensor:
        return picked(logits_of(states).log_softmax(-1), tokens)

    def score_with_gradient(states: Tensor, tokens: Tensor) -> Tensor:
        # A token's log-prob depends on its own state alone, so its gradient can be taken now, while the logits exist,
        # and scaled later. That keeps [N, H] instead of [N, V], and saves recomputing the logits.
        logits = logits_of(leaf := states.detach().requires_grad_())
        logps = picked(slopes := logits.detach().log_softmax(-1), tokens)
        slopes.exp_().neg_().scatter_add_(-1, tokens[:, None], torch.ones_like(logps)[:, None])  # one-hot − softmax
        (gradient,) = torch.autograd.grad(logits, leaf, slopes)
        return logps + ((states - leaf.detach()) * gradient).sum(-1)

    rows = max(1, _CHUNK_LOGITS.get(hidden.device.type, 2**25) // vocabulary)
    chunks = -(-len(hidden) // rows)
    logps = []
    for states, tokens in zip(hidden.tensor_split(chunks), targets.tensor_split(chunks), strict=True):
        if torch.is_grad_enabled() and not frozen:
            logps.append(checkpoint(score, states, tokens, use_reentrant=False))
        else:
            logps.append((score_with_gradient if states.requires_grad else score)(states, tokens))
    return torch.cat(logps), torch.cat(entropies) if entropy else None
