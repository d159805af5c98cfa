"""Copies of the weights in the form that decoding wants, made once for a step's samples instead of for each token.

LoRA's update is added in, float32 weights are cast as autocast would cast them, and on a CPU the matrices are laid out
for products with few rows. The model's own weights are never changed.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers.pytorch_utils import Conv1D

from forktune.models import families
from forktune.models.adapters.adapter_set import is_plain
from forktune.models.patches import fused_linear

_TYPICAL_ROWS = 32  # a hint to oneDNN, whose packed weights take any number
_DITHER_STEPS = (40503, 27145)  # 2¹⁶ over the golden ratio and over the silver one, whose multiples spread evenly


class _PreparedLinear:
    def prepare(self, layer: Any, dtype: torch.dtype, may_pack: bool) -> None:
        base = getattr(layer, "base_layer", layer)
        weight = _with_updates(base.weight, layer, dtype)
        self.weight = weight.T if isinstance(base, Conv1D) else weight  # [out, in]
        self.bias = None if base.bias is None else base.bias.to(dtype)
        self.product: fused_linear.Product = nn.functional.linear
        if weight.is_cpu and dtype == torch.float32 and may_pack and fused_linear.uses_onednn(base):
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight.contiguous(), _TYPICAL_ROWS)
            self.product = _packed_product
        elif weight.is_cpu and dtype == torch.float32:
            self.weight = self.weight.T.contiguous().T  # with few rows, MKL is far faster on this order

    def __call__(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        return self.product(x if gate is None else silu(gate) * x, self.weight, self.bias)


# Each layer keeps its own from step to step, empty in between, since the compiler knows a `forward` by its identity.
_linears: weakref.WeakKeyDictionary[nn.Module, _PreparedLinear] = weakref.WeakKeyDictionary()


def extra_bytes(model: Any, dtype: torch.dtype) -> int:
    matrices = [_matrix(layer) for layer in _layers_to_copy(model, dtype)]
    experts = [wrapper.get_param() for wrapper in _adapted_experts(model)]
    return dtype.itemsize * sum(weight.numel() for weight in matrices + experts)


@contextlib.contextmanager
def prepared(model: Any, dtype: torch.dtype, may_pack: bool = True) -> Iterator[None]:
    """Within this, passes without gradients use the copies. The compiler cannot take oneDNN's packed ones."""
    with contextlib.ExitStack() as restorations:

        def replace(attributes: dict[str, Any], name: str, value: Any) -> None:
            if name in attributes:
                restorations.callback(attributes.__setitem__, name, attributes[name])
            else:
                restorations.callback(attributes.pop, name, None)
            attributes[name] = value

        with torch.no_grad():
            for layer in _layers_to_copy(model, dtype):
                linear = _linears.setdefault(layer, _PreparedLinear())
                restorations.callback(vars(linear).clear)
                linear.prepare(layer, dtype, may_pack)
                replace(vars(layer), "forward", linear)
            for wrapper in _adapted_experts(model):
                weight = _with_updates(wrapper.get_param(), wrapper, dtype)
                replace(wrapper.get_base_layer()._parameters, wrapper.parameter_name, weight)
                replace(vars(wrapper), "forward", wrapper.base_layer)
        yield


def _layers_to_copy(model: Any, dtype: torch.dtype) -> list[Any]:
    """The towers run once for a prompt, so only the language model's layers are worth it."""
    modules = list(nn.ModuleList([families.decoder(model), model.get_output_embeddings()]).modules())
    adapted = [module for module in modules if isinstance(module, lora.LoraLayer)]
    within_adapted = {inner for layer in adapted for inner in layer.modules() if inner is not layer}
    layers = []
    for module in modules:
        is_linear = fused_linear.is_plain_linear(module)
        is_mergeable = isinstance(module, lora.Linear) and fused_linear.is_plain_linear(module.base_layer)
        if module in within_adapted or not (is_linear or (is_mergeable and is_plain(module))):
            continue
        weight = _matrix(module)
        gains_by_layout = weight.is_cpu and dtype == torch.float32
        if _active(module) or weight.dtype != dtype or gains_by_layout:
            layers.append(module)
    return layers


def _adapted_experts(model: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, lora.ParamWrapper) and _active(module)]


def _active(layer: Any) -> list[str]:
    return [name for name in getattr(layer, "active_adapters", ()) if name in layer.lora_A]


def _matrix(layer: Any) -> Tensor:
    return getattr(layer, "base_layer", layer).weight


def _packed_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not x.numel():  # as for an expert that no token chose. Only oneDNN reads a packed weight, and it needs a row.
        return x.new_empty(*x.shape[:-1], weight.shape[0])
    return fused_linear.onednn_product(x, weight, bias)


def _with_updates(weight: Tensor, layer: Any, dtype: torch.dtype) -> Tensor:
    if not _active(layer):
        return weight.to(dtype)
    total = weight.float()
    for name in _active(layer):
        total = total + layer.get_delta_weight(name)
    return total if dtype == torch.float32 else _dithered_to_bfloat16(total)


def _dithered_to_bfloat16(exact: Tensor) -> Tensor:
    """Round up or down in proportion to the distance, by a fixed pattern. A value that bfloat16 holds stays as it is.

    Rounding to the nearest would drop every update below half a step, as most are early in a run.
    """
    rows, columns = (torch.arange(size, dtype=torch.int32, device=exact.device) for size in exact.shape[-2:])
    noise = (rows[:, None] * _DITHER_STEPS[0] + columns * _DITHER_STEPS[1]) & 0xFFFF
    upper_bits = (exact.view(torch.int32) + noise) & ~0xFFFF  # bfloat16 is the upper half of a float32
    return upper_bits.view(torch.float32).bfloat16()
