"""Finding a config's preference loss, and reading from its signature what the engine must compute for it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from forktune import losses
from forktune.data.errors import InputError, nearest
from forktune.engine.config import Config
from forktune.engine.config.method_specs import METHODS
from forktune.engine.config.plugins import FunctionName, Plugins

_PAIR_INPUTS = {"policy_chosen", "policy_rejected", "ref_chosen", "ref_rejected", "chosen_lengths", "rejected_lengths"}


@dataclass(frozen=True)
class PairLoss:
    name: str
    function: Callable[..., Any]  # such as losses.dpo
    inputs: set[str]  # the tensors that it declares
    keywords: dict[str, Any]  # from the config

    @property
    def needs_reference(self) -> bool:
        return any(name.startswith("ref_") for name in self.inputs)


def bind_loss(name: str, config: Config, plugins: Plugins) -> PairLoss:
    function = _find(FunctionName.parse(name), plugins)
    parameters = {
        parameter.name: parameter
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }
    method_inputs = set(config.spec.loss_inputs)
    inputs = parameters.keys() & (_PAIR_INPUTS | method_inputs)
    keywords = config.loss.keywords

    if method_inputs and not inputs & method_inputs:
        raise InputError(f"The loss {name} takes neither {' nor '.join(sorted(method_inputs))}. Use method dpo for it.")
    accepted_keywords = parameters.keys() - inputs
    for keyword in keywords:
        if keyword not in accepted_keywords:
            hint = nearest(keyword, {*accepted_keywords, "name", "sft_weight"})
            raise InputError(f"loss.{keyword}: the loss {name} has no such keyword. {hint}")
    for parameter in parameters.values():
        is_given = parameter.name in inputs or parameter.name in keywords
        if parameter.default is parameter.empty and not is_given:
            raise InputError(f"The loss {name} needs {parameter.name}. {_how_to_give(parameter.name)}")
    return PairLoss(name, function, inputs, keywords)


def _find(loss: FunctionName, plugins: Plugins) -> Callable[..., Any]:
    if not loss.file:
        return losses.get(loss.name)
    module = plugins.module(loss)
    # The file may have registered its function under another name than the function's own.
    if loss.name in losses.names() and losses.get(loss.name).__module__ == module.__name__:
        return losses.get(loss.name)
    return plugins.function(loss)


def _how_to_give(parameter: str) -> str:
    for method, spec in METHODS.items():
        if parameter in spec.loss_inputs:
            return f"Use method {method}."
    return f"Set loss.{parameter}."
