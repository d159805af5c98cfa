"""The layers and the experts' weights that a new adapter is put on. Paths are those of the model without adapters."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import nn
from transformers.pytorch_utils import Conv1D

from forktune.data.errors import InputError, nearest
from forktune.models import families
from forktune.models.adapters.stored import unwrapped
from forktune.models.options import LoraOptions


class Targets(NamedTuple):
    language: list[str]
    towers: list[str]
    experts: list[str]  # parameters, each of which holds one matrix for every expert


def find(model: Any, lora: LoraOptions) -> Targets:
    language = []
    if lora.language_model:
        language = _linear_layers(model, [families.decoder(model)], excluded=[model.get_output_embeddings()])
        if lora.target_modules != "all-linear":
            language = _matching(language, lora.target_modules)

    towers = []
    if lora.encoder:
        # torch's own attention reads its output layer's weight without calling the layer.
        attentions = [module for module in model.modules() if isinstance(module, nn.MultiheadAttention)]
        towers = _linear_layers(model, families.towers(model), excluded=families.projectors(model) + attentions)
        if not towers:
            raise InputError("model.lora.encoder: this model has no vision or audio tower to adapt. Remove the key.")

    experts = []
    if lora.experts:
        experts = [unwrapped(path) for path in families.expert_weights(model)]
        if not experts:
            raise InputError("model.lora.experts: this model has no experts beside its linear layers. Remove the key.")
    return Targets(language, towers, experts)


def _linear_layers(model: Any, within: Iterable[nn.Module], excluded: Iterable[nn.Module]) -> list[str]:
    candidates = set(nn.ModuleList(within).modules()) - set(nn.ModuleList(excluded).modules())
    return [
        unwrapped(path)
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module in candidates and "lora_" not in path
    ]


def _matching(paths: list[str], names: Sequence[str]) -> list[str]:
    """Return the paths that end in one of the names, as peft matches them."""

    def ends_in(path: str, name: str) -> bool:
        return f".{path}".endswith(f".{name}")

    for name in names:
        if not any(ends_in(path, name) for path in paths):
            hint = nearest(name, {path.rpartition(".")[2] for path in paths})
            raise InputError(f"model.lora.target_modules: the language model has no layer {name}. {hint}")
    return [path for path in paths if any(ends_in(path, name) for name in names)]
