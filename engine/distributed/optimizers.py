"""The optimizers that `train.optimizer` names."""

import collections
from typing import Any

import torch
from torch import nn

from forktune.engine.config import schema
from forktune.models import families
from forktune.models.loaded_model import LoadedModel


def build(policy: LoadedModel, parameters: list[nn.Parameter], settings: schema.Train) -> torch.optim.Optimizer:
    model = policy.scorer.model
    factors = dict.fromkeys(nn.ModuleList(families.towers(model)).parameters(), policy.trainable.tower_rate)
    # After the towers', since Qwen-VL's projector is inside its tower.
    factors |= dict.fromkeys(nn.ModuleList(families.projectors(model)).parameters(), policy.trainable.projector_rate)
    alike = collections.defaultdict(list)
    for parameter in parameters:
        decay = settings.weight_decay if parameter.ndim > 1 else 0.0  # biases and norms have none
        alike[decay, factors.get(parameter, 1.0)].append(parameter)
    groups = [
        {"params": group, "weight_decay": decay, "rate_factor": factor} for (decay, factor), group in alike.items()
    ]
    betas = (settings.adam_betas[0], settings.adam_betas[1])
    if settings.optimizer == "adamw":
        return torch.optim.AdamW(groups, betas=betas, fused=True)
    if settings.optimizer == "adamw_8bit":
        return _adamw_in_8_bits(groups, betas, keeps_32_bits=set(families.embedding_weights(model)))
    return torch.optim.SGD(groups)


def _adamw_in_8_bits(groups: list[Any], betas: tuple[float, float], keeps_32_bits: set[torch.Tensor]) -> Any:
    """The gradients of rare and of common tokens differ by more than 8 bits can span, so embeddings keep 32."""
    from bitsandbytes.optim import AdamW8bit  # it is an extra

    class Optimizer(AdamW8bit):
        def get_config(self, group_number: int, number: int, group: dict[str, Any]) -> dict[str, Any]:
            bits = 32 if group["params"][number] in keeps_32_bits else 8
            return super().get_config(group_number, number, group) | {"optim_bits": bits}

    return Optimizer(groups, betas=betas)
