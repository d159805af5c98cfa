"""Choosing a model's scoring plan: the shared layout and the chunked head, where they are right."""

import dataclasses
import functools
from collections.abc import Callable

from forktune.data.errors import InputError
from forktune.data.fork import Fork
from forktune.data.log import log
from forktune.models import families
from forktune.models.attempt import Objection, attempt
from forktune.models.attention import packed_attention
from forktune.models.loaded_model import LoadedModel
from forktune.models.scoring.plan import ScoringPlan
from forktune.models.scoring.scorer import ScoringModel
from forktune.models.self_check import rollouts, scoring


def with_checked_plan(
    model: LoadedModel, fork: Fork, layout: str, on_any_rank: Callable[[bool], bool], rolls_out: bool = False
) -> LoadedModel:
    """Return the model with the fastest plan that is right. `fork` has a real prompt; `layout` is `train.layout`.

    `rolls_out` also tries the shortcuts for sampling and for scoring a prompt's many samples.
    """
    plan, plain = checked_plan(model.scorer, model.plan, fork, layout, on_any_rank)
    model = dataclasses.replace(model, plan=plan)
    if rolls_out and plan.shared:
        return _with_rollout_shortcuts(model, plain, functools.partial(_objection_on_any_rank, on_any_rank))
    return model


def _objection_on_any_rank(on_any_rank: Callable[[bool], bool], check: Callable[[], str | None]) -> Objection | None:
    objection = attempt(check)
    if on_any_rank(objection is not None):
        return objection or Objection("it failed its check in another process")
    return None


def checked_plan(
    scorer: ScoringModel, plan: ScoringPlan, fork: Fork, layout: str, on_any_rank: Callable[[bool], bool] = bool
) -> tuple[ScoringPlan, scoring.Pass]:
    """Return the plan, and the plain pass that it was checked against. A shared one leaves our attention installed."""
    objection_on_any_rank = functools.partial(_objection_on_any_rank, on_any_rank)

    # This is no shortcut, so whatever it raises is the run's failure.
    plain = scoring.plain_passes(scorer, fork)

    objection = objection_on_any_rank(lambda: scoring.changes_logits(scorer))
    if objection is not None and plan.logits == "chunked":
        log.warning(f"The head will not run in chunks, which needs more memory: {objection.reason}.")
        plan = dataclasses.replace(plan, logits="scored")
    if layout == "padded":
        return plan, plain

    shared = dataclasses.replace(plan, shared=True)
    known_reason = families.why_not_shared(scorer.model)
    if known_reason is None:
        packed_attention.install(scorer.model)
        objection = objection_on_any_rank(lambda: scoring.leaks(scorer, shared))
        objection = objection or objection_on_any_rank(lambda: scoring.differs_from(plain, scorer, shared))
        if objection is None:
            return shared, plain
        packed_attention.uninstall(scorer.model)
    else:
        objection = Objection(known_reason)

    if layout == "shared" and objection.error is not None:
        raise objection.error
    if layout == "shared":
        raise InputError(f"This model cannot use the shared layout: {objection.reason}. Set train.layout=auto.")
    log.warning(
        "Using the padded layout, which gives the same results, but computes a prompt again for each of its answers. "
        f"The shared one is not used because {objection.reason}."
    )
    return plan, plain


def _with_rollout_shortcuts(
    model: LoadedModel, plain: scoring.Pass, objection_to: Callable[[Callable[[], str | None]], Objection | None]
) -> LoadedModel:
    threshold = families.long_rope_threshold(model.scorer.model.config)
    if threshold is not None and plain.forks[-1].tokens > threshold:  # neither shortcut is for rows that long
        return model
    objection = objection_to(lambda: rollouts.slots_differ(plain, model))
    objection = objection or objection_to(lambda: rollouts.slot_attention_differs(model.scorer))
    if objection is not None:
        log.warning(f"Sampling will keep a copy of a prompt's keys for each sample, because {objection.reason}.")
    plan = dataclasses.replace(model.plan, continuous_batching=objection is None)

    # Under FSDP the ranks' forward and backward passes must pair up, and a reused prefix's would not.
    if not model.runtime.shard and model.scorer.can_reuse_prefix_kv(plain.forks[-1]):
        objection = objection_to(lambda: rollouts.prefix_kv_differs(plain, model))
        if objection is not None:
            log.warning(f"A prompt will be computed for each pass over its samples, because {objection.reason}.")
        plan = dataclasses.replace(plan, reuses_prefix_kv=objection is None)
    return dataclasses.replace(model, plan=plan)
