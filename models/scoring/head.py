"""From hidden states to log-probs, a bounded chunk of the vocabulary-wide logits at a time."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# Logits alive at once. A GPU needs large chunks to stay busy; a CPU gains little from them.
_CHUNK_LOGITS = {"cpu": 6 * 2**20, "cuda": 2**27}

LogitsOf = Callable[[Tensor], Tensor]  # hidden states [N, H] to float32 logits [N, V]


def token_logprobs(
    logits_of: LogitsOf, hidden: Tensor, targets: Tensor, *, vocabulary: int, frozen: bool, entropy: bool
) -> tuple[Tensor, Tensor]:
    """Return each target's log-prob, and the entropy at its position (0 unless asked for), both [N].

    `hidden` is [N, H]. `frozen` says that `logits_of` has no trainable weights.
    """
    chunk_rows = max(1, _CHUNK_LOGITS.get(hidden.device.type, 2**25) // vocabulary)
    chunks = math.ceil(len(hidden) / chunk_rows)
    results = []
    for states, tokens in zip(hidden.tensor_split(chunks), targets.tensor_split(chunks), strict=True):
        if torch.is_grad_enabled() and not frozen:
            # The head's own gradient needs the logits, so they are computed again in the backward pass.
            results.append(checkpoint(_score, logits_of, states, tokens, entropy, use_reentrant=False))
        elif states.requires_grad:
            results.append(_score_with_early_gradient(logits_of, states, tokens, entropy))
        else:
            results.append(_score(logits_of, states, tokens, entropy))
    logprobs, entropies = zip(*results, strict=True)
    return torch.cat(logprobs), torch.cat(entropies)


def _score(logits_of: LogitsOf, states: Tensor, tokens: Tensor, entropy: bool) -> tuple[Tensor, Tensor]:
    return _select(logits_of(states).log_softmax(-1), tokens, entropy)


def _score_with_early_gradient(
    logits_of: LogitsOf, states: Tensor, tokens: Tensor, entropy: bool
) -> tuple[Tensor, Tensor]:
    """A token's log-prob depends on its own state alone, so its gradient can be taken now, while the logits exist.

    That keeps [N, H] for the backward pass instead of [N, V], and saves computing the logits again.
    """
    leaf = states.detach().requires_grad_()
    logits = logits_of(leaf)  # [N, V]
    all_logprobs = logits.detach().log_softmax(-1)
    logprobs, entropies = _select(all_logprobs, tokens, entropy)

    # d log-prob / d logits = one-hot − softmax. It is built in place, to save a second [N, V].
    ones = torch.ones_like(logprobs)[:, None]
    logit_gradient = all_logprobs.exp_().neg_().scatter_add_(-1, tokens[:, None], ones)
    (state_gradient,) = torch.autograd.grad(logits, leaf, logit_gradient)  # [N, H]

    zero_with_that_gradient = ((states - leaf.detach()) * state_gradient).sum(-1)
    return logprobs + zero_with_that_gradient, entropies


def _select(all_logprobs: Tensor, tokens: Tensor, entropy: bool) -> tuple[Tensor, Tensor]:
    logprobs = all_logprobs.gather(-1, tokens[:, None]).squeeze(-1)
    if entropy:
        return logprobs, torch.special.entr(all_logprobs.detach().exp()).sum(-1)
    return logprobs, torch.zeros_like(logprobs)
