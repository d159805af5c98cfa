"""Rules that span several keys, and the defaults that depend on the method."""

import sys
from pathlib import Path
from typing import Any

from forktune.data.errors import InputError, nearest
from forktune.engine.config.schema import Config, LossKeywords, Templates

_ROLLOUTS = ("ppo", "grpo")
_PAIRS = ("dpo", "mdpo", "modpo")
# Keys that only some methods read.
_READ_BY = {
    "loss": _PAIRS,
    "corruption": ("mdpo",),
    "rewards": ("modpo", *_ROLLOUTS),
    "rollout": _ROLLOUTS,
    "kl": _ROLLOUTS,
    "ppo": _ROLLOUTS,
    **{f"ppo.{key}": ("ppo",) for key in ("value_clip", "value_coef", "gamma", "lam")},
    **{f"ppo.{key}": ("ppo",) for key in ("scale_scores", "center_scores", "whiten_rewards")},
    "model.reference": (*_PAIRS, *_ROLLOUTS),
    "data.prefer_by": ("sft", "reward", *_PAIRS),
    "data.columns.corrupted_images": ("mdpo",),
    "data.columns.corrupted_audios": ("mdpo",),
    "train.eval_samples": ("sft", "reward", *_PAIRS),
}

# The built-in losses' keywords beside beta, so that a mistake shows before torch loads. A test checks them.
LOSS_KEYWORDS = {
    **dict.fromkeys(("apo_down", "apo_zero", "nca_pair", "orpo", "sppo_hard"), ()),
    **dict.fromkeys(("hinge", "ipo", "mdpo"), ("reference_free",)),
    **dict.fromkeys(("dpo", "exo_pair", "robust"), ("label_smoothing", "reference_free")),
    "discopop": ("discopop_tau", "reference_free"),
    "modpo": ("loss_type", "weights"),
    "simpo": ("label_smoothing", "simpo_gamma"),
}

# With LoRA, and with all of the language model's weights.
_LEARNING_RATES = {"sft": (2e-4, 2e-5), "reward": (1e-4, 1e-5)} | dict.fromkeys(_PAIRS, (5e-5, 1e-6))
_LEARNING_RATES |= dict.fromkeys(_ROLLOUTS, (5e-5, 3e-6))


class KeyMistake(Exception):
    """A wrong key or value. The loader adds the file and line."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


def unread_keys(method: str) -> list[str]:
    return [key for key, methods in _READ_BY.items() if method not in methods]


def check_rules(config: Config) -> None:
    given = config.model_dump(exclude_unset=True)
    for key in unread_keys(config.method):
        value: Any = given
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        if value not in (None, {}, []):
            readers = ", ".join(_READ_BY[key])
            raise KeyMistake(key, f"method {config.method} would ignore this; it is for {readers}. Remove it.")
    model, train = config.model, config.train
    if model.quantize and model.lora is None:
        raise KeyMistake("model.quantize", "quantised weights cannot be trained. Add model.lora: {}.")
    if model.quantize and train.shard:
        raise KeyMistake("train.shard", "quantised weights cannot be sharded. Remove this or model.quantize.")
    if not model.train_language_model and model.lora is not None:
        raise KeyMistake("model.lora", "this trains the language model, but model.train_language_model is false.")
    if not (model.train_language_model or model.train_encoder or model.train_projector or config.method == "reward"):
        raise KeyMistake("model.train_language_model", "nothing is left to train. Set model.train_projector=true.")
    if config.method == "grpo" and config.rollout.samples_per_prompt < 2:
        raise KeyMistake("rollout.samples_per_prompt", "grpo compares a prompt's samples, so it needs 2 or more.")
    if config.samples_responses and config.rollout.max_new_tokens >= (config.data.max_length or sys.maxsize):
        raise KeyMistake("data.max_length", "this must hold a prompt as well as rollout.max_new_tokens. Raise it.")
    for key, source in (("data.train", config.data.train), ("data.eval", config.data.eval)):
        if isinstance(source, Templates) and not config.samples_responses:
            raise KeyMistake(
                key, f"templates give prompts without answers, so they are for ppo and grpo, not {config.method}."
            )
        if isinstance(source, Templates) and any("{class}" not in template for template in source.templates):
            raise KeyMistake(f"{key}.templates", "each template must contain {class}.")
    _check_rewards(config)
    if config.method in _PAIRS:
        _check_loss(config)


def _check_function(key: str, reference: str) -> None:
    path, _, name = reference.rpartition(":")
    if not path or not name:
        raise KeyMistake(key, f'write this as file.py:function, not "{reference}".')


def _check_rewards(config: Config) -> None:
    labels = [reward.label for reward in config.rewards]
    for index, reward in enumerate(config.rewards):
        key = f"rewards.{index}"
        if reward.label in ("mean", "preference") or (reward.label and reward.label in labels[:index]):
            raise KeyMistake(f"{key}.label", f'"{reward.label}" is taken. Choose another label.')
        if reward.type == "column" and config.method != "modpo":
            raise KeyMistake(key, "a column reward cannot score new samples, so it is for modpo only.")
        if reward.type == "python":
            _check_function(f"{key}.function", reward.function)
            if reward.cache and config.method != "modpo":
                raise KeyMistake(f"{key}.cache", "only modpo's margins are cached. Remove it.")
        if reward.type == "clip" and reward.images is None:
            for name in ("class_column", "images_per_class"):
                if getattr(reward, name) != type(reward).model_fields[name].default:
                    raise KeyMistake(f"{key}.{name}", "this has no effect without images, the folder of classes.")


def _check_loss(config: Config) -> None:
    name, keywords = config.loss.name or config.method, config.loss.keywords
    if name in LOSS_KEYWORDS:
        if (own := name if name in _PAIRS else "dpo") != config.method:
            raise KeyMistake("loss.name", f"the loss {name} goes with method {own}, not {config.method}.")
        known = ("name", "sft_weight", "beta", *LOSS_KEYWORDS[name])
        for keyword in sorted(keywords.keys() - set(known)):
            raise KeyMistake(f"loss.{keyword}", f"the loss {name} has no such keyword. {nearest(keyword, known)}")
        LossKeywords.model_validate(keywords)
    elif ":" in name or name.endswith(".py"):
        _check_function("loss.name", name)
    elif name not in getattr(sys.modules.get("forktune.losses"), "names", list)():  # registered by the calling program
        raise KeyMistake(
            "loss.name", f"there is no loss named {name}. {nearest(name, LOSS_KEYWORDS)} Yours is file.py:name."
        )
    if config.method == "modpo":
        if "weights" not in keywords:
            raise KeyMistake(
                "loss.weights", "modpo needs this: a weight for the data's preference, then one for each reward."
            )
        if LossKeywords.model_validate({"weights": keywords["weights"]}).weights[0] <= 0:
            raise KeyMistake("loss.weights", "the first weight, that of the data's preference, must be greater than 0.")


def check_complete(config: Config, has_data: bool = False, has_eval: bool = False, more_rewards: int = 0) -> None:
    """Check what a Python caller may supply in place of the config, and so cannot be checked on loading it."""
    if config.data.train is None and not has_data:
        raise InputError("data.train is missing. Set it to a file, a folder, a hub id or demo:<name>.")
    if config.train.eval_every and config.data.eval is None and not has_eval:
        raise InputError("train.eval_every: there is no held-out data. Set data.eval, for example to 0.05.")
    rewards = len(config.rewards) + more_rewards
    if config.samples_responses and not rewards:
        raise InputError(f"rewards: method {config.method} needs at least one, such as [{{type: length}}].")
    if more_rewards and config.method not in _READ_BY["rewards"]:
        raise InputError(f"rewards: method {config.method} would ignore them; they are for modpo, ppo and grpo.")
    if config.method == "modpo" and (weights := len(config.loss.keywords["weights"])) != rewards + 1:
        raise InputError(
            f"loss.weights has {weights} value(s), but with {rewards} reward(s) it needs {rewards + 1}: "
            "the first for the data's preference, then one for each reward."
        )
    for path in plugin_files(config):
        if not path.is_file():
            raise InputError(f"{path} was not found in {Path.cwd()}. Paths in a config are relative to that folder.")


def plugin_files(config: Config) -> list[Path]:
    functions = [config.loss.name or "", *(reward.function for reward in config.rewards if reward.type == "python")]
    return [Path(file).expanduser() for function in functions if (file := function.rpartition(":")[0])]


def resolved(config: Config, name: str) -> Config:
    """Fill in the defaults that depend on other keys."""
    updates: dict[str, Any] = {"output_dir": config.output_dir or f"runs/{name}"}
    if config.method in _PAIRS and config.loss.name is None:
        updates["loss"] = config.loss.model_copy(update={"name": config.method})
    if config.method == "grpo" and "samples_per_prompt" not in config.rollout.model_fields_set:
        updates["rollout"] = config.rollout.model_copy(update={"samples_per_prompt": 8})
    if config.train.learning_rate == "auto":
        model = config.model
        all_weights = model.train_encoder or (model.train_language_model and model.lora is None)
        rate = _LEARNING_RATES[config.method][all_weights and model.lora is None]
        updates["train"] = config.train.model_copy(update={"learning_rate": rate})
    return config.model_copy(update=updates)
