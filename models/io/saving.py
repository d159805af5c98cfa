"""Saving a trained model as a plain peft adapter or a plain transformers model."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from forktune.data.log import log
from forktune.models import placement
from forktune.models.adapters import saving as adapter_saving
from forktune.models.adapters.stored import unwrapped
from forktune.models.families import stop_ids
from forktune.models.files.names import REWARD_HEAD_FILE
from forktune.models.loaded_model import LoadedModel

_REWARD_HEAD = "reward head"  # its key among the gathered weights


def gather_weights(model: LoadedModel, keep: bool, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
    """Gather what `save_model` writes. Every rank calls this; only one need `keep` the result."""
    state = model.scorer.state_dict(keep_vars=True)
    weights = {key.removeprefix("model."): value for key, value in state.items() if key.startswith("model.")}
    if model.adapters.active:
        weights = {key: weights[key] for key in adapter_saving.needed_keys(model.adapters, model.trainable, [*weights])}
    if model.plan.head == "reward":
        weights[_REWARD_HEAD] = state["head.weight"]
    return placement.gathered(weights.items(), keep, dtype)


def save_model(model: LoadedModel, weights: dict[str, Tensor], folder: Path, end_of_turn: int) -> None:
    network = model.scorer.model
    lacked_stop = add_stop_token(network, end_of_turn)
    save_weights(model, {key: value for key, value in weights.items() if key != _REWARD_HEAD}, folder)
    if model.adapters.active:
        model.location.note_base(folder)
        if lacked_stop:
            network.generation_config.save_pretrained(folder)
            log.warning(
                "The base model does not stop at the token that ends this run's turns, and peft reads only the base's "
                "generation config. Give `generate` the one in final/, or export the run."
            )
    if model.plan.head == "reward":
        save_file({"weight": weights[_REWARD_HEAD]}, folder / REWARD_HEAD_FILE)


def save_weights(model: LoadedModel, state: dict[str, Tensor], folder: Path) -> None:
    if model.adapters.active:
        adapter_saving.save(model.adapters, model.trainable, state, model.location, folder)
    else:
        # Frozen models' adapters wrap some of the base's layers; the saved model is the base alone.
        plain = {unwrapped(key): value for key, value in state.items() if "lora_" not in key}
        model.scorer.model.save_pretrained(folder, state_dict=plain)


def add_stop_token(model: Any, end_of_turn: int) -> bool:
    """Add the token that ends a turn to the stop tokens. Return True if it was missing, as in a base model."""
    if end_of_turn in stop_ids(model.generation_config):
        return False
    model.generation_config.eos_token_id = sorted(stop_ids(model.generation_config, end_of_turn))
    return True
