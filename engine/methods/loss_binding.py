"""A registered or user-written preference loss, bound to its keywords. Its signature says what must be computed."""

import inspect
from typing import Any

from torch import Tensor

from forktune import losses
from forktune.data.errors import InputError, nearest
from forktune.engine.config import Config, plugins

_PAIR_INPUTS = {"policy_chosen", "policy_rejected", "ref_chosen", "ref_rejected", "chosen_lengths", "rejected_lengths"}
_METHOD_INPUTS = {"mdpo": {"policy_corrupted", "ref_corrupted"}, "modpo": {"margin_chosen", "margin_rejected"}}


class BoundLoss:
    def __init__(self, config: Config) -> None:
        self.name = config.loss.name or config.method
        self.function = _find(self.name)
        self.keywords = config.loss.keywords
        parameters = inspect.signature(self.function).parameters
        own = _METHOD_INPUTS.get(config.method, set())
        self.inputs = parameters.keys() & (_PAIR_INPUTS | own)
        named = {name: p for name, p in parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        if own and not self.inputs & own:
            raise InputError(f"The loss {self.name} takes neither {' nor '.join(sorted(own))}. Use method dpo for it.")
        for keyword in self.keywords.keys() - (named.keys() - self.inputs):
            hint = nearest(keyword, {*named, "name", "sft_weight"} - self.inputs)
            raise InputError(f"loss.{keyword}: the loss {self.name} has no such keyword. {hint}")
        for name, parameter in named.items():
            if parameter.default is parameter.empty and name not in self.inputs | self.keywords.keys():
                fix = [f"Use method {method}." for method, inputs in _METHOD_INPUTS.items() if name in inputs]
                raise InputError(f"The loss {self.name} needs {name}. {fix[0] if fix else f'Set loss.{name}.'}")

    @property
    def needs_reference(self) -> bool:
        return any(name.startswith("ref_") for name in self.inputs)

    def __call__(self, available: dict[str, Tensor]) -> Any:
        keywords, pairs = dict(self.keywords), available["policy_chosen"]
        if "weights" in keywords and "margin_chosen" in available:
            keywords["weights"] = pairs.new_tensor(keywords["weights"])
        try:
            result = self.function(**{name: available[name] for name in self.inputs}, **keywords)
        except (ValueError, TypeError) as error:
            raise InputError(f"The loss {self.name} raised {plugins.describe(error)}") from error
        if type(result) is tuple and len(result) == 3:
            result = losses.PreferenceLoss(*result)
        fields = [getattr(result, name, None) for name in losses.PreferenceLoss._fields]
        if not all(isinstance(value, Tensor) and value.shape == pairs.shape for value in fields):
            raise InputError(
                f"The loss {self.name} must return losses.PreferenceLoss(losses, chosen_rewards, rejected_rewards), "
                "each with one value per pair. Leave the averaging to the engine."
            )
        return result


def _find(name: str) -> Any:
    file, _, name = name.rpartition(":")
    if not file:
        return losses.get(name)
    module = plugins.load_module(file)
    if name in losses.names() and losses.get(name).__module__ == module.__name__:
        return losses.get(name)
    if not callable(function := getattr(module, name, None)):
        raise InputError(f"{file} has no loss named {name}.")
    return function
