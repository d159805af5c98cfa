"""Checks of the shared layout and the chunked head. Each returns a reason against the shortcut, or None.

In bfloat16 or in 8 bits, two sound passes can differ by more than a leak would make them. So these checks ask questions
whose answers no rounding changes: whether a gradient is exactly 0, and whether two position ids are equal.
"""

import dataclasses
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from forktune.data.fork import Answer, Fork
from forktune.models import families
from forktune.models.scoring.layouts import SHORTEST_COMMON_PREFIX
from forktune.models.scoring.plan import ScoringPlan
from forktune.models.scoring.scorer import ScoringModel

_PLAIN = ScoringPlan(shared=False, logits="scored")
_PROMPT_TOKENS = 8
_ANSWER_TOKENS = 6
FLOAT32_TOLERANCE = 5e-4  # the mean gap, in nats a token
_LARGEST_LOGIT = 50.0


class Pass(NamedTuple):
    forks: list[Fork]
    logprobs: Tensor  # [N]
    position_ids: Tensor  # [axes, n]: those of the positions that predict the last fork's answers


@torch.no_grad()
def changes_logits(scorer: ScoringModel) -> str | None:
    """Put known float32 numbers in place of the head's output, and see what the model makes of them."""
    head = scorer.model.get_output_embeddings()
    known = torch.linspace(-_LARGEST_LOGIT, _LARGEST_LOGIT, len(head.weight), device=scorer.device)  # [V]
    final_logits = []
    with (
        head.register_forward_hook(lambda module, args, logits: known.repeat(*logits.shape[:-1], 1)),
        scorer.model.register_forward_hook(lambda module, args, output: final_logits.append(output.logits.flatten())),
    ):
        scorer([Fork([scorer.pad_id], [Answer([scorer.pad_id])])], _PLAIN)
    ours = families.finish_logits(scorer.model.config, known)
    is_same = ours.shape == final_logits[0].shape and torch.allclose(ours, final_logits[0].float(), atol=1e-4)
    return None if is_same else "the model changes its logits in a way that Forktune does not know"


@torch.enable_grad()
def leaks(scorer: ScoringModel, plan: ScoringPlan) -> str | None:
    """Take the gradient of two answers by each token's embedding. It must be exactly 0 at all that they may not see."""
    vocabulary = len(scorer.model.get_input_embeddings().weight)
    unused_ids = (token for token in itertools.count(vocabulary // 4) if token not in scorer.media_ids)

    def new_ids(count: int) -> list[int]:  # no id occurs twice, so an id says where it is, whatever the layout does
        return list(itertools.islice(unused_ids, count))

    prefix = new_ids(SHORTEST_COMMON_PREFIX)
    forks = [Fork(prefix + new_ids(2), [Answer(new_ids(2)) for _ in range(count)]) for count in (1, 2, 3)]
    first, middle = forks[1].answers[0], forks[2].answers[1]
    their_rows = [1, 4]  # among all six answers
    visible = {*forks[1].prompt, *forks[2].prompt, first.ids[0], middle.ids[0]}

    embeddings: list[Tensor] = []

    def make_leaf(module: Any, args: Any, output: Tensor) -> Tensor:
        embeddings.append(output.detach().requires_grad_())
        return embeddings[-1].clone()  # some models write to it

    with scorer.model.get_input_embeddings().register_forward_hook(make_leaf):
        scores = scorer(forks, dataclasses.replace(plan, head=None))
    (gradient,) = torch.autograd.grad(scores.logprobs[their_rows].sum(), embeddings[0])  # [1, T, H]
    seen = set(scorer.lay_out(forks, plan).ids[(gradient != 0).any(-1).cpu()].tolist())
    if seen - visible:
        return "an answer of this model sees tokens of other answers or prompts"
    if not seen & set(forks[2].prompt[-2:-1]):
        return "an answer of this model does not see its prompt"
    return None


@torch.no_grad()
def plain_passes(scorer: ScoringModel, fork: Fork) -> Pass:
    """Score a shortened real prompt with two answers, and another fork with the same prefix, each by itself."""
    words = [token for token in fork.prompt if token not in scorer.media_ids] or [scorer.pad_id]
    answer = words[:_ANSWER_TOKENS]
    other_answer = words[-len(answer) :]
    prompt = fork.prompt if fork.media else fork.prompt[-_PROMPT_TOKENS:]  # media need all their placeholders
    repeated_words = words[-SHORTEST_COMMON_PREFIX:] * SHORTEST_COMMON_PREFIX
    prefix = repeated_words[:SHORTEST_COMMON_PREFIX]
    forks = [
        Fork(prefix + words[-2:], [Answer(answer[:2])]),
        Fork(prefix + prompt, [Answer(other_answer), Answer(answer)], fork.media),
    ]
    passes = [_run(scorer, [fork], _PLAIN) for fork in forks]
    return Pass(forks, torch.cat([one.logprobs for one in passes]), passes[-1].position_ids)


@torch.no_grad()
def differs_from(plain: Pass, scorer: ScoringModel, plan: ScoringPlan) -> str | None:
    shared = _run(scorer, plain.forks, plan)
    if not (shared.position_ids == plain.position_ids).all():
        return "this model's tokens do not get their own positions"
    # Where rounding allows, the log-probs show anything else that a model does with a token's place in its row.
    if is_full_precision(scorer):
        gap = float((shared.logprobs - plain.logprobs).abs().mean())
        if not gap <= FLOAT32_TOLERANCE:  # true for NaN too
            return f"this model's log-probs differ by {gap:.2g}"
    return None


@torch.no_grad()
def slices_differ(plain: Pass, scorer: ScoringModel, plan: ScoringPlan) -> str | None:
    """The ranks that share a row call this together."""
    scores = scorer(plain.forks, dataclasses.replace(plan, head=None))
    gap = float((scores.logprobs[scores.mask] - plain.logprobs).abs().mean())
    if is_full_precision(scorer) and not gap <= FLOAT32_TOLERANCE:
        return f"in slices, this model's log-probs differ by {gap:.2g}"
    return None


def is_full_precision(scorer: ScoringModel) -> bool:
    return scorer.dtype == torch.float32 and not getattr(scorer.model, "is_quantized", False)


def _run(scorer: ScoringModel, forks: list[Fork], plan: ScoringPlan) -> Pass:
    given: dict[str, Any] = {}
    decoder = families.decoder(scorer.model)
    with decoder.register_forward_hook(lambda module, args, options, _: given.update(options), with_kwargs=True):
        scores = scorer(forks, dataclasses.replace(plan, head=None))  # a new reward head would give only zeros

    inputs = scorer.lay_out(forks, plan)
    rows, width = inputs.ids.shape
    position_ids = given.get("position_ids")
    if position_ids is None:
        position_ids = torch.arange(width)[None]
    per_axis = position_ids.cpu().view(-1, *position_ids.shape[-2:])  # [axes, rows or 1, T]
    flat = per_axis[..., :width].expand(-1, rows, -1).flatten(1)
    scored_in_last_fork = sum(len(answer) for answer in forks[-1].answers)
    return Pass(forks, scores.logprobs[scores.mask], flat[:, inputs.predicting[-scored_in_last_fork:]])
