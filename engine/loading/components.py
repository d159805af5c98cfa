"""What is built on the loaded models: the rewards and the sampler."""

import dataclasses
from collections.abc import Collection
from pathlib import Path

from forktune.data.cache import Dependencies
from forktune.data.errors import InputError
from forktune.data.rendering.renderer import processor_dependencies
from forktune.engine.config import Config, schema
from forktune.engine.distributed.run_models import Models
from forktune.engine.loading.model_plan import check_server_can_sample
from forktune.engine.loading.user_code import UserCode
from forktune.engine.rewards import Rewards, build_rewards
from forktune.engine.rewards.base import RewardContext
from forktune.engine.rewards.combined import NO_REWARDS
from forktune.engine.rollouts.local_sampler import LocalSampler
from forktune.engine.store.folder import REFERENCE, STARTING_MODEL
from forktune.models import families, placement, untrained
from forktune.models.loaded_model import LoadedModel
from forktune.models.sampling.interface import Sampler, Stops


def load_rewards(config: Config, models: Models, user_code: UserCode) -> tuple[Rewards, Rewards]:
    """Return `rewards`, with those that were passed to `run`, and `eval_rewards`."""
    context = reward_context(models, config.model, config.rollout)
    return (
        build_rewards(
            config.rewards,
            context,
            user_code.reward_functions,
            user_code.more_rewards,
            user_code.environment_gives_rewards,
        ),
        build_rewards(config.eval_rewards, for_evaluation(context, config), user_code.reward_functions),
    )


def for_evaluation(context: RewardContext, config: Config) -> RewardContext:
    return dataclasses.replace(context, max_new_tokens=config.eval_answer_tokens, is_trained_on=False)


def reward_context(models: Models, model: schema.Model, rollout: schema.Rollout) -> RewardContext:
    runtime = models.policy.runtime
    return RewardContext(
        models.renderer,
        runtime,
        model.trust_remote_code,
        models.reward_models,
        rollout.max_new_tokens,
        model.response_template,
    )


def dependencies_of(models: Models, rewards: Rewards, eval_rewards: Rewards = NO_REWARDS) -> Dependencies:
    """Return what a run's results depend on among its models."""
    together = models.policy.location.dependencies().owned_by(STARTING_MODEL) | rewards.dependencies
    together |= eval_rewards.dependencies.owned_by("evaluation")
    if models.teacher_view is not None:
        of_weights = Dependencies() if models.teacher is None else models.teacher.location.dependencies()
        together |= (of_weights | processor_dependencies(models.teacher_view.renderer.processor)).owned_by("teacher")
    return together if models.reference is None else together | models.reference.dependencies.owned_by(REFERENCE)


def build_sampler(settings: schema.Rollout, models: Models, run_folder: Path) -> Sampler:
    policy, renderer = models.policy, models.renderer
    generation_config = policy.scorer.model.generation_config
    ids = families.stop_ids(generation_config, renderer.end_of_turn, renderer.tokenizer.eos_token_id)
    stops = Stops(ids, renderer.response_text)
    if settings.server is None:
        return LocalSampler(policy, models.batcher, stops, models.bytes_per_sampled_token, settings.compile)

    from forktune.engine.rollouts.server_sampler import ServerSampler  # it needs an extra

    check_server_can_sample(policy.adapters, policy.trainable, policy.runtime.quantize)
    if policy.trainable.lora is not None:
        _check_can_stop(policy, stops.ids)
    return ServerSampler(settings, models, stops, run_folder)


def _check_can_stop(policy: LoadedModel, stops: Collection[int]) -> None:
    """For a run on a server, which cannot take a token's trained rows. Every rank calls this."""
    head = placement.gathered([("head", policy.scorer.model.get_output_embeddings().weight)], keep=True)["head"]
    if all(untrained.never_learned(head, token) for token in stops if token < len(head)):
        raise InputError(
            "rollout.server: the model's end-of-turn token is untrained, and a server cannot load that token's trained "
            "embeddings with an adapter. Remove rollout.server."
        )
