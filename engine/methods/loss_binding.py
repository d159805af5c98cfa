"""Finding a config's loss, and reading from its signature what the engine must compute for it."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from forktune import losses
from forktune.data.errors import InputError, nearest
from forktune.engine.config import Config
from forktune.engine.config.key_checks import KeyMistake
from forktune.engine.config.method_specs import METHODS
from forktune.engine.config.plugins import FunctionName, Plugins, failure
from forktune.engine.config.rules import check_keyword
from forktune.loss_keywords import KEYWORDS, POLICY_LOSSES

_PAIR_INPUTS = {"policy_chosen", "policy_rejected", "ref_chosen", "ref_rejected", "chosen_lengths", "rejected_lengths"}


@dataclass(frozen=True)
class BoundLoss:
    name: str
    function: Callable[..., Any]  # such as losses.dpo
    inputs: set[str]  # the tensors that it declares
    keywords: dict[str, Any]  # from the config

    @property
    def needs_reference(self) -> bool:
        return any(name.partition("_")[0] == "ref" for name in self.inputs)

    def __call__(self, tensors: dict[str, Tensor], result_type: type[Any], **keywords: Any) -> Any:
        """Call the function with the tensors that it declares. It may be the user's, so its result is checked.

        The first of `tensors` has the shape that each field of the result must have.
        """
        result = self._call(tensors, keywords)
        if type(result) is tuple and len(result) == len(result_type._fields):
            result = result_type(*result)
        shape = next(iter(tensors.values())).shape
        fields = [getattr(result, name, None) for name in result_type._fields]
        if not all(isinstance(value, Tensor) and value.shape == shape for value in fields):
            unit = "pair" if result_type is losses.PreferenceLoss else "answer"
            raise InputError(
                f"The loss {self.name} must return losses.{result_type.__name__}({', '.join(result_type._fields)}), "
                f"each with one value per {unit}. Leave the averaging to the engine."
            )
        return result

    def for_tokens(self, tensors: dict[str, Tensor]) -> losses.PolicyLoss:
        """The same, for a policy loss, which may also return its losses alone."""
        result = self._call(tensors, {})
        token_losses = getattr(result, "losses", result)
        is_clipped = getattr(result, "is_clipped", None)
        mask = tensors["mask"]
        fields = [token_losses] if is_clipped is None else [token_losses, is_clipped]
        if not all(isinstance(value, Tensor) and value.shape == mask.shape for value in fields):
            raise InputError(
                f"The loss {self.name} must return losses.PolicyLoss(losses), with one value per token, in the shape "
                "of logprobs. Leave the averaging to the engine, which has ppo.average."
            )
        if not token_losses.requires_grad:
            raise InputError(f"The loss {self.name} has no gradient. Compute it from logprobs, without detaching them.")
        return losses.PolicyLoss(token_losses, is_clipped)

    def for_logits(self, student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
        """The same, for a divergence: from [N, V] each to [N]."""
        result = self._call({"student_logits": student_logits[None], "teacher_logits": teacher_logits[None]}, {})
        token_losses = getattr(result, "losses", result)
        if not (isinstance(token_losses, Tensor) and token_losses.shape == (1, len(student_logits))):
            raise InputError(
                f"The loss {self.name} must return losses.DivergenceLoss(losses), with one value per token: [B, T] "
                "for logits of [B, T, V]. Leave the averaging to the engine."
            )
        return token_losses[0]

    def _call(self, tensors: dict[str, Tensor], keywords: dict[str, Any]) -> Any:
        arguments = {name: tensors[name] for name in self.inputs} | self.keywords | keywords
        try:
            return self.function(**arguments)
        except (ValueError, TypeError, SystemExit) as error:
            raise failure(f"The loss {self.name} raised", error) from error


def bind_loss(name: str, config: Config, plugins: Plugins) -> BoundLoss:
    function = _find(FunctionName.parse(name), plugins, config.method)
    parameters = {
        parameter.name: parameter
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }
    method_inputs = set(config.spec.loss_inputs)
    inputs = parameters.keys() & (method_inputs | (_PAIR_INPUTS if config.spec.loss_kind == "pair" else set()))
    keywords = config.loss.keywords

    if config.spec.loss_kind == "policy":
        if "logprobs" not in inputs:
            raise InputError(f"The loss {name} must take logprobs, as losses.clipped does, for method {config.method}.")
        for keyword in keywords if name in POLICY_LOSSES else ():
            fix = "Set ppo.clip and ppo.clip_high for its clips, and kl.coef for a KL term."
            raise InputError(f"loss.{keyword}: the loss {name} takes no keywords here. {fix}")
        keywords = _clips(name, config, parameters.keys() - keywords.keys()) | keywords
    elif config.spec.loss_kind == "divergence":
        if inputs != method_inputs:
            raise InputError(f"The loss {name} must take student_logits and teacher_logits, as losses.reverse_kl does.")
        if name == "jsd" and isinstance(keywords.get("beta"), int | float) and not 0 < keywords["beta"] < 1:
            raise InputError("loss.beta: jsd needs it between 0 and 1. TRL's 0 is forward_kl, and its 1 reverse_kl.")
    elif method_inputs and not inputs & method_inputs:
        raise InputError(f"The loss {name} takes neither {' nor '.join(sorted(method_inputs))}. Use method dpo for it.")
    accepted_keywords = parameters.keys() - inputs
    for keyword in keywords:
        if keyword not in accepted_keywords:
            hint = nearest(keyword, {*accepted_keywords, "name", "sft_weight"})
            raise InputError(f"loss.{keyword}: the loss {name} has no such keyword. {hint}")
        if keyword in KEYWORDS and _is_built_in(function):
            try:
                check_keyword(keyword, keywords[keyword])
            except KeyMistake as mistake:
                raise InputError(f"{mistake.key}: {mistake}") from None
    for parameter in parameters.values():
        is_given = parameter.name in inputs or parameter.name in keywords
        if parameter.default is parameter.empty and not is_given:
            raise InputError(f"The loss {name} needs {parameter.name}. {_how_to_give(parameter.name)}")
    return BoundLoss(name, function, inputs, keywords)


def _clips(loss: str, config: Config, declared: Collection[str]) -> dict[str, float]:
    """Return the clips that the loss takes from the `ppo` section, and refuse one that was set and would be ignored."""
    settings = config.ppo
    clips = {"clip": settings.clip, "clip_high": settings.clip_high or settings.clip}
    taken = {name: value for name, value in clips.items() if name in declared}
    stands_for_upper_clip = settings.clip_high is None and "clip_high" in taken
    for name in clips.keys() - taken.keys():
        if config.is_changed(f"ppo.{name}") and not stands_for_upper_clip:
            raise InputError(f"ppo.{name}: the loss {loss} would ignore this. Remove it.")
    return taken


def _find(loss: FunctionName, plugins: Plugins, method: str) -> Callable[..., Any]:
    kind = METHODS[method].loss_kind
    if not loss.file:
        return _registered(loss.name, method)
    module = plugins.module(loss)
    # The file may have registered its function under another name than the function's own.
    if loss.name in losses.names(kind) and losses.get(loss.name, kind).__module__ == module.__name__:
        return losses.get(loss.name, kind)
    return plugins.function(loss)


def _registered(name: str, method: str) -> Callable[..., Any]:
    spec = METHODS[method]
    if any(name in losses.names(other.loss_kind) for other in METHODS.values()) and _is_built_in(losses.get(name)):
        home = next((other for other in METHODS if METHODS[other].loss == name), "dpo")
        home = "distill" if name in losses.names("divergence") else home
        if METHODS[home].loss_inputs != spec.loss_inputs:
            goes_with = "an online method, such as dapo" if name in POLICY_LOSSES else f"method {home}"
            raise InputError(f"loss.name: the loss {name} goes with {goes_with}, not {method}.")
    if name not in losses.names(spec.loss_kind):
        hint = nearest(name, losses.names(spec.loss_kind))
        raise InputError(f"loss.name: there is no loss named {name}. {hint} For your own, write file.py:name.")
    return losses.get(name)


def _is_built_in(function: Callable[..., Any]) -> bool:
    return getattr(function, "__module__", "").startswith("forktune.losses.")


def _how_to_give(parameter: str) -> str:
    for method, spec in METHODS.items():
        if parameter in spec.loss_inputs:
            return f"Use method {method}."
    return f"Set loss.{parameter}."


def needs_reference(config: Config, loss: BoundLoss | None) -> bool:
    return config.has_kl_term or (config.spec.accepts_reference and (loss is None or loss.needs_reference))
