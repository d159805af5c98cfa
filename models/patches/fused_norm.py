"""RMSNorm by torch's own kernel, which on CUDA is one pass over the input where the models' code makes six."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn


def candidates(model: nn.Module) -> list[Any]:
    """Their classes' names say only that they may be plain RMSNorm. The start-up check finds out."""
    return [
        layer
        for layer in model.modules()
        if type(layer).__name__.endswith("RMSNorm")
        and [name for name, _ in layer.named_parameters()] == ["weight"]
        and _epsilon(layer) is not None
    ]


def _epsilon(layer: Any) -> float | None:
    return getattr(layer, "variance_epsilon", getattr(layer, "eps", None))


def _scaled_by_weight(layer: Any, x: Tensor) -> Tensor:
    return _normed(layer, x, layer.weight)


def _scaled_by_one_plus_weight(layer: Any, x: Tensor) -> Tensor:
    """As in Gemma and Qwen3.5. The sum needs float32, or a small weight would round away."""
    return _normed(layer, x, 1 + layer.weight.float())


def _normed(layer: Any, x: Tensor, scale: Tensor) -> Tensor:
    dtype = torch.promote_types(x.dtype, scale.dtype)  # the kernel takes only one
    with torch.autocast(x.device.type, enabled=False):
        return torch.rms_norm(x.to(dtype), scale.shape, scale.to(dtype), _epsilon(layer)).to(x.dtype)


FORMS = (_scaled_by_weight, _scaled_by_one_plus_weight)


def install(layer: Any, form: Any) -> None:
    layer.forward = MethodType(form, layer)
