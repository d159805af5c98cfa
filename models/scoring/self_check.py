"""Before training, check each shortcut against the model's plain way on a real fork, and drop those that differ."""

import logging
from collections.abc import Callable

import torch

from forktune.data.errors import InputError, first_line
from forktune.data.fork import Fork
from forktune.models import families
from forktune.models.patches import packed_attention
from forktune.models.scoring.layouts import SHORTEST_STEM
from forktune.models.scoring.scorer import Scorer

log = logging.getLogger("forktune")

_PROMPT_TOKENS, _ANSWER_TOKENS = 8, 6


def _probe(scorer: Scorer, fork: Fork) -> list[Fork]:
    """Shorten a real fork, give it two answers and put another with the same stem before it, so that leaks show."""
    media_ids = families.media_token_ids(scorer.model.config)
    words = [token for token in fork.prompt if token not in media_ids] or [scorer.filler]
    answer = (fork.answers[0] if fork.answers else words)[:_ANSWER_TOKENS]
    prompt = fork.prompt if fork.media else fork.prompt[-_PROMPT_TOKENS:]
    stem = (words[-SHORTEST_STEM:] * SHORTEST_STEM)[:SHORTEST_STEM]
    prompt = stem + prompt
    return [Fork(stem + words[-2:], [answer[:2]]), Fork(prompt, [words[-len(answer) :], answer], fork.media)]


@torch.no_grad()
def choose_layout(scorer: Scorer, fork: Fork, layout: str, rounded: bool, on_any_rank: Callable[[bool], bool]) -> None:
    """Set `scorer.shared` and `scorer.chunked`. `rounded` says that the weights have fewer than 32 bits."""
    tolerance = 0.25 if rounded else 5e-4  # nats per token, on average; a leak on a trained model is above 1
    forks = _probe(scorer, fork)
    head_kind, scorer.head_kind = scorer.head_kind, None  # compare log-probs: a new head gives only zeros
    scorer.shared = scorer.chunked = False

    def logps(of: list[Fork]) -> torch.Tensor:
        scores = scorer(of)
        return scores.logps[scores.mask]

    plain = torch.cat([logps([one]) for one in forks])

    def objection(shared: bool, chunked: bool) -> str | None:
        scorer.shared, scorer.chunked = shared, chunked
        try:
            gap = float((logps(forks) - plain).abs().mean())
        except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
            return f"it fails ({first_line(error)})"
        return f"its log-probs differ by {gap:.2g}" if on_any_rank(not gap <= tolerance) else None

    not_shared = "it was not asked for" if layout == "padded" else families.why_not_shared(scorer.model)
    if not_shared is None:
        packed_attention.install(scorer.model)
    # Nearly always both shortcuts hold, and one pass shows it.
    if not_shared or objection(shared=True, chunked=True):
        if not_chunked := objection(shared=False, chunked=True):
            log.warning(f"The head will not run in chunks, because {not_chunked}. This needs more memory.")
        not_shared = not_shared or objection(shared=True, chunked=not not_chunked)
        scorer.shared, scorer.chunked = not not_shared, not not_chunked
    scorer.head_kind = head_kind
    if not_shared:
        packed_attention.uninstall(scorer.model)
        if layout == "shared":
            raise InputError(f"This model cannot use the shared layout: {not_shared}. Set train.layout=auto.")
        if layout == "auto":
            log.warning(f"Using the padded layout. This model cannot share a prompt: {not_shared}.")
