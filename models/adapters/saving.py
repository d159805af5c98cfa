"""Writing the starting adapter and all that trained as one adapter, which peft alone can load.

`state` is always the model's gathered weights, under their names in the live model.
"""

import copy
import math
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora import ParamWrapper
from safetensors.torch import save_file
from torch import Tensor, nn

from forktune.models import families
from forktune.models.adapters.adapter_set import Adapters
from forktune.models.adapters.stored import PEFT_PREFIX, START, TRAINED, unwrapped
from forktune.models.families import is_within
from forktune.models.files.locate import ModelLocation
from forktune.models.options import Trainable
from forktune.models.patches import token_rows

Tensors = dict[str, Tensor]


def modules_to_save(adapters: Adapters, trainable: Trainable) -> list[str]:
    """Return the outermost modules that are saved whole beside an adapter: those that trained or came with one."""
    trained = families.fully_trained(adapters.model, trainable)
    paths = {unwrapped(path) for path, module in adapters.model.named_modules() if module in trained}
    paths.update(adapters.start.modules_to_save if adapters.start else ())
    return sorted(path for path in paths if not is_within(path, list(paths - {path})))


def needed_keys(adapters: Adapters, trainable: Trainable, keys: list[str]) -> list[str]:
    """Return those of the model's weights that `save` reads."""
    modules = modules_to_save(adapters, trainable)
    if trainable.token_ids:
        modules += adapters.vocabulary_paths()
    return [key for key in keys if is_within(key, modules) or any(f".{name}." in key for name in adapters.active)]


def save(adapters: Adapters, trainable: Trainable, state: Tensors, location: ModelLocation, folder: Path) -> None:
    model = adapters.model
    whole = modules_to_save(adapters, trainable)
    start_tensors = adapters.start.tensors if adapters.start else {}
    tensors = {key: value for key, value in start_tensors.items() if not is_within(key, whole)}

    if TRAINED in adapters.active:
        config, factors = _stacked(adapters, state, whole)
        adapted = {key.partition(".lora_")[0] for key in factors}
        tensors = {_wrapped(key, adapted): value for key, value in tensors.items() if "lora_" not in key} | factors
    else:  # the starting adapter's factors stay as they are, whatever their kind
        config = copy.deepcopy(adapters.config(START))
    if adapters.start is not None:
        for option in ("bias", "ensure_weight_tying", "trainable_token_indices"):
            setattr(config, option, getattr(adapters.start.stored.config, option))
    if trainable.token_ids:
        config.trainable_token_indices, rows = _token_rows(adapters, trainable.token_ids, state)
        tensors = {key: value for key, value in tensors.items() if "trainable_tokens" not in key} | rows
    tensors |= _whole_weights(adapters, state, whole)

    contiguous = {PEFT_PREFIX + key: value.cpu().clone().contiguous() for key, value in tensors.items()}
    save_file(contiguous, folder / "adapter_model.safetensors")
    config.modules_to_save = whole or None
    config.base_model_name_or_path = location.base
    config.revision = location.revision
    config.task_type = None if families.takes_media(model.config) else "CAUSAL_LM"
    config.inference_mode = True
    # With this, `AutoPeftModel` finds the base model's class.
    auto_mapping = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
    config.save_pretrained(str(folder), auto_mapping_dict=auto_mapping)


def _stacked(adapters: Adapters, state: Tensors, whole: list[str]) -> tuple[Any, Tensors]:
    """Return the config and the factors of one adapter whose update is the sum of the active ones'."""
    trained = adapters.config(TRAINED)
    rank = sum(max(layer.r.get(name, 0) for layer in adapters.layers.values()) for name in adapters.active)
    is_alone = adapters.active == [TRAINED]
    alpha = trained.lora_alpha if is_alone else rank
    use_rslora = trained.use_rslora and is_alone
    inverse_scaling = (math.sqrt(rank) if use_rslora else rank) / alpha
    layers = {
        path: layer
        for path, layer in adapters.layers.items()
        if not is_within(path, whole) and any(name in layer.lora_A for name in adapters.active)
    }
    linear_paths = {path for path, layer in layers.items() if not isinstance(layer, ParamWrapper)}
    expert_paths = {
        path: f"{unwrapped(path)}.{layer.parameter_name}" for path, layer in layers.items() if path not in linear_paths
    }
    experts = [name for name in adapters.weight_order if name in expert_paths.values()]

    factors = {}
    for path in layers:
        a, b = _factors(adapters, path, state)  # [experts, r, in] and [out, r, experts]
        missing_rank = rank - a.shape[1]  # in a layer that not every adapter has
        a = nn.functional.pad(a, (0, 0, 0, missing_rank))
        b = nn.functional.pad(b * inverse_scaling, (0, 0, 0, missing_rank))
        saved_path = path if path in linear_paths else _wrapper_path(expert_paths[path], experts)
        factors[f"{saved_path}.lora_A.weight"] = a.flatten(0, 1)
        factors[f"{saved_path}.lora_B.weight"] = b.flatten(1, 2)
        if trained.use_dora:
            factors[f"{path}.lora_magnitude_vector"] = state[f"{path}.lora_magnitude_vector.{TRAINED}.weight"]
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=alpha,
        use_rslora=use_rslora,
        use_dora=trained.use_dora,
        lora_dropout=0.0 if experts else trained.lora_dropout,  # peft has none for experts
        fan_in_fan_out=trained.fan_in_fan_out,
        target_modules=_shortest_target_names(adapters.model, linear_paths),
        target_parameters=experts or None,
    )
    return config, factors


def _factors(adapters: Adapters, path: str, state: Tensors) -> tuple[Tensor, Tensor]:
    """Return a layer's active factors side by side, which gives exactly the sum of their updates.

    A is [experts, r, in] and B [out, r, experts], with one expert for a linear layer. B takes over the scaling.
    """
    layer = adapters.layers[path]
    experts = getattr(layer, "num_experts", 1)
    names = [name for name in adapters.active if name in layer.lora_A]
    a = [state[f"{path}.lora_A.{name}.weight"].unflatten(0, (experts, -1)) for name in names]
    b = [state[f"{path}.lora_B.{name}.weight"].unflatten(1, (-1, experts)) * layer.scaling[name] for name in names]
    return torch.cat(a, dim=1), torch.cat(b, dim=1)


def _wrapper_path(weight: str, adapted_weights: list[str]) -> str:
    """peft wraps a module once for each of its adapted weights, in their order, so the first is the innermost."""
    module = weight.rpartition(".")[0]
    later = adapted_weights[adapted_weights.index(weight) + 1 :]
    return module + ".base_layer" * sum(other.rpartition(".")[0] == module for other in later)


def _wrapped(key: str, adapted_paths: set[str]) -> str:
    """Return the name that a base weight has once its layer may have been wrapped."""
    path, _, attribute = key.rpartition(".")
    return f"{path}.base_layer.{attribute}" if path in adapted_paths else key


def _whole_weights(adapters: Adapters, state: Tensors, whole: list[str]) -> Tensors:
    """peft puts no LoRA layer inside a module that is saved whole, so the updates are added into its weights."""
    weights = {
        unwrapped(key): value
        for key, value in state.items()
        if is_within(key, whole) and "lora_" not in key and not key.endswith(token_rows.PARAMETER)
    }
    for path, layer in adapters.layers.items():
        if is_within(path, whole) and any(name in layer.lora_A for name in adapters.active):
            a, b = _factors(adapters, path, state)
            update = b[..., 0] @ a[0]  # [out, in]
            weights[f"{path}.weight"] = weights[f"{path}.weight"] + (update.T if layer.fan_in_fan_out else update)
    return weights


def _token_rows(adapters: Adapters, trained_ids: tuple[int, ...], state: Tensors) -> tuple[Any, Tensors]:
    """Return peft's `trainable_token_indices`, and the whole rows: the trained ones and the starting adapter's."""
    start_rows = adapters.start.token_rows if adapters.start else {}
    ids = list(dict.fromkeys([*trained_ids, *(token for tokens in start_rows.values() for token in tokens)]))
    paths = adapters.vocabulary_paths()
    if len(token_rows.updates(adapters.model)) == 1:  # peft gives a tied head the rows of the embeddings
        paths = paths[:1]
    plain_state = {unwrapped(key): value for key, value in state.items()}
    tensors = {}
    for path in paths:
        rows = plain_state[f"{path}.weight"][ids].float()
        rows[: len(trained_ids)] += plain_state[f"{path}.{token_rows.PARAMETER}"]
        tensors[f"{path}.token_adapter.trainable_tokens_delta"] = rows
    return dict.fromkeys(paths, ids), tensors


def _shortest_target_names(model: Any, paths: set[str]) -> list[str]:
    """Return names such as q_proj where they match exactly these layers, and otherwise the whole paths."""
    short_names = {path.rpartition(".")[2] for path in paths}
    matched = {path for path, _ in model.named_modules() if path.rpartition(".")[2] in short_names}
    # Where a model has experts, peft takes a name such as down_proj to mean theirs too.
    may_mean_experts = bool(families.expert_weights(model)) and not all("attn" in path for path in paths)
    return sorted(short_names if matched == paths and not may_mean_experts else paths)
