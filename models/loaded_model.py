"""A model ready to train or score: what is trainable, how to see it as it was at step 0, and how to save it."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from forktune.data.storage import digest
from forktune.models import families, placement
from forktune.models.adapters import START, TRAINED, Adapters, belongs_to, has_whole_modules
from forktune.models.io.loading import load_base, load_merged
from forktune.models.io.locate import Checkpoint, note_local_base
from forktune.models.patches import fused_linear
from forktune.models.patches.tower_cache import TowerCache
from forktune.models.scoring.scorer import Head, Scorer

REWARD_HEAD_FILE = "reward_head.safetensors"
# Raise this when a change alters scores or tower outputs, so that cached ones are not reused.
_NUMERICS_VERSION = 1


@dataclass(frozen=True)
class Trainable:
    lora: dict[str, Any] | None = None  # the arguments of Adapters.create
    language_model: bool = False  # all of its weights
    encoder: bool = False
    projector: bool = False


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype
    quantize: str | None = None
    shard: bool = False
    encoder_cache_bytes: int = 0


class Policy:
    """Built in two steps, so that more adapters can join between loading and `ready`."""

    def __init__(
        self, checkpoint: Checkpoint, trainable: Trainable, hardware: Hardware, head: Head | None = None
    ) -> None:
        self.checkpoint, self.trainable, self.hardware = checkpoint, trainable, hardware
        merged = trainable.language_model and checkpoint.adapter is not None
        # Under sharding, weights keep their stored dtype, and so stay mapped from disk, until each block is placed.
        dtype = "auto" if hardware.shard else torch.float32 if trainable.language_model else hardware.dtype
        self.model = (
            load_merged(checkpoint) if merged else load_base(checkpoint, dtype, hardware.quantize, hardware.device)
        )
        self.adapters = Adapters(self.model)
        self.start_adapters = [START] if checkpoint.adapter and not merged else []
        if checkpoint.adapter and not merged:
            self.adapters.load(checkpoint.adapter, START)
        if trainable.lora is not None:
            self.adapters.create(**trainable.lora)
        self.adapters.activate(self.start_adapters + [TRAINED] * (trainable.lora is not None))
        self.scorer = Scorer(self.model, hardware.device, hardware.dtype, head)
        if self.scorer.head is not None and head == "reward" and (saved := reward_head_file(checkpoint)):
            self.scorer.head.load_state_dict(load_file(saved))
        self.towers = TowerCache("", hardware.encoder_cache_bytes)
        self._start_weights: list[tuple[Tensor, Tensor]] = []

    def can_host(self, other: Checkpoint) -> bool:
        """Say whether `other` is this model's base with at most a LoRA adapter, and so can share its weights."""
        pristine = not self.trainable.language_model and not self.adapters.replaced
        same_base = (other.base, other.revision) == (self.checkpoint.base, self.checkpoint.revision)
        return pristine and same_base and not (other.adapter and has_whole_modules(other.adapter))

    def host(self, other: Checkpoint) -> list[str]:
        """Load `other`'s adapter beside ours, and return the names to pass to `at_start` for it."""
        if other.adapter is None:
            return []
        name = f"guest_{digest(str(other.adapter))}"
        if not any(name in layer.lora_A for layer in self.adapters.layers.values()):
            self.adapters.load(other.adapter, name)
        return [name]

    def ready(self, gradient_checkpointing: bool = False, keep_start: bool = False) -> None:
        """Choose what trains and put it all on the device. `keep_start` copies what `at_start` will need."""
        self.model.eval().requires_grad_(False)
        whole = self.trained_whole()
        for module in whole + self.adapters.trained_modules("lora_A") + self.adapters.trained_modules("lora_B"):
            module.requires_grad_(True)
        for module in families.projectors(self.model):  # Qwen-VL's is inside its tower
            module.requires_grad_(self.trainable.projector)
        head = self.model.get_output_embeddings()
        if self.scorer.head_kind == "reward" and head.weight is not self.model.get_input_embeddings().weight:
            head.requires_grad_(False)
        fused_linear.speed_up(self.model, self.hardware.device)
        if gradient_checkpointing:
            placement.recompute_blocks(self.model)
        self.towers.fingerprint = self.fingerprint(self.checkpoint if self.adapters.replaced else None)
        for tower in families.towers(self.model):
            if not any(p.requires_grad or "lora_" in name for name, p in tower.named_parameters()):
                self.towers.attach(tower)
        placement.place(self.scorer, self.hardware.shard)
        if keep_start:
            changing = (p for name, p in self.model.named_parameters() if p.requires_grad and "lora_" not in name)
            self._start_weights = [(parameter, placement.local(parameter).clone()) for parameter in changing]

    def trained_whole(self) -> list[nn.Module]:
        """Return the modules whose own weights train."""
        return [
            *(families.language_modules(self.model) if self.trainable.language_model else []),
            *(families.towers(self.model) if self.trainable.encoder else []),
            *(families.projectors(self.model) if self.trainable.projector else []),
        ]

    def fingerprint(self, checkpoint: Checkpoint | None) -> str:
        """Hash what decides a checkpoint's numbers when it runs here; with None, those of this model's base."""
        weights = checkpoint.fingerprint() if checkpoint else self.checkpoint.base_fingerprint()
        hardware = self.hardware
        # Under autocast, float32 and bfloat16 copies of the same weights give slightly different results.
        masters = vars(self.trainable) | {"lora": None} if hardware.dtype != torch.float32 else None
        arithmetic = (hardware.device.type, hardware.dtype, hardware.quantize, masters)
        return digest(weights, arithmetic, transformers.__version__, _NUMERICS_VERSION)

    @contextlib.contextmanager
    def at_start(self, adapters: Sequence[str] | None = None) -> Iterator[None]:
        """Within this, the model is what it was at step 0, or its base with the given hosted adapters."""
        self._swap()
        try:
            with self.adapters.only(self.start_adapters if adapters is None else adapters):
                yield
        finally:
            self._swap()

    def _swap(self) -> None:
        # By copying, since the optimizer, DDP and FSDP all hold on to the parameters' storage.
        for parameter, other in self._start_weights:
            current = placement.local(parameter)
            held = current.clone()
            current.copy_(other)
            other.copy_(held)

    @contextlib.contextmanager
    def with_dropout(self) -> Iterator[None]:
        """LoRA's dropout is the only kind, and it is on only in passes that give gradients."""
        layers = [layer for layer in self.adapters.trained_modules("lora_dropout") if isinstance(layer, nn.Dropout)]
        try:
            for layer in layers:
                layer.train()
            yield
        finally:
            for layer in layers:
                layer.eval()

    def weights_to_save(self, keep: bool) -> dict[str, Tensor]:
        """Gather what `save` writes. Every rank calls this; only one need `keep` the result."""
        state = self.scorer.state_dict(keep_vars=True)
        if self.adapters.active:
            wanted = [*self.adapters.active, *self.adapters.replaced, *self._whole_names()]
            state = {key: value for key, value in state.items() if key.startswith("head.") or belongs_to(key, wanted)}
        return placement.gathered(state.items(), keep)

    def save(self, folder: Path, weights: dict[str, Tensor]) -> None:
        """Write a plain peft adapter or a plain transformers model."""
        state = {key.removeprefix("model."): value for key, value in weights.items() if key.startswith("model.")}
        if self.adapters.active:
            self.adapters.save(folder, state, self._whole_names(), self.checkpoint.base, self.checkpoint.revision)
            note_local_base(folder, Path(self.checkpoint.base))
        else:
            # Guests' layers wrap some of the base's; the saved model is the base alone.
            plain = {key.replace(".base_layer", ""): value for key, value in state.items() if "lora_" not in key}
            self.model.save_pretrained(folder, state_dict=plain)
        if self.scorer.head_kind == "reward":
            save_file({"weight": weights["head.weight"]}, folder / REWARD_HEAD_FILE)

    def _whole_names(self) -> list[str]:
        whole = self.trained_whole()
        return [name for name, module in self.model.named_modules() if module in whole]


def reward_head_file(checkpoint: Checkpoint) -> Path | None:
    path = checkpoint.folder / REWARD_HEAD_FILE
    return path if path.exists() else None
