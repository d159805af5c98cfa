"""Keys that the method reads, but that have no effect beside the config's other keys."""

from collections.abc import Iterator

from forktune.engine.config.schema import Config
from forktune.loss_keywords import POLICY_LOSSES

_REFERENCE_FREE_LOSSES = ("simpo", "orpo")
_KEYS_OF_LATER_UPDATES = ("ppo.clip", "ppo.clip_high", "ppo.value_clip", "ppo.stop_kl")


def idle_keys(config: Config) -> dict[str, str]:
    """Return each such key that is not at its default, with the reason and the fix. A later reason wins."""
    return {key: problem for key, problem in _candidates(config) if config.is_changed(key)}


def _candidates(config: Config) -> Iterator[tuple[str, str]]:
    if config.train.steps is not None:
        yield "train.epochs", "train.steps is the run's length, so this would be ignored. Remove one of them."
    if config.train.optimizer == "sgd":
        yield "train.adam_betas", f"the optimizer {config.train.optimizer} would ignore this. Remove it."
    if "crop" not in (config.corruption.image, config.corruption.audio, config.corruption.video):
        yield "corruption.crop_range", "nothing is cropped, so this would be ignored. Remove it."
    if not config.eval_rewards:
        for key in ("train.eval_max_new_tokens", "train.eval_temperature"):
            yield key, "this is for the answers that eval_rewards score, and there are none. Remove it."
    if config.loss.name in _REFERENCE_FREE_LOSSES:
        yield "model.reference", f"the loss {config.loss.name} uses no reference model. Remove it."
    if config.spec.samples_responses:
        yield from _of_online_methods(config)
    if config.method == "distill":
        yield "rollout.mask_truncated", "distill learns from truncated responses too. Remove it."
        if config.spec.samples_responses:
            yield "data.train_on", "the student samples its answers. Remove this, or set teacher.answers=given."
        else:
            for name in type(config.rollout).model_fields:
                yield f"rollout.{name}", "with teacher.answers=given, nothing is sampled. Remove one of them."


def _of_online_methods(config: Config) -> Iterator[tuple[str, str]]:
    is_built_in = config.loss.name in POLICY_LOSSES  # the user's own loss may read the reference and the ratio
    if config.rollout.server is None:
        yield "rollout.max_sampler_gap", "this limit is for a server, and there is no rollout.server. Remove it."
        yield "rollout.lag", "only a server can sample while a step trains. Set rollout.server, or remove this."
    if config.rollout.refill and not config.ppo.drop_tied_groups:
        yield "rollout.refill", "this replaces the groups that ppo.drop_tied_groups drops, and none are. Remove it."
    if config.kl.target is None:
        yield "kl.horizon", "the KL coefficient is fixed unless you set kl.target. Set it, or remove this."
    if config.kl.coef == 0:
        for key in ("kl.target", "kl.horizon", "kl.estimator", *(["model.reference"] if is_built_in else [])):
            yield key, f"{config.method} has no KL term unless you set kl.coef. Set it, or remove this."
    if is_built_in and _updates_once(config):
        problem = "a step has one update, in which the policy is still the one that sampled, so this has no effect."
        for key in _KEYS_OF_LATER_UPDATES:
            yield key, f"{problem} Remove it, or set ppo.epochs or ppo.minibatch_size."
    if config.loss.name == "cispo" and config.ppo.clip_high is not None:
        yield "ppo.clip", "the loss cispo would ignore this, as it has only an upper clip. Set ppo.clip_high instead."


def _updates_once(config: Config) -> bool:
    responses = config.train.batch_size * config.rollout.samples_per_prompt
    has_dropout = config.model.lora is not None and config.model.lora.dropout > 0
    return config.ppo.epochs == 1 and (config.ppo.minibatch_size or responses) >= responses and not has_dropout
