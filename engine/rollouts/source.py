"""A rollout: sample each prompt's responses, score them, and gather them on every rank."""

import dataclasses

import torch

from forktune.data.errors import InputError
from forktune.data.randomness import derive_seed
from forktune.engine.config import Config
from forktune.engine.distributed.micro_batches import score_forks
from forktune.engine.loading.models import ModelSet
from forktune.engine.rewards import ResponseGroup
from forktune.engine.rollouts.trajectory import (
    Prompts,
    Response,
    by_answer,
    by_prompt,
    is_tied,
    with_completions,
    with_total_rewards,
)
from forktune.loss_keywords import POLICY_LOSSES
from forktune.models import families
from forktune.models.sampling.interface import Completion, Request, SamplingParams


class Collector:
    def __init__(self, config: Config, models: ModelSet) -> None:
        self.config = config
        self.models = models
        # Every pass of policy and reference scores the distribution that is sampled.
        self.distribution = models.generator.distribution(config.rollout.temperature)
        self.skips_zero_advantages = _learns_only_from_advantages(config, models)

    def roll_out(self, prompts: Prompts, step_number: int) -> list[Response]:
        """Sample this rank's prompts, and reward the responses. Return all ranks', in the order of their prompts."""
        models = self.models
        sampled = dict(zip(prompts.local_indices, self._sample(prompts, step_number), strict=True))
        groups = []
        for index, completions in sampled.items():
            texts = [models.generator.text(completion, self.config.rollout.stop) for completion in completions]
            groups.append(ResponseGroup(prompts.rows[index], texts, [completion.ids for completion in completions]))
        rewards = iter(models.rewards.score(groups))  # [responses, rewards]

        responses = []
        for (index, completions), group in zip(sampled.items(), groups, strict=True):
            for completion, text in zip(completions, group.texts, strict=True):
                entropy = None if completion.entropies is None else torch.tensor(completion.entropies)
                responses.append(Response(index, completion, text, next(rewards).clone(), entropy))
        return with_total_rewards(self._gathered(responses), models.rewards)

    def with_logps(self, prompts: Prompts, responses: list[Response], trains: bool) -> list[Response]:
        """Add the old and the reference's log-probs, to the responses that need them."""
        models = self.models
        groups = by_prompt(responses)
        needed = self._prompts_to_score(groups, trains)
        if not needed:
            return responses
        local = [index for index in prompts.local_indices if index in needed]
        forks = [with_completions(prompts.fork(index), [one.completion for one in groups[index]]) for index in local]
        # Scored again instead of taken from the sampler, so that old, new and reference log-probs round alike.
        lacks_entropy = responses[0].entropy is None
        old = by_answer(
            score_forks(models.batcher, models.policy, forks, self.distribution, lacks_entropy, are_samples=True)
        )
        reference = None
        if models.reference is not None:
            reference = by_answer(models.reference.score(forks, are_samples=True, distribution=self.distribution))

        scored = [
            dataclasses.replace(
                response,
                old_logps=old[number].logps,
                ref_logps=None if reference is None else reference[number].logps,
                old_values=old[number].values,
                entropy=old[number].entropy if lacks_entropy else response.entropy,
            )
            for number, response in enumerate(response for index in local for response in groups[index])
        ]
        groups |= by_prompt(self._gathered(scored))
        responses = [response for group in groups.values() for response in group]
        if self.config.rollout.server is not None:
            self._check_same_model(responses)
        return responses

    def _prompts_to_score(self, groups: dict[int, list[Response]], trains: bool) -> set[int]:
        if self.models.reference is not None or self.config.rollout.server is not None:
            return set(groups)  # for the KL, or for the gap to the server
        if trains and self.config.spec.head == "value":
            return set(groups)  # for the values
        settings = self.config.ppo
        step_size = sum(map(len, groups.values()))
        has_one_update = settings.epochs == 1 and (settings.minibatch_size or step_size) >= step_size
        if has_one_update or not trains:  # the update's own log-probs are the old ones
            return set()
        leaves_out_ties = self.skips_zero_advantages or settings.drop_tied_groups
        return {index for index, group in groups.items() if not (leaves_out_ties and is_tied(group))}

    def _check_same_model(self, responses: list[Response]) -> None:
        settings = self.config.rollout
        gap = float(torch.cat([response.sampler_log_ratio for response in responses]).abs().mean())
        if not gap <= settings.max_sampler_gap:  # true for NaN too
            raise InputError(
                f"The server at {settings.server} samples from another model than the one that trains: their log-probs "
                f"differ by {gap:.2f} nats a token, past rollout.max_sampler_gap={settings.max_sampler_gap:g}. Start "
                f"it on {self.models.policy.location.base}, with --logprobs-mode processed_logprobs. If the two differ "
                "only in precision or quantisation, raise that limit."
            )

    def _gathered(self, responses: list[Response]) -> list[Response]:
        return sorted(self.models.cluster.all_gather(responses), key=lambda response: response.prompt_index)

    def _sample(self, prompts: Prompts, step_number: int) -> list[list[Completion]]:
        settings = self.config.rollout
        requests = []
        for index in prompts.local_indices:
            row = prompts.rows[index]
            seed = derive_seed(self.config.seed, "sample", step_number, row.index)
            room = self.models.renderer.room_after(row)
            requests.append(Request(prompts.fork(index), settings.samples_per_prompt, seed, room=room))
        params = SamplingParams(settings.max_new_tokens, self.distribution, stop_strings=tuple(settings.stop))
        return self.models.generator.sampler.sample(requests, params)


def _learns_only_from_advantages(config: Config, models: ModelSet) -> bool:
    """Say whether a response whose advantage is 0 is sure to give no gradient."""
    has_router_loss = bool(families.router_loss_weight(models.policy.scorer.model.config))
    has_other_terms = config.has_kl_term or config.spec.head == "value" or has_router_loss
    return config.loss.name in POLICY_LOSSES and not has_other_terms
