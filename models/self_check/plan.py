"""Choosing a model's scoring plan: the shared layout and the chunked head, where they are right."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from forktune.data.errors import InputError
from forktune.data.fork import Fork
from forktune.data.log import log
from forktune.models import families
from forktune.models.attempt import Objection, attempt
from forktune.models.attention import packed_attention
from forktune.models.attention.packing import LayerCache, LayerKeys
from forktune.models.attention.paged_attention import FlashPages, LayerPages, PlainPages
from forktune.models.loaded_model import LoadedModel
from forktune.models.sampling.paged_cache import carried_by_layer
from forktune.models.scoring.layout_choice import can_reuse_prefix_kv
from forktune.models.scoring.plan import ScoringPlan
from forktune.models.scoring.scorer import ScoringModel
from forktune.models.self_check import attention, rollouts, scoring

ObjectionTo = Callable[[Callable[[], str | None]], Objection | None]


def with_checked_plan(
    model: LoadedModel,
    fork: Fork,
    layout: str,
    on_any_rank: Callable[[bool], bool],
    samples: bool = False,
    scores_samples: bool = False,
) -> LoadedModel:
    """Return the model with the fastest plan that is right. `fork` has a real prompt; `layout` is `train.layout`.

    The last two also try the shortcuts for sampling, and for scoring a prompt's many samples.
    """
    plan, plain = checked_plan(model.scorer, model.plan, fork, layout, on_any_rank)
    model = dataclasses.replace(model, plan=plan)
    objection_to = functools.partial(_objection_on_any_rank, on_any_rank)
    threshold = families.long_rope_threshold(model.scorer.model.config)
    can_keep_keys = plan.shared and (threshold is None or plain.forks[-1].tokens <= threshold)
    if samples and can_keep_keys:
        model = _with_paged_cache(model, plain, objection_to)
    if model.runtime.sequence_group is not None:  # a rank that reused a prompt's keys would need all of them
        return _with_sliced_rows(model, plain, objection_to)
    return _with_prefix_kv(model, plain, objection_to) if scores_samples and can_keep_keys else model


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
    if layout == "padded" or scorer.transcribes:
        return plan, plain

    shared = dataclasses.replace(plan, shared=True)
    known_reason = families.why_not_shared(scorer.model)
    if known_reason is None:
        packed_attention.install(scorer.model)
        objection = objection_on_any_rank(lambda: attention.tiles_differ(scorer.device, scorer.dtype))
        objection = objection or objection_on_any_rank(lambda: scoring.leaks(scorer, shared))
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


def _with_paged_cache(model: LoadedModel, plain: scoring.Pass, objection_to: ObjectionTo) -> LoadedModel:
    device, dtype = model.scorer.device, model.scorer.dtype
    carried: dict[nn.Module, LayerCache] = {}
    if objection := objection_to(lambda: carried.update(carried_by_layer(model))):
        return _with_static_batches(model, objection)
    model = dataclasses.replace(model, carried=carried)
    layers = [own for own in carried.values() if isinstance(own, LayerKeys)]
    has_sinks = any(own.kind.has_sinks for own in layers)

    def objection_to_pages(kind: type[LayerPages]) -> Objection | None:
        return objection_to(lambda: attention.pages_differ(kind, device, dtype, has_sinks))

    by_flash = all(FlashPages.can_serve(own, dtype) for own in layers)
    if by_flash and (objection := objection_to_pages(FlashPages)):
        log.warning(f"Sampling will not use FlashAttention, and will be slower, because {objection.reason}.")
        by_flash = False
    paged = _with(model, continuous_batching=True, flash_decoding=by_flash)
    objection = None if by_flash else objection_to_pages(PlainPages)
    if objection := objection or objection_to(lambda: rollouts.decoding_differs(plain, paged)):
        return _with_static_batches(model, objection)

    if objection := objection_to(lambda: rollouts.prepared_block_differs(plain, paged)):
        log.warning(f"Sampling will use the model's own blocks, and will be slower, because {objection.reason}.")
    paged = _with(paged, prepares_blocks=objection is None)

    if device.type != "cuda" or model.runtime.shard:  # FSDP waits on streams of its own
        return paged
    captured = _with(paged, cuda_graphs=True)
    if objection := objection_to(lambda: rollouts.graphs_differ(plain, captured)):
        log.warning(f"Sampling will not use CUDA graphs, and will be slower, because {objection.reason}.")
        return paged
    return captured


def _with_static_batches(model: LoadedModel, objection: Objection) -> LoadedModel:
    log.warning(f"Sampling will use static batching, without a paged KV cache, because {objection.reason}.")
    return model


def _with_sliced_rows(model: LoadedModel, plain: scoring.Pass, objection_to: ObjectionTo) -> LoadedModel:
    sliced = _with(model, slices_rows=True)
    reason = families.why_not_sliced(model.scorer.model) if model.plan.shared else "this model has the padded layout"
    objection = (
        Objection(reason) if reason else objection_to(lambda: scoring.slices_differ(plain, model.scorer, sliced.plan))
    )
    if objection is None:
        return sliced
    if not model.trainable.is_frozen:
        raise InputError(f"train.sequence_parallel: {objection.reason}. Set it to 1.")
    log.warning(f"{model.location.base} will run without sequence parallelism, because {objection.reason}.")
    return model


def _with_prefix_kv(model: LoadedModel, plain: scoring.Pass, objection_to: ObjectionTo) -> LoadedModel:
    # Under FSDP the ranks' forward and backward passes must pair up, and a reused prefix's would not.
    if model.runtime.shard or not can_reuse_prefix_kv(model.scorer.model, plain.forks[-1]):
        return model
    if objection := objection_to(lambda: rollouts.prefix_kv_differs(plain, model)):
        log.warning(f"A prompt will be computed for each pass over its samples, because {objection.reason}.")
        return model
    return _with(model, reuses_prefix_kv=True)


def _with(model: LoadedModel, **shortcuts: Any) -> LoadedModel:
    return dataclasses.replace(model, plan=dataclasses.replace(model.plan, **shortcuts))
