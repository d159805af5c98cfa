"""The models that are to be scored on the same rows, and the one config by which that is done. It needs no torch."""

from collections.abc import Sequence
from typing import NamedTuple

from forktune.data.errors import InputError
from forktune.engine.config import Config, schema
from forktune.engine.config.loading import RawConfig, is_under
from forktune.engine.config.rules import check_plugins_exist
from forktune.engine.metrics.definitions import scale_of
from forktune.engine.store.opening import (
    MODEL_KEYS,
    SERVER_KEYS,
    make_ready,
    open_any,
    refuse_unread,
    require_episode_code,
    require_reward_code,
)
from forktune.engine.store.saved_step import SavedStep, absolute_model_name, step_at

_OF_EACH_MODEL = ("model.dtype", "model.quantize", *SERVER_KEYS)
_OF_ANSWERS = ("train.eval_max_new_tokens", "train.eval_temperature")  # a run without eval_rewards would refuse them
_READS = (
    "seed", "data", "eval_rewards", "tools", "environment", "rollout.stop",
    *(f"rollout.{key}" for key in schema.EPISODE_LIMITS),
    "train.batch_size", "train.micro_batch_tokens", "train.layout", "train.shard", "train.sequence_parallel",
    *_OF_ANSWERS, *_OF_EACH_MODEL,
)  # fmt: skip


class ComparedModel(NamedTuple):
    name: str
    saved: SavedStep | None
    config: Config  # its own
    is_start: bool = False  # it is the starting model of `saved`, and takes that run's template and processor


def open_entrants(
    names: Sequence[str], overrides: Sequence[str], trusts_code: bool
) -> tuple[list[ComparedModel], Config]:
    """The data, the rewards and any episodes are those of the first run among them, with the overrides."""
    if len(set(names)) < len(names):
        raise InputError("One model is named twice. Name each once.")
    runs = [name for name in names if step_at(name) is not None]
    refuse_unread(overrides, [*_READS, *(MODEL_KEYS if len(runs) < len(names) else ())])

    def under(keys: Sequence[str]) -> list[str]:
        return [override for override in overrides if is_under(override.partition("=")[0], keys)]

    leader = (runs or names)[0]
    entrants = {}
    for name in names:
        own = under(_READS if name == leader else _OF_EACH_MODEL) + ([] if name in runs else under(MODEL_KEYS))
        own = [override for override in own if override not in under(_OF_ANSWERS)]
        entrants[name] = ComparedModel(name, *open_any(name, own, _READS))
    _, saved, config, _ = entrants[leader]
    if config.data.eval is None or (isinstance(config.data.eval, float) and (not runs or config.data.train is None)):
        raise InputError("There are no held-out rows to score. Give them with data.eval=FILE.")
    require_episode_code(saved, overrides)
    require_reward_code(None if config.eval_rewards else saved, overrides, "eval_rewards")
    shared = _for_any_model(config, under(_OF_ANSWERS))
    check_plugins_exist(shared)

    for name, saved, own_config, _ in list(entrants.values()):
        not_run = ["loss", "teacher", *(["rewards"] if config.eval_rewards else []), *overrides]
        make_ready(saved, own_config, trusts_code, not_run if name == leader else None)
    for name in names if not under(MODEL_KEYS) else ():
        began_with = (entrants[run] for run in runs if entrants[run].config.model.name == absolute_model_name(name))
        if name not in runs and (run := next(began_with, None)):
            as_named = run.config.updated("model", quantize=entrants[name].config.model.quantize)
            entrants[name] = ComparedModel(name, run.saved, as_named, is_start=True)
    return list(entrants.values()), shared


def _for_any_model(config: Config, overrides: list[str]) -> Config:
    """Its answers are scored by `eval_rewards`, or else by the rewards that it trained on."""
    rewards = config.eval_rewards or [one for one in config.rewards if one.type not in ("column", "overlong")]
    rewards = [reward.model_copy(update={"scale": scale_of(reward, config)}) for reward in rewards]
    config = config.updated("train", eval_max_new_tokens=config.eval_answer_tokens)
    train = RawConfig.read({"model": {"name": "any"}}).overridden(overrides).completed(lambda given, _: given.train)
    config = config.updated("train", **train.model_dump(exclude_unset=True))
    return config.model_copy(update={"rewards": [], "eval_rewards": rewards, "loss": schema.Loss()})
