"""From a model's files to a `LoadedModel`: load it, add adapters, choose what trains, patch it and place it."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import nn

from forktune.data.storage import digest
from forktune.models import families, placement
from forktune.models.adapters.adapter_set import START, TRAINED, Adapters, has_whole_modules
from forktune.models.io.loading import load_base, load_merged
from forktune.models.io.locate import ModelLocation
from forktune.models.loaded_model import LoadedModel
from forktune.models.options import Runtime, Trainable
from forktune.models.patches import checkpointing, flags, fused_linear
from forktune.models.patches.tower_cache import TowerCache
from forktune.models.scoring.plan import Head, ScoringPlan
from forktune.models.scoring.scorer import Scorer

# Raise this when a change alters scores or tower outputs, so that cached ones are not reused.
_NUMERICS_VERSION = 2


def build_model(
    location: ModelLocation,
    trainable: Trainable,
    runtime: Runtime,
    head: Head | None = None,
    frozen_models: Sequence[ModelLocation] = (),
) -> LoadedModel:
    """Its plan is the padded layout, until `with_checked_plan` has tried the shared one.

    Those of `frozen_models` that can use the same weights are hosted on them. `location` itself, which stands for
    this model at step 0, always can.
    """
    # Where all the weights train, a starting adapter is simply added into them.
    merges_adapter = trainable.language_model and location.adapter is not None
    model = load_merged(location) if merges_adapter else _load_unmerged(location, trainable, runtime)

    adapters = Adapters(model)
    start_adapters = []
    if location.adapter is not None and not merges_adapter:
        adapters.load(location.adapter, START)
        start_adapters.append(START)
    if trainable.lora is not None:
        adapters.create(**trainable.lora)
        adapters.activate([*start_adapters, TRAINED])
    else:
        adapters.activate(start_adapters)

    scorer = Scorer(model, runtime.device, runtime.dtype, head)
    if scorer.head is not None and head == "reward" and location.reward_head is not None:
        scorer.head.load_state_dict(load_file(location.reward_head))

    hosted = {}
    base_is_intact = not trainable.language_model and not adapters.replaced
    for frozen in dict.fromkeys(frozen_models):
        if frozen == location:
            hosted[frozen] = start_adapters
        elif base_is_intact and _differs_only_by_lora(frozen, location):
            hosted[frozen] = _load_guest_adapter(adapters, frozen)

    _choose_trainable(model, adapters, trainable, head)
    tower_weights = location.fingerprint() if adapters.replaced else location.base_fingerprint()
    tower_cache = TowerCache(numerics_fingerprint(tower_weights, trainable, runtime), runtime.tower_cache_bytes)
    _patch(model, runtime, tower_cache)
    placement.place(scorer, runtime.shard)

    start_weights = []
    if hosted:
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and "lora_" not in name:
                start_weights.append((parameter, placement.local(parameter).clone()))

    optimizations = runtime.optimizations
    plan = ScoringPlan(
        common_prefix=optimizations.common_prefix,
        logits="chunked" if optimizations.scored_logits_only else "all",
        head=head,
    )
    return LoadedModel(location, trainable, runtime, scorer, plan, adapters, tower_cache, hosted, start_weights)


def numerics_fingerprint(weights_fingerprint: str, trainable: Trainable, runtime: Runtime) -> str:
    """Hash what decides the numbers that some weights give, when they run in a model that was built like this."""
    # Under autocast, float32 and bfloat16 copies of the same weights give slightly different results.
    kept_in_float32 = None
    if runtime.dtype != torch.float32:
        kept_in_float32 = (trainable.language_model, trainable.towers, trainable.projectors)
    arithmetic = (runtime.device.type, runtime.dtype, runtime.quantize, kept_in_float32)
    return digest(weights_fingerprint, arithmetic, transformers.__version__, _NUMERICS_VERSION)


def _load_unmerged(location: ModelLocation, trainable: Trainable, runtime: Runtime) -> Any:
    dtype: torch.dtype | str = runtime.dtype
    if runtime.shard:  # weights in their stored dtype stay mapped from disk, until each block is placed
        dtype = "auto"
    elif trainable.language_model:
        dtype = torch.float32
    return load_base(location, dtype, runtime.quantize, runtime.device)


def _differs_only_by_lora(guest: ModelLocation, host: ModelLocation) -> bool:
    if (guest.base, guest.revision) != (host.base, host.revision):
        return False
    return guest.adapter is None or not has_whole_modules(guest.adapter)


def _load_guest_adapter(adapters: Adapters, guest: ModelLocation) -> list[str]:
    if guest.adapter is None:
        return []
    name = f"guest_{digest(str(guest.adapter))}"
    adapters.load(guest.adapter, name)
    return [name]


def _choose_trainable(model: Any, adapters: Adapters, trainable: Trainable, head: Head | None) -> None:
    model.eval().requires_grad_(False)
    lora_factors = adapters.trained_modules("lora_A") + adapters.trained_modules("lora_B")
    for module in families.trained_whole(model, trainable) + lora_factors:
        module.requires_grad_(True)
    for projector in families.projectors(model):  # Qwen-VL's is inside its tower, but has a key of its own
        projector.requires_grad_(trainable.projectors)
    # A reward model computes no logits, so DDP would wait for this layer's gradient in vain.
    output_embeddings = model.get_output_embeddings()
    if head == "reward" and output_embeddings.weight is not model.get_input_embeddings().weight:
        output_embeddings.requires_grad_(False)


def _patch(model: Any, runtime: Runtime, tower_cache: TowerCache) -> None:
    fused_linear.install(model, runtime.device, runtime.optimizations)
    if runtime.gradient_checkpointing:
        checkpointing.recompute_blocks(model)
    for tower in families.towers(model):
        if runtime.optimizations.tower_cache and _is_constant(tower):
            tower_cache.attach(tower)
    if runtime.device.type == "cuda":
        flags.disable_cudnn_attention()


def _is_constant(tower: nn.Module) -> bool:
    """A frozen adapter counts as a change too, since the reference switches it off."""
    return not any(parameter.requires_grad or "lora_" in name for name, parameter in tower.named_parameters())
