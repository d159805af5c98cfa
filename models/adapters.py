"""Several LoRA adapters on one copy of the base weights: the trained one, the starting one, and rewards'."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from forktune.data.errors import InputError, nearest
from forktune.models import families

TRAINED, START = "trained", "start"
_PREFIX = "base_model.model."  # of the names in peft's files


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
        own = dict(self.model.named_parameters(remove_duplicate=False)) | dict(self.model.named_buffers())
        unknown = [key for key in loaded.unexpected_keys if key.removeprefix(_PREFIX) not in own]
        if problems := loaded.missing_keys + unknown:
            raise InputError(f"The adapter {folder} does not fit its base model, at {problems[0]}.")
        for key, value in weights.items():
            path, _, attribute = key.removeprefix(_PREFIX).rpartition(".")
            if "lora_" not in key and isinstance(old := own.get(f"{path}.{attribute}"), nn.Parameter):
                # A new parameter keeps float32 values whole, and is no longer tied to another.
                setattr(self.model.get_submodule(path), attribute, nn.Parameter(value.to(old.device), False))

    def create(self, r: int, alpha: float, dropout: float, target_modules: str | list[str]) -> None:
        """Add the adapter to train, on the language model only. Its update starts at 0."""
        if any(not _is_plain(layer) for layer in self.layers.values()):
            raise InputError("A new adapter stacks only on a plain LoRA one. Merge model.name with peft first.")
        decoder, head = set(self.model.get_decoder().modules()), self.model.get_output_embeddings()
        linear = {
            name.removesuffix(".base_layer"): module
            for name, module in self.model.named_modules()
            if isinstance(module, nn.Linear | Conv1D)
            and module in decoder
            and module is not head
            and "lora_" not in name
        }
        targets = list(linear)
        if target_modules != "all-linear":
            for wanted in target_modules:
                if not any(f".{name}".endswith(f".{wanted}") for name in linear):
                    hint = nearest(wanted, {name.rpartition(".")[2] for name in linear})
                    raise InputError(f"model.lora.target_modules: the language model has no layer {wanted}. {hint}")
            targets = [name for name in linear if f".{name}".endswith(tuple(f".{end}" for end in target_modules))]
        transposed = isinstance(linear[targets[0]], Conv1D)
        settings = {"r": r, "lora_alpha": alpha, "lora_dropout": dropout, "fan_in_fan_out": transposed}
        self._add(TRAINED, peft.LoraConfig(target_modules=targets, **settings))

    def _add(self, name: str, config: Any) -> None:
        if self._wrapper is None:
            self._wrapper = peft.PeftModel(self.model, config, name)
        else:
            self._wrapper.add_adapter(name, config)
        self.layers = {path: layer for path, layer in self.model.named_modules() if isinstance(layer, LoraLayer)}
        self.activate(self.active)

    def activate(self, names: Sequence[str]) -> None:
        self.active = list(names)
        for layer in self.layers.values():
            # peft's own `set_adapter` also changes requires_grad, which DDP and FSDP fix when they wrap the model.
            layer._active_adapter = self.active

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

    def save(
        self, folder: Path, state: dict[str, Tensor], whole_modules: list[str], base: str, revision: str | None
    ) -> None:
        """Write the active adapters as one, which peft alone can load. `state` has their weights, unsharded."""
        configs = [self._wrapper.peft_config[name] for name in self.active]
        ranks = [max(layer.r.get(name, 0) for layer in self.layers.values()) for name in self.active]
        rank, alpha = sum(ranks), configs[0].lora_alpha if len(configs) == 1 else sum(ranks)
        weights = {}
        for path, layer in self.layers.items():
            if names := [name for name in self.active if name in layer.lora_A]:
                # Side by side, the factors give exactly the sum of the updates. Zeros fill up to the common rank.
                a = torch.cat([state[f"{path}.lora_A.{name}.weight"] for name in names])
                scaled = [state[f"{path}.lora_B.{n}.weight"] * (layer.scaling[n] * rank / alpha) for n in names]
                weights[f"{path}.lora_A.weight"] = nn.functional.pad(a, (0, 0, 0, rank - len(a)))
                weights[f"{path}.lora_B.weight"] = nn.functional.pad(torch.cat(scaled, dim=1), (0, rank - len(a)))
        targets = {key.rpartition(".lora_")[0] for key in weights}
        whole_modules = sorted({*whole_modules, *self.replaced})
        whole_modules = [name for name in whole_modules if not name.startswith(tuple(f"{n}." for n in whole_modules))]
        weights |= {key: value for key, value in state.items() if belongs_to(key, whole_modules)}
        save_file(
            {_PREFIX + key: value.clone().contiguous() for key, value in weights.items()},
            folder / "adapter_model.safetensors",
        )
        short = {path.rpartition(".")[2] for path in targets}
        matched = {path for path, _ in self.model.named_modules() if path.rpartition(".")[2] in short}
        peft.LoraConfig(
            r=rank,
            lora_alpha=alpha,
            lora_dropout=configs[-1].lora_dropout,
            fan_in_fan_out=configs[-1].fan_in_fan_out,
            target_modules=sorted(short if matched == targets else targets),
            modules_to_save=whole_modules or None,
            base_model_name_or_path=base,
            revision=revision,
            task_type=None if families.towers(self.model) else "CAUSAL_LM",
            inference_mode=True,
        ).save_pretrained(str(folder), auto_mapping_dict=_auto_mapping(self.model))


def belongs_to(key: str, modules: Sequence[str]) -> bool:
    return any(f".{module}." in f".{key}" for module in modules)


def has_whole_modules(folder: Path) -> bool:
    return any("lora_" not in key for key in peft.load_peft_weights(str(folder), device="cpu"))


def _is_plain(layer: Any) -> bool:
    linear = isinstance(layer.get_base_layer(), nn.Linear | Conv1D)
    return linear and not layer.lora_variant and not any(layer.lora_bias.values())


def _auto_mapping(model: Any) -> dict[str, str]:
    """What `AutoPeftModel` needs in order to find the base model's class."""
    return {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
