"""The config of `sample`. It may be one that also trains, by any method, so only a part of it is read."""

from collections.abc import Sequence

from forktune.data.errors import InputError
from forktune.engine.config import rules
from forktune.engine.config.loading import RawConfig, is_under
from forktune.engine.config.schema import EPISODE_LIMITS, SERVER_SETTINGS, Config, SampleConfig

_WHOLE_KEYS = ("seed", "rewards", "tools", "environment")
_READS = {
    "model": (
        "name", "dtype", "quantize", "chat_template", "chat_template_kwargs", "processor", "revision",
        "trust_remote_code", "response_template",
    ),
    "data": (
        "train", "eval", "columns", "prompt", "system", "map", "ignore", "group_by", "max_pixels", "video",
        "media_root", "max_length", "on_bad_row",
    ),
    "rollout": (
        "max_new_tokens", "temperature", "samples_per_prompt", "stop", "compile", *SERVER_SETTINGS, *EPISODE_LIMITS,
    ),
    "train": ("micro_batch_tokens", "layout", "shard", "encoder_cache_gb"),
}  # fmt: skip


def load_for_sampling(given: RawConfig, overrides: Sequence[str]) -> SampleConfig:
    config = given.overridden(overrides).completed(_reduced)
    keys = [*_WHOLE_KEYS, *(f"{section}.{name}" for section, names in _READS.items() for name in names)]
    for override in overrides:
        key, _, _ = override.partition("=")
        if key not in _READS and not is_under(key, keys):
            raise InputError(f"override: {key}: sample would ignore it. It reads {', '.join(keys)}.")
    return config


def _reduced(given: Config, name: str) -> SampleConfig:
    whole = rules.with_defaults(given, name).model_dump()  # an online method keeps its own defaults for `rollout`
    tree = {section: {key: whole[section][key] for key in keys} for section, keys in _READS.items()}
    tree["data"]["columns"].pop("label", None)
    if not isinstance(given.data.eval, float):  # a fraction says which prompts are not to be sampled
        tree["data"]["eval"] = None
    config = SampleConfig.model_validate(tree | {key: whole[key] for key in _WHOLE_KEYS})
    rules.check_for_sampling(config)
    return config
