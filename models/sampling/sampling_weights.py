"""Copies of the weights for decoding, made once for a step's samples. The model's own weights are never changed."""

import contextlib
from collections.abc import Iterator
from types import MethodType
from typing import Any

import torch
from peft.tuners import lora
from torch import nn

from forktune.models.sampling import prepared_linear
from forktune.models.sampling.prepared_block import PreparedBlock, can_prepare_block, matrices
from forktune.models.sampling.prepared_linear import PreparedLinear, active_adapters, base_of


class SamplingWeights:
    """`make` them, and then passes without gradients use them within `in_use`."""

    def __init__(self, root: nn.Module, dtype: torch.dtype, whole_blocks: bool) -> None:
        """`whole_blocks` is only for passes with our own attention functions."""
        self._dtype = dtype
        modules: list[Any] = list(root.modules())
        self._blocks = [module for module in modules if whole_blocks and can_prepare_block(module)]
        wholes = [*self._blocks, *(module for module in modules if isinstance(module, lora.LoraLayer))]
        parts = {inner for whole in wholes for inner in whole.modules() if inner is not whole}
        self._layers = [module for module in modules if module not in parts and self._is_worth_copying(module)]
        self._experts = [one for one in modules if isinstance(one, lora.ParamWrapper) and active_adapters(one)]
        self._replacements: list[tuple[dict[str, Any], str, Any]] = []

    @property
    def bytes(self) -> int:
        layers = list(self._layers)
        for block in self._blocks:
            layers += [one for own in matrices(block) for one in own if len(own) > 1 or self._is_worth_copying(one)]
        weights = [base_of(layer).weight for layer in layers] + [wrapper.get_param() for wrapper in self._experts]
        return self._dtype.itemsize * sum(weight.numel() for weight in weights)

    @torch.no_grad()
    def make(self, may_pack: bool = True) -> None:
        """The compiler cannot take oneDNN's packed matrices."""
        dtype, add = self._dtype, self._replacements.append
        prepared: dict[nn.Module, Any] = {block: PreparedBlock(block, dtype, may_pack) for block in self._blocks}
        prepared |= {layer: PreparedLinear([layer], dtype, may_pack) for layer in self._layers}
        for module, copy in prepared.items():
            add((vars(module), "prepared", copy))
            add((vars(module), "forward", MethodType(_by_its_copy, module)))
        for wrapper in self._experts:
            weight = prepared_linear.with_updates(wrapper.get_param(), wrapper, dtype)
            add((wrapper.get_base_layer()._parameters, wrapper.parameter_name, weight))
            add((vars(wrapper), "forward", wrapper.base_layer))

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with contextlib.ExitStack() as restorations:
            for attributes, name, value in self._replacements:
                if name in attributes:
                    restorations.callback(attributes.__setitem__, name, attributes[name])
                else:
                    restorations.callback(attributes.pop, name, None)
                attributes[name] = value
            yield

    def _is_worth_copying(self, layer: nn.Module) -> bool:
        return prepared_linear.can_prepare(layer) and prepared_linear.is_changed_by_preparing(layer, self._dtype)


def _by_its_copy(module: Any, *arguments: Any, **named: Any) -> Any:
    """The compiler knows a `forward` by its identity, so a copy in its place would mean a new graph for each step."""
    return module.prepared(*arguments, **named)
