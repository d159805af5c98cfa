"""A saved adapter, loaded by peft itself so that it computes what peft would.

Beside its LoRA factors, an adapter may hold whole modules, biases, embeddings or single token rows. peft keeps some of
those in wrappers, which can be switched. Here they become the model's own weights, and only LoRA layers stay wrapped.
"""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper
from safetensors import SafetensorError
from torch import Tensor, nn

from forktune.data.errors import InputError, first_line

TRAINED = "trained"
START = "start"  # the adapter that `model.name` came with
PEFT_PREFIX = "base_model.model."  # of the names in peft's files
# These need peft's own wrapper around the whole model, or change the number of layers.
_UNSUPPORTED_OPTIONS = ("alora_invocation_tokens", "arrow_config", "layer_replication")
# With any other way to initialise, such as PiSSA, peft takes a part out of the base's weights on loading.
_BASE_KEEPING_INITS = (True, False, "gaussian", "eva", "orthogonal")
PEFT_ERRORS = (ValueError, TypeError, KeyError, RuntimeError, NotImplementedError)


def unwrapped(path: str) -> str:
    """Return the path that a module or a weight had before peft wrapped it."""
    return path.replace(".base_layer", "")


@dataclass(frozen=True)
class StoredAdapter:
    folder: Path
    config: Any  # a peft.LoraConfig
    tensors: dict[str, Tensor]  # as in its file

    @property
    def rewrites_base_layers(self) -> bool:
        return self.config.init_lora_weights not in _BASE_KEEPING_INITS or self.config.kasa_config is not None

    @property
    def changes_base(self) -> bool:
        """Say whether, with its LoRA layers switched off, the model would still differ from its base."""
        return self.rewrites_base_layers or any("lora_" not in key for key in self.tensors)

    @property
    def adapts_experts(self) -> bool:
        return bool(self.config.target_parameters) or any(".experts." in key for key in self.tensors)


@dataclass(frozen=True)
class LoadedAdapter:
    stored: StoredAdapter
    tensors: dict[str, Tensor]  # as peft would save them today, without its prefix
    modules_to_save: list[str]  # the paths of the modules that it replaced
    token_rows: dict[str, list[int]]  # the rows that it replaced, by the path of their layer


def read(folder: Path) -> StoredAdapter:
    try:
        config = peft.LoraConfig.from_pretrained(str(folder))
        tensors = peft.load_peft_weights(str(folder), device="cpu")
    except (OSError, ValueError, TypeError, SafetensorError) as error:
        raise InputError(f"The adapter {folder} cannot be read: {first_line(error)}") from None
    for option in _UNSUPPORTED_OPTIONS:
        if getattr(config, option):
            raise InputError(f"The adapter {folder} uses {option}, which Forktune cannot run. Start from its base.")
    return StoredAdapter(folder, config, tensors)


def resize_vocabulary(model: Any, adapter: StoredAdapter) -> None:
    """Make room for the embeddings of an adapter that was trained with added tokens."""
    embeddings = model.get_input_embeddings()
    head = model.get_output_embeddings()
    saved_rows = {}
    for path, module in model.named_modules():
        if module in (embeddings, head):
            ending = f".{path.rpartition('.')[2]}.weight"
            for key, tensor in adapter.tensors.items():
                if unwrapped(key).replace(".token_adapter", "").endswith(ending):
                    saved_rows[module] = len(tensor)
    sizes = set(saved_rows.values())
    if not sizes - {len(embeddings.weight)}:
        return
    if len(sizes) > 1 or (len(saved_rows) == 1 and head.weight is not embeddings.weight):
        raise InputError(
            f"The adapter {adapter.folder} has another vocabulary than its base, but does not hold both the embeddings "
            "and the head. Save it with both, as modules_to_save."
        )
    model.resize_token_embeddings(sizes.pop(), mean_resizing=False)


def load_weights(wrapper: Any, adapter: StoredAdapter, name: str) -> LoadedAdapter:
    """Fill in the adapter `name`, which the `peft.PeftModel` has already been given."""
    given: dict[str, Tensor] = {}  # the file's tensors, under the names that peft has worked out for them

    def remember(module: nn.Module, state: dict[str, Tensor], *_: Any) -> None:
        given.update(state)

    try:
        with wrapper.register_load_state_dict_pre_hook(remember), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of misfits, which are refused below, and of a model without weights
            result = wrapper.load_adapter(str(adapter.folder), name, torch_device="cpu")
    except PEFT_ERRORS as error:
        raise misfit(adapter, " ".join(str(error).split())[:300]) from None
    # peft takes a dense layer's name, such as down_proj, to mean the experts too. Their update then stays 0.
    missing = [key for key in result.missing_keys if ".experts." not in key or adapter.adapts_experts]
    # Where the vocabulary grew, peft also writes copies from inside its wrappers, which it does not read again.
    unknown = [key for key in result.unexpected_keys if ".modules_to_save." not in key and ".token_adapter." not in key]
    if missing or unknown:
        raise misfit(adapter, f"see {(missing + unknown)[0]}")
    given = {key: value for key, value in given.items() if key not in result.unexpected_keys}

    parameters = dict(wrapper.named_parameters(remove_duplicate=False))
    for key, value in given.items():
        if "lora_" not in key and key in parameters and not parameters[key].is_meta:
            parameters[key].data = value.to(parameters[key].device, copy=True)  # loading rounded it to the base's dtype
    of_the_base = {key: value for key, value in given.items() if f".{name}." not in f"{key}."}
    tensors = of_the_base | peft.get_peft_model_state_dict(wrapper, adapter_name=name, save_embedding_layers=False)

    model = wrapper.get_base_model()
    return LoadedAdapter(
        stored=adapter,
        tensors={key.removeprefix(PEFT_PREFIX): value for key, value in tensors.items()},
        modules_to_save=_unwrap_whole_modules(model, name),
        token_rows=_unwrap_token_rows(model, name),
    )


def misfit(adapter: StoredAdapter, cause: str) -> InputError:
    return InputError(
        f"The adapter {adapter.folder} does not fit its base model: {cause}. "
        "Check base_model_name_or_path in its adapter_config.json."
    )


def _unwrap_whole_modules(model: Any, name: str) -> list[str]:
    wrappers = {path: module for path, module in model.named_modules() if isinstance(module, ModulesToSaveWrapper)}
    for path, wrapper in wrappers.items():
        model.set_submodule(path, wrapper.modules_to_save[name])
    return list(wrappers)


def _unwrap_token_rows(model: Any, name: str) -> dict[str, list[int]]:
    layers = {
        path: module.token_adapter
        for path, module in model.named_modules()
        if isinstance(module, TrainableTokensWrapper)
    }
    # Each gets a new weight, since a tied head keeps the old one unless peft has tied its rows too.
    weights = {
        layer: nn.Parameter(layer.get_merged_weights([name]).detach(), requires_grad=False)
        for layer in layers.values()
        if layer.tied_adapter is None
    }
    for path, layer in layers.items():
        layer.base_layer.weight = weights[layer.tied_adapter or layer]
        model.set_submodule(path, layer.base_layer)
    return {path: list(layer.token_indices[name]) for path, layer in layers.items()}
