"""Several LoRA adapters on one copy of the base weights: the trained one, the starting one, and rewards'."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import peft
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from forktune.data.errors import InputError, nearest
from forktune.models.patches.flags import set_active_adapters

TRAINED = "trained"
START = "start"  # the adapter that `model.name` came with
PEFT_PREFIX = "base_model.model."  # of the names in peft's files


class Adapters:
    """peft puts its layers inside the model, so the model stays a transformers model and is called as one."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.layers: dict[str, Any] = {}
        self.active: list[str] = []
        self.replaced: list[str] = []  # whole modules that came with the starting adapter, such as a projector
        self._wrapper: Any = None

    def load(self, folder: Path, name: str) -> None:
        """Add a saved adapter, frozen. Whole modules saved beside it replace the model's own."""
        config = peft.LoraConfig.from_pretrained(str(folder))
        self.replaced += config.modules_to_save or []
        config.modules_to_save, config.task_type = None, None
        self._add(name, config)
        loaded = self._wrapper.load_adapter(str(folder), name, torch_device="cpu")
        weights = peft.load_peft_weights(str(folder), device="cpu")
        tensors = dict(self.model.named_parameters(remove_duplicate=False)) | dict(self.model.named_buffers())
        unknown_keys = [key for key in loaded.unexpected_keys if key.removeprefix(PEFT_PREFIX) not in tensors]
        misfits = loaded.missing_keys + unknown_keys
        if misfits:
            raise InputError(f"The adapter {folder} does not fit its base model, at {misfits[0]}.")
        for key, value in weights.items():
            old = tensors.get(key.removeprefix(PEFT_PREFIX))
            if "lora_" not in key and isinstance(old, nn.Parameter):
                # A new parameter keeps float32 values whole, and is no longer tied to another.
                path, _, attribute = key.removeprefix(PEFT_PREFIX).rpartition(".")
                new = nn.Parameter(value.to(old.device), requires_grad=False)
                setattr(self.model.get_submodule(path), attribute, new)

    def create(self, r: int, alpha: float, dropout: float, target_modules: str | list[str]) -> None:
        """Add the adapter to train, on the language model only. Its update starts at 0."""
        if any(not _is_plain(layer) for layer in self.layers.values()):
            raise InputError("A new adapter stacks only on a plain LoRA one. Merge model.name with peft first.")
        layers = self._linear_layers()
        targets = list(layers) if target_modules == "all-linear" else _matching(list(layers), target_modules)
        config = peft.LoraConfig(
            r=r,
            lora_alpha=alpha,
            lora_dropout=dropout,
            target_modules=targets,
            fan_in_fan_out=isinstance(layers[targets[0]], Conv1D),  # GPT-2 stores its weights transposed
        )
        self._add(TRAINED, config)

    def _linear_layers(self) -> dict[str, nn.Module]:
        """Return the language model's linear layers by path, without its head or an earlier adapter's factors."""
        in_decoder = set(self.model.get_decoder().modules()) - {self.model.get_output_embeddings()}
        return {
            path.removesuffix(".base_layer"): module
            for path, module in self.model.named_modules()
            if isinstance(module, nn.Linear | Conv1D) and module in in_decoder and "lora_" not in path
        }

    def config(self, name: str) -> Any:
        return self._wrapper.peft_config[name]

    def _add(self, name: str, config: Any) -> None:
        if self._wrapper is None:
            self._wrapper = peft.PeftModel(self.model, config, name)
        else:
            self._wrapper.add_adapter(name, config)
        self.layers = {path: layer for path, layer in self.model.named_modules() if isinstance(layer, LoraLayer)}
        self.activate(self.active)

    def activate(self, names: Sequence[str]) -> None:
        self.active = list(names)
        set_active_adapters(self.layers.values(), self.active)

    @contextlib.contextmanager
    def only(self, names: Sequence[str]) -> Iterator[None]:
        before = self.active
        self.activate(names)
        try:
            yield
        finally:
            self.activate(before)

    def trained_modules(self, kind: str) -> list[nn.Module]:
        """Return the trained adapter's `lora_A`, `lora_B` or `lora_dropout` modules."""
        return [getattr(layer, kind)[TRAINED] for layer in self.layers.values() if TRAINED in layer.lora_A]


def _matching(paths: list[str], names: Sequence[str]) -> list[str]:
    """Return the paths that end in one of the names, as peft matches them."""

    def ends_in(path: str, name: str) -> bool:
        return f".{path}".endswith(f".{name}")

    for name in names:
        if not any(ends_in(path, name) for path in paths):
            hint = nearest(name, {path.rpartition(".")[2] for path in paths})
            raise InputError(f"model.lora.target_modules: the language model has no layer {name}. {hint}")
    return [path for path in paths if any(ends_in(path, name) for name in names)]


def has_whole_modules(folder: Path) -> bool:
    return any("lora_" not in key for key in peft.load_peft_weights(str(folder), device="cpu"))


def _is_plain(layer: Any) -> bool:
    linear = isinstance(layer.get_base_layer(), nn.Linear | Conv1D)
    return linear and not layer.lora_variant and not any(layer.lora_bias.values())
