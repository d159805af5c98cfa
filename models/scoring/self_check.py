"""Choosing a model's scoring plan, by trying the shared layout and the chunked head against plain passes."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from forktune.data.answer import Answer
from forktune.data.errors import InputError, first_line
from forktune.data.fork import Fork
from forktune.data.log import log
from forktune.models import families
from forktune.models.loaded_model import LoadedModel
from forktune.models.patches import packed_attention
from forktune.models.scoring.layouts import SHORTEST_COMMON_PREFIX
from forktune.models.scoring.plan import ScoringPlan
from forktune.models.scoring.scorer import Scorer

_PROMPT_TOKENS = 8
_ANSWER_TOKENS = 6
# Mean gaps in nats a token. On a trained model, a leak between answers gives more than 1.
_FLOAT32_TOLERANCE = 5e-4
_LOW_PRECISION_TOLERANCE = 0.25


@torch.no_grad()
def with_checked_plan(model: LoadedModel, fork: Fork, layout: str, on_any_rank: Callable[[bool], bool]) -> LoadedModel:
    """Return the model with the fastest plan that is right on a real prompt. `layout` is `train.layout`."""
    scorer = model.scorer
    is_float32 = model.runtime.dtype == torch.float32 and model.runtime.quantize is None
    tolerance = _FLOAT32_TOLERANCE if is_float32 else _LOW_PRECISION_TOLERANCE
    probes = _probes(scorer, fork)
    plain = ScoringPlan(shared=False, logits="scored")
    expected = torch.cat([_logps(scorer, [probe], plain) for probe in probes])

    def objection_to(plan: ScoringPlan) -> str | None:
        try:
            gap = float((_logps(scorer, probes, plan) - expected).abs().mean())
        except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
            return f"it fails ({first_line(error)})"
        is_close = gap <= tolerance  # false for NaN too
        return f"its log-probs differ by {gap:.2g}" if on_any_rank(not is_close) else None

    why_padded = "it was not asked for" if layout == "padded" else families.why_not_shared(scorer.model)
    if why_padded is None:
        packed_attention.install(scorer.model)
        fastest = dataclasses.replace(model.plan, shared=True)
        if objection_to(fastest) is None:  # as it nearly always is, so one pass is enough
            return dataclasses.replace(model, plan=fastest)

    # Find out which of the two shortcuts is at fault.
    plan = dataclasses.replace(model.plan, shared=False)
    why_whole = objection_to(plan)
    if why_whole is not None:
        log.warning(f"The head will not run in chunks, because {why_whole}. This needs more memory.")
        plan = dataclasses.replace(plan, logits="scored")
    why_padded = why_padded or objection_to(dataclasses.replace(plan, shared=True))
    if why_padded is None:
        return dataclasses.replace(model, plan=dataclasses.replace(plan, shared=True))

    packed_attention.uninstall(scorer.model)
    if layout == "shared":
        raise InputError(f"This model cannot use the shared layout: {why_padded}. Set train.layout=auto.")
    if layout == "auto":
        log.warning(f"Using the padded layout. This model cannot share a prompt: {why_padded}.")
    return dataclasses.replace(model, plan=plan)


def _logps(scorer: Scorer, forks: list[Fork], plan: ScoringPlan) -> Tensor:
    scores = scorer(forks, dataclasses.replace(plan, head=None))  # a new reward head would give only zeros
    return scores.logps[scores.mask]


def _probes(scorer: Scorer, fork: Fork) -> list[Fork]:
    """Shorten a real prompt, give it two answers, and put another with its prefix before it, so that leaks show."""
    words = [token for token in fork.prompt if token not in scorer.media_ids] or [scorer.pad_id]
    answer = words[:_ANSWER_TOKENS]
    other_answer = words[-len(answer) :]
    prompt = fork.prompt if fork.media else fork.prompt[-_PROMPT_TOKENS:]  # media need all their placeholders
    repeated_words = words[-SHORTEST_COMMON_PREFIX:] * SHORTEST_COMMON_PREFIX
    prefix = repeated_words[:SHORTEST_COMMON_PREFIX]
    return [
        Fork(prefix + words[-2:], [Answer(answer[:2])]),
        Fork(prefix + prompt, [Answer(other_answer), Answer(answer)], fork.media),
    ]
