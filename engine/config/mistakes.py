"""pydantic's validation errors, as one sentence for each key."""

import importlib
import typing
from typing import Any

import pydantic

from forktune.data.errors import nearest
from forktune.engine.config import reward_schema, schema
from forktune.engine.config.method_specs import METHODS, methods_that_read, unread_keys
from forktune.engine.config.section import Section
from forktune.loss_keywords import KEYWORDS

_REWARD_LISTS = ("rewards", "eval_rewards")
_WHOLE_STEP = ", which counts all the rows of a step, over all devices"
# Other trainers' options: our key for each, and what else to know of it.
_OTHER_NAMES = {
    "lr": ("train.learning_rate", ""),
    "gradient_accumulation_steps": ("train.batch_size", _WHOLE_STEP),
    "per_device_train_batch_size": ("train.batch_size", _WHOLE_STEP),
    "num_train_epochs": ("train.epochs", ""),
    "max_steps": ("train.steps", ""),
    "warmup_ratio": ("train.warmup_steps", ", which may be a fraction"),
    "lr_scheduler_type": ("train.schedule", ""),
    "report_to": ("train.log_with", ", which is a list"),
    "max_seq_length": ("data.max_length", ""),
    "num_generations": ("rollout.samples_per_prompt", ""),
    "max_completion_length": ("rollout.max_new_tokens", ""),
    "load_in_4bit": ("model.quantize", " to 4bit, with model.lora: {}"),
    "load_in_8bit": ("model.quantize", " to 8bit, with model.lora: {}"),
    "lora_r": ("model.lora.r", ""),
    "lora_alpha": ("model.lora.alpha", ""),
    "lora_dropout": ("model.lora.dropout", ""),
}
_SAMPLING_FILTERS = ("top_p", "top_k", "min_p", "repetition_penalty")


def explain(error: pydantic.ValidationError, tree: dict[str, Any]) -> dict[str, str]:
    """Return the problem with each dotted key of the user's `tree`."""
    expectations: dict[str, list[str]] = {}  # pydantic has an error for each branch of a union
    mistakes = {}
    for item in error.errors():
        location = item["loc"]
        path = _users_path(location, tree)
        key = ".".join(path)
        if item["type"] == "missing":
            missing = ".".join([*path, str(location[-1])])
            mistakes["model.name" if missing == "model" else missing] = "this key is required."
        elif item["type"] == "extra_forbidden":
            mistakes[key] = f"there is no such key. {_suggestion(path, location, tree)}"
        elif (
            key == "method"
            and (loss := str(item["input"]).lower()) in importlib.import_module("forktune.losses").names()
        ):
            mistakes[key] = f"{loss} is one of dpo's losses. Set method: dpo and loss.name: {loss}."
        elif location[-1] == "[key]":
            mistakes[key] = f"there is no such column role. {nearest(path[-1], typing.get_args(schema.Role))}"
        elif item["type"].startswith("union_tag") and location[0] in _REWARD_LISTS:
            mistakes[key] = f"a reward needs a type: {', '.join(reward_schema.reward_types())}."
        else:
            expectations.setdefault(key, []).append(_expectation(item["type"], item["msg"]))
            expected = " or ".join(dict.fromkeys(expectations[key]))
            mistakes[key] = f"expected {expected}, but found {item['input']!r:.60}."
    return mistakes


def known_keys(annotation: Any = schema.Config, prefix: str = "") -> list[str]:
    """Return the dotted keys under a type, without list indices."""
    keys = []
    if isinstance(annotation, type) and issubclass(annotation, Section):
        for name, field in annotation.model_fields.items():
            keys += [prefix + name, *known_keys(field.annotation, f"{prefix}{name}.")]
    else:
        for argument in typing.get_args(annotation):
            keys += known_keys(argument, prefix)
    return list(dict.fromkeys(keys))


def _users_path(location: tuple[Any, ...], tree: Any) -> list[str]:
    """Keep the parts of pydantic's location that are the user's keys, and not the names of a union's branches."""
    path = []
    for part in location:
        if (isinstance(tree, dict) and part in tree) or (isinstance(tree, list) and isinstance(part, int)):
            path.append(str(part))
            tree = tree[part]
    return path


def _expectation(error_type: str, message: str) -> str:
    if error_type == "model_type":
        return "a section of keys and values"
    if error_type.startswith("union_tag"):
        return "a path or a section of keys"
    return message.removeprefix("Input should be ")


def _suggestion(path: list[str], location: tuple[Any, ...], tree: dict[str, Any]) -> str:
    *sections, unknown = path
    if path[0] in _REWARD_LISTS:
        reward_type = location[2]  # ("rewards", index, type, key)
        return nearest(unknown, reward_schema.reward_types()[reward_type].model_fields)
    if len(path) > 2 and path[0] == "data" and path[1] in ("train", "eval"):
        close = nearest(unknown, [*schema.DataSource.model_fields, *schema.Templates.model_fields])
        if close.startswith("Did you mean"):
            return close
    if unknown in _SAMPLING_FILTERS:
        return "It would make the samples differ from the distribution that is trained. Remove it."
    method = str(tree.get("method", schema.Config.model_fields["method"].default)).lower()
    keys = [*known_keys(), *(f"loss.{keyword}" for keyword in KEYWORDS)]
    if unknown == "beta" and method in METHODS and METHODS[method].samples_responses:
        return "Set kl.coef in its place."
    if unknown in _OTHER_NAMES:
        ours, more = _OTHER_NAMES[unknown]
        return _if_unread([ours], method) or f"In its place, set {ours}{more}."
    named_alike = [key for key in keys if f".{key}".endswith(f".{unknown}")]
    elsewhere = [key for key in named_alike if key.rpartition(".")[0] not in _REWARD_LISTS]
    if elsewhere:
        read = [key for key in elsewhere if not _if_unread([key], method)]
        return _if_unread(elsewhere, method) or f"Did you mean {' or '.join(read)}?"
    siblings = [key.split(".")[-1] for key in keys if key.split(".")[:-1] == sections]
    return nearest(unknown, siblings)


def _if_unread(keys: list[str], method: str) -> str:
    """Return what to say where the method would refuse each of the keys that could be suggested, or else nothing."""
    unread = unread_keys(method) if method in METHODS else []
    reasons = [next((one for one in unread if f"{key}.".startswith(f"{one}.")), None) for key in keys]
    if not all(reasons):
        return ""
    readers = methods_that_read(str(reasons[0])) + ["`forktune sample`"] * (reasons[0] == "rollout")
    return f"Ours is {keys[0]}, which is for {', '.join(readers)}. To train with {method}, remove it."
