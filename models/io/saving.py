"""Saving a trained model as a plain peft adapter or a plain transformers model."""

from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from forktune.models import families, placement
from forktune.models.adapters.adapter_set import PEFT_PREFIX
from forktune.models.io.locate import note_local_base
from forktune.models.io.names import REWARD_HEAD_FILE
from forktune.models.loaded_model import LoadedModel


def gather_weights(model: LoadedModel, keep: bool) -> dict[str, Tensor]:
    """Gather what `save_model` writes. Every rank calls this; only one need `keep` the result."""
    state = model.scorer.state_dict(keep_vars=True)
    if model.adapters.active:
        wanted = [*model.adapters.active, *_whole_modules(model)]
        state = {key: value for key, value in state.items() if key.startswith("head.") or _is_within(key, wanted)}
    return placement.gathered(state.items(), keep)


def save_model(model: LoadedModel, weights: dict[str, Tensor], folder: Path) -> None:
    state = {key.removeprefix("model."): value for key, value in weights.items() if key.startswith("model.")}
    if model.adapters.active:
        _save_adapter(model, state, folder)
        note_local_base(folder, Path(model.location.base))
    else:
        # Hosted adapters wrap some of the base's layers; the saved model is the base alone.
        plain = {key.replace(".base_layer", ""): value for key, value in state.items() if "lora_" not in key}
        model.scorer.model.save_pretrained(folder, state_dict=plain)
    if model.plan.head == "reward":
        save_file({"weight": weights["head.weight"]}, folder / REWARD_HEAD_FILE)


def _save_adapter(model: LoadedModel, state: dict[str, Tensor], folder: Path) -> None:
    """Write the active adapters as one, which peft alone can load. `state` has their weights, unsharded."""
    adapters = model.adapters
    network = model.scorer.model
    configs = [adapters.config(name) for name in adapters.active]
    rank = sum(max(layer.r.get(name, 0) for layer in adapters.layers.values()) for name in adapters.active)
    alpha = configs[0].lora_alpha if len(configs) == 1 else rank

    weights = {}
    targets = set()
    for path, layer in adapters.layers.items():
        names = [name for name in adapters.active if name in layer.lora_A]
        if not names:
            continue
        # Side by side, the factors give exactly the sum of the updates. B takes over each adapter's own scaling.
        a = torch.cat([state[f"{path}.lora_A.{name}.weight"] for name in names])  # [r, in]
        scaled_b = [state[f"{path}.lora_B.{name}.weight"] * (layer.scaling[name] * rank / alpha) for name in names]
        b = torch.cat(scaled_b, dim=1)  # [out, r]
        missing_rank = rank - len(a)  # in a layer that not every adapter has
        weights[f"{path}.lora_A.weight"] = nn.functional.pad(a, (0, 0, 0, missing_rank))
        weights[f"{path}.lora_B.weight"] = nn.functional.pad(b, (0, missing_rank))
        targets.add(path)

    whole_modules = _whole_modules(model)
    weights |= {key: value for key, value in state.items() if _is_within(key, whole_modules)}
    tensors = {PEFT_PREFIX + key: value.clone().contiguous() for key, value in weights.items()}
    save_file(tensors, folder / "adapter_model.safetensors")

    config = peft.LoraConfig(
        r=rank,
        lora_alpha=alpha,
        lora_dropout=configs[-1].lora_dropout,
        fan_in_fan_out=configs[-1].fan_in_fan_out,
        target_modules=_shortest_target_names(network, targets),
        modules_to_save=whole_modules or None,
        base_model_name_or_path=model.location.base,
        revision=model.location.revision,
        task_type=None if families.towers(network) else "CAUSAL_LM",
        inference_mode=True,
    )
    # With this, `AutoPeftModel` finds the base model's class.
    auto_mapping = {"base_model_class": type(network).__name__, "parent_library": type(network).__module__}
    config.save_pretrained(str(folder), auto_mapping_dict=auto_mapping)


def _whole_modules(model: LoadedModel) -> list[str]:
    """Return the outermost modules that are saved whole beside an adapter: those that trained or came with one."""
    network = model.scorer.model
    trained = families.trained_whole(network, model.trainable)
    names = {name for name, module in network.named_modules() if module in trained}
    names.update(model.adapters.replaced)
    parents = tuple(f"{name}." for name in names)
    return sorted(name for name in names if not name.startswith(parents))


def _shortest_target_names(network: Any, paths: set[str]) -> list[str]:
    """Return names such as q_proj where they match exactly these layers, and otherwise the whole paths."""
    short_names = {path.rpartition(".")[2] for path in paths}
    matched = {path for path, _ in network.named_modules() if path.rpartition(".")[2] in short_names}
    return sorted(short_names if matched == paths else paths)


def _is_within(key: str, modules: list[str]) -> bool:
    return any(f".{module}." in f".{key}" for module in modules)
