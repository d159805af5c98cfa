"""Reading a mixture's experts only when their block is placed.

Most files have a matrix for each expert, which transformers joins as it loads. Joined weights cannot stay mapped from
disk, so each rank of a sharded run would hold nearly the whole model. Here transformers still does the joining, but
later, and for one weight at a time.
"""

import contextlib
import copy
import functools
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any
from unittest.mock import patch

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from forktune.data.errors import InputError
from forktune.models import families

_load_now = PreTrainedModel._load_pretrained_model


@contextlib.contextmanager
def deferring() -> Iterator[None]:
    """In a model that is loaded within this, such weights are NaN and take no memory. `value_of` gives their values."""
    with patch.object(PreTrainedModel, "_load_pretrained_model", staticmethod(_load_all_but_experts)):
        yield


def value_of(weight: nn.Parameter) -> Tensor:
    read = vars(weight).pop("read_stored", None)
    return weight.data if read is None else read()


def _load_all_but_experts(
    model: Any, state_dict: Any, checkpoint_files: list[str], load_config: Any, *rest: Any, **options: Any
) -> Any:
    experts = families.expert_weights(model)
    if not experts or not checkpoint_files[0].endswith(".safetensors"):
        return _load_now(model, state_dict, checkpoint_files, load_config, *rest, **options)
    files = {key: file for file in checkpoint_files for key in safe_open(file, "pt").keys()}  # noqa: SIM118 (no dict)
    joined_from = _sources(model, experts, files, load_config.weight_mapping or [])
    empty_model = copy.deepcopy(model)  # it has no weights yet, and will keep its names when peft renames the model's

    deferred = {key for keys in joined_from.values() for key in keys}
    others = _opened({key: file for key, file in files.items() if key not in deferred})
    info, offload_index = _load_now(model, others, None, load_config, *rest, **options)
    for name, keys in joined_from.items():
        stand_in: Any = nn.Parameter(torch.tensor(torch.nan, dtype=experts[name].dtype).expand_as(experts[name]))
        stand_in._is_hf_initialized = True
        stand_in.read_stored = functools.partial(_read, empty_model, name, {k: files[k] for k in keys}, load_config)
        _set(model, name, stand_in)
        info.missing_keys.discard(name)
    return info, offload_index


def _sources(model: Any, weights: Collection[str], keys: Collection[str], mapping: list[Any]) -> dict[str, list[str]]:
    """Return the stored keys of each weight that transformers must convert."""
    renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
    names = model.state_dict()
    sources = defaultdict(list)
    for key in keys:
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, names)
        if pattern is not None and name in weights:
            sources[name].append(key)
    return sources


def _read(empty_model: Any, name: str, files: dict[str, str], load_config: Any) -> Tensor:
    """The files are mapped anew, so that the pages that were read go when this returns."""
    empty = empty_model.get_parameter(name)
    with patch("transformers.core_model_loading.tqdm", lambda weights, **_: weights):  # or each would have a bar
        _load_now(empty_model, _opened(files), None, load_config, expected_keys=[name])
    value = empty_model.get_parameter(name).data
    _set(empty_model, name, empty)
    if value.is_meta:
        raise InputError(f"{load_config.pretrained_model_name_or_path} lacks some of the experts of {name}.")
    return value


def _opened(files: dict[str, str]) -> dict[str, Any]:
    handles = {file: safe_open(file, "pt") for file in set(files.values())}
    return {key: handles[file].get_slice(key) for key, file in files.items()}


def _set(model: nn.Module, name: str, weight: nn.Parameter) -> None:
    path, _, own_name = name.rpartition(".")
    setattr(model.get_submodule(path), own_name, weight)
