"""From hidden states to log-probs, a bounded chunk of the vocabulary-wide logits at a time."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# Logits alive at once. A GPU needs large chunks to stay busy; a CPU gains little from them.
_CHUNK_LOGITS = {"cpu": 6 * 2**20, "cuda": 2**27}
_TERM_COPIES = 2  # a token term holds more [N, V] tensors, so its chunks are this many times smaller

LogitsOf = Callable[[Tensor], Tensor]  # hidden states [N, H] to float32 logits [N, V]
# A chunk's logits [N, V], and which of the pass's scored tokens those are, to a value for each of them alone.
TokenTerm = Callable[[Tensor, slice], Tensor]


def token_logprobs(
    logits_of: LogitsOf, hidden: Tensor, targets: Tensor, *, vocabulary: int, frozen: bool, entropy: bool
) -> tuple[Tensor, Tensor]:
    """Return each target's log-prob, and the entropy at its position (0 unless asked for), both [N].

    `hidden` is [N, H]. `frozen` says that `logits_of` has no trainable weights.
    """
    chunks = _chunk_count(hidden, vocabulary)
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


def token_terms(logits_of: LogitsOf, hidden: Tensor, term: TokenTerm, *, vocabulary: int, frozen: bool) -> Tensor:
    """As `token_logprobs`, for any function of a token's logits, which may hold several tensors of their size."""

    def of_chunk(states: Tensor, tokens: slice) -> Tensor:
        return term(logits_of(states), tokens)

    values = []
    start = 0
    for states in hidden.tensor_split(min(len(hidden), _chunk_count(hidden, _TERM_COPIES * vocabulary))):
        tokens = slice(start, start := start + len(states))
        if torch.is_grad_enabled() and not frozen:
            values.append(checkpoint(of_chunk, states, tokens, use_reentrant=False))
        elif states.requires_grad:  # the gradient is taken at once, as in `_score_with_early_gradient`
            leaf = states.detach().requires_grad_()
            value = of_chunk(leaf, tokens)
            (gradient,) = torch.autograd.grad(value.sum(), leaf)
            values.append(value.detach() + ((states - leaf.detach()) * gradient).sum(-1))
        else:
            values.append(of_chunk(states, tokens))
    return torch.cat(values)


def _chunk_count(hidden: Tensor, logits_a_token: int) -> int:
    return math.ceil(len(hidden) / max(1, _CHUNK_LOGITS.get(hidden.device.type, 2**25) // logits_a_token))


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
