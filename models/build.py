"""From a model's files to a `LoadedModel`: load it, add adapters, choose what trains, patch it and place it."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from forktune.data.cache import Dependencies
from forktune.data.log import log
from forktune.data.storage import digest
from forktune.models import families, placement, untrained
from forktune.models.adapters import stored
from forktune.models.adapters.adapter_set import Adapters
from forktune.models.adapters.saving import modules_to_save
from forktune.models.adapters.stored import START, TRAINED
from forktune.models.attempt import attempt
from forktune.models.files.locate import ModelLocation
from forktune.models.io.loading import load_base, load_frozen, load_merged, skeleton
from forktune.models.loaded_model import LoadedModel
from forktune.models.options import Runtime, Trainable
from forktune.models.patches import blocks, deferred_experts, flags, fused_linear, fused_norm, gating, token_rows
from forktune.models.scoring.plan import Head, ScoringPlan
from forktune.models.scoring.scorer import ScoringModel
from forktune.models.self_check.layers import form_of_norm, fusing_differs, gating_differs
from forktune.models.start_weights import StartWeights
from forktune.models.towers.cache import TowerCache


def dry_build(location: ModelLocation, trainable: Trainable) -> Adapters:
    """Return the adapters on a model without weights. It refuses whatever `build_model` or saving would."""
    model = skeleton(location)
    with torch.device("meta"):
        return _with_trained_adapter(_with_own_adapter(model, location), trainable)


def build_model(
    location: ModelLocation,
    trainable: Trainable,
    runtime: Runtime,
    head: Head | None = None,
    frozen_models: Sequence[ModelLocation] = (),
    end_of_turn: int | None = None,
) -> LoadedModel:
    """Its plan is the padded layout, until `with_checked_plan` has tried the shared one.

    Those of `frozen_models` that can use the same weights get them by switching adapters. `location`, which is
    this model at step 0, always can. `end_of_turn` joins LoRA's tokens if the model never learned it.
    """
    # Where all the weights train, a starting adapter is simply added into them.
    if trainable.language_model and location.adapter is not None:
        adapters = Adapters(load_merged(location))
    else:
        adapters = _with_own_adapter(_load_unmerged(location, trainable, runtime), location)
        if end_of_turn is not None and head != "reward":
            trainable = _with_untrained_end_token(end_of_turn, adapters.model, trainable)
        adapters = _with_trained_adapter(adapters, trainable)
    model = adapters.model
    if trainable.projectors:
        untrained.unmark_projector(model.config)

    scorer = ScoringModel(model, runtime.device, runtime.dtype, head, runtime.sequence_group)
    if scorer.head is not None and head == "reward" and location.reward_head is not None:
        scorer.head.load_state_dict(load_file(location.reward_head))

    switchable = _switchable(adapters, location, trainable, frozen_models)
    if trainable.token_ids:
        token_rows.attach(model, trainable.token_ids, runtime.device)
    _choose_trainable(model, adapters, trainable, head)

    is_base = location.adapter is None or (adapters.start is not None and not adapters.start.stored.changes_base)
    tower_source = location.without_adapter() if is_base else location
    tower_cache = TowerCache(tower_source.dependencies() | arithmetic(trainable, runtime), runtime.tower_cache_bytes)
    _patch(model, runtime, tower_cache)
    placement.place(scorer, runtime.weights_mesh)

    fully_trained = [
        parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and f".{TRAINED}." not in name
    ]
    start_weights = StartWeights(fully_trained if switchable else [])

    optimizations = runtime.optimizations
    plan = ScoringPlan(
        common_prefix=optimizations.common_prefix,
        logits="chunked" if optimizations.scored_logits_only else "all",
        head=head,
    )
    return LoadedModel(location, trainable, runtime, scorer, plan, adapters, tower_cache, switchable, start_weights)


def arithmetic(trainable: Trainable, runtime: Runtime) -> Dependencies:
    """Return what decides how some weights' results round, when they run in a model that was built like this."""
    # Under autocast, float32 and bfloat16 copies of the same weights give slightly different results.
    kept_in_float32: tuple[bool, ...] | None = None
    if runtime.dtype != torch.float32:
        kept_in_float32 = (trainable.language_model, trainable.towers, trainable.projectors)
        if runtime.shard:  # even LoRA's factors are gathered in bfloat16
            kept_in_float32 = ()
    return Dependencies().computed_with(
        device=runtime.device.type, dtype=runtime.dtype, quantize=runtime.quantize, kept_in_float32=kept_in_float32
    )


def _load_unmerged(location: ModelLocation, trainable: Trainable, runtime: Runtime) -> Any:
    dtype: torch.dtype | str = runtime.dtype
    if runtime.shard:  # weights in their stored dtype stay mapped from disk, until each block is placed
        dtype = "auto"
    elif trainable.language_model:
        dtype = torch.float32
    with deferred_experts.deferring() if runtime.shard else contextlib.nullcontext():
        if trainable.language_model:
            return load_base(location, dtype)
        return load_frozen(location, dtype, runtime.quantize, runtime.device)


def _with_own_adapter(model: Any, location: ModelLocation) -> Adapters:
    adapters = Adapters(model)
    if location.adapter is not None:
        adapters.load(stored.read(location.adapter), START)
    return adapters


def _with_untrained_end_token(token: int, model: Any, trainable: Trainable) -> Trainable:
    if trainable.lora is None or not trainable.lora.language_model or token in trainable.token_ids:
        return trainable
    is_untrained = untrained.never_learned(model.get_output_embeddings().weight, token)
    return trainable.with_token(token) if is_untrained else trainable


def _with_trained_adapter(adapters: Adapters, trainable: Trainable) -> Adapters:
    names = [START] if adapters.start else []
    if trainable.lora is not None:
        adapters.create(trainable.lora)
        names.append(TRAINED)
    adapters.activate(names)
    if not trainable.language_model:
        adapters.check_can_save_whole(modules_to_save(adapters, trainable))
    return adapters


def _switchable(
    adapters: Adapters, location: ModelLocation, trainable: Trainable, frozen_models: Sequence[ModelLocation]
) -> dict[ModelLocation, list[str]]:
    """Return the frozen models that differ from this one only by LoRA layers, each with the adapters that make it."""
    start = adapters.start
    base_is_intact = not trainable.language_model and not (start and start.stored.changes_base)
    switchable: dict[ModelLocation, list[str]] = {}
    for frozen in dict.fromkeys(frozen_models):
        if frozen == location:
            switchable[frozen] = [START] if start else []
        elif not base_is_intact or (frozen.base, frozen.revision) != (location.base, location.revision):
            continue
        elif frozen.adapter is None:
            switchable[frozen] = []
        else:
            other = stored.read(frozen.adapter)
            # peft would insist that all the adapters of a model have the same experts.
            if not other.changes_base and not other.adapts_experts:
                name = f"frozen_{digest(str(frozen.adapter))}"
                adapters.load(other, name)
                switchable[frozen] = [name]
    return switchable


def _choose_trainable(model: Any, adapters: Adapters, trainable: Trainable, head: Head | None) -> None:
    model.eval().requires_grad_(False)
    lora_factors = adapters.trained_modules("lora_A", "lora_B", "lora_magnitude_vector")
    for module in families.fully_trained(model, trainable) + lora_factors:
        module.requires_grad_(True)
    for update in token_rows.updates(model):
        update.requires_grad_(True)
    for projector in families.projectors(model):  # Qwen-VL's is inside its tower, but has a key of its own
        projector.requires_grad_(trainable.projectors)
    # A reward model computes no logits, so DDP would wait for this layer's gradient in vain.
    output_embeddings = model.get_output_embeddings()
    if head == "reward" and output_embeddings.weight is not model.get_input_embeddings().weight:
        output_embeddings.requires_grad_(False)


def _patch(model: Any, runtime: Runtime, tower_cache: TowerCache) -> None:
    objection = attempt(lambda: fusing_differs(model, runtime.optimizations))
    if objection is None:
        fused_linear.install(model, runtime.device, runtime.optimizations)
    else:
        log.warning(f"Using peft's own layers, which need more memory, because {objection.reason}.")
    if runtime.compile:
        blocks.compile_blocks(model)
    elif runtime.device.type == "cuda" and runtime.optimizations.fused_kernels:
        _use_fused_kernels(model, runtime)
    if runtime.gradient_checkpointing:
        blocks.recompute_blocks(model, runtime.offload_activations)
    for tower in families.towers(model):
        if runtime.optimizations.tower_cache and _is_constant(tower):
            tower_cache.attach(tower)
    if runtime.device.type == "cuda":
        flags.disable_cudnn_attention()


def _use_fused_kernels(model: Any, runtime: Runtime) -> None:
    """Neither needs a download. A norm that is not of a known form keeps its own code."""
    norms = fused_norm.candidates(families.decoder(model))
    forms: dict[type, Any] = {}

    def find_forms() -> None:
        for kind, norm in {type(norm): norm for norm in norms}.items():
            forms[kind] = form_of_norm(norm, runtime.device, runtime.dtype)

    if objection := attempt(find_forms):
        log.warning(f"RMSNorm will not be fused, which is slower, because {objection.reason}.")
        forms.clear()
    for norm in norms:
        if forms.get(type(norm)):
            fused_norm.install(norm, forms[type(norm)])

    gated = fused_linear.gated_layers(model)
    if gated and (objection := attempt(lambda: gating_differs(gating.compiled(), runtime.device, runtime.dtype))):
        log.warning(f"The feed-forward gate will not be fused, which is slower, because {objection.reason}.")
        return
    for layer in gated:
        layer.gating = gating.compiled()


def _is_constant(tower: nn.Module) -> bool:
    """A frozen adapter counts as a change too, since the reference switches it off."""
    return not any(parameter.requires_grad or "lora_" in name for name, parameter in tower.named_parameters())
