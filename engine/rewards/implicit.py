"""The reward that a DPO-tuned model stands for: beta × (its log-prob − its reference's)."""

from collections.abc import Sequence

from forktune.data.errors import InputError
from forktune.data.response_parser import ResponseParser
from forktune.engine.config import reward_schema
from forktune.engine.distributed.run_models import FrozenRequest
from forktune.engine.rewards.base import Reward, RewardContext, RewardInput, are_sampled, render_for, sum_by_response
from forktune.engine.store import provenance
from forktune.engine.store.saved_step import find_model
from forktune.models.io.processors import vocabulary_of


def frozen_requests(settings: reward_schema.ImplicitReward, trust_remote_code: bool) -> list[FrozenRequest]:
    """Return the tuned model, and then its reference."""
    location = find_model(settings.name, trust_remote_code=trust_remote_code)
    if location.reward_head is not None:
        raise InputError(f"{settings.name} is a reward model, not a DPO-tuned one. Use type: classifier.")
    reference = settings.reference or provenance.read(location.folder).get("reference")
    if reference is None and location.adapter is None:
        raise InputError(f"The implicit reward {settings.name} does not say what it was tuned from. Set its reference.")
    if settings.reference:
        given = find_model(settings.reference, trust_remote_code=trust_remote_code)
        if vocabulary_of(given) != vocabulary_of(location):  # both score the tuned model's token ids
            raise InputError(
                f"The reference {settings.reference} has another vocabulary than the implicit reward {settings.name}. "
                "Name the model that it was tuned from."
            )
    return [FrozenRequest(settings.name), FrozenRequest(reference or location.base)]


class Implicit(Reward):
    def __init__(self, settings: reward_schema.ImplicitReward, context: RewardContext) -> None:
        self.settings = settings
        self.warn_once = context.warn_once
        tuned, reference = frozen_requests(settings, context.trust_remote_code)
        self.tuned = context.frozen_models[tuned]
        self.reference = context.frozen_models[reference]
        self.parsers = context.parser, ResponseParser(self.tuned.renderer)
        of_tuned = self.tuned.dependencies | self.tuned.renderer.dependencies
        of_reference = self.reference.dependencies.owned_by("reference")
        self.dependencies = (of_tuned | of_reference).computed_with(beta=settings.beta)

    def __call__(self, groups: Sequence[RewardInput]) -> list[float]:
        renderer = self.tuned.renderer
        by_group = [
            render_for(self.settings.name, renderer, group, group.parsed(*self.parsers), self.warn_once)
            for group in groups
        ]
        forks = [fork for group_forks in by_group for fork in group_forks]
        of_tuned = self.tuned.score(forks, are_sampled(groups))
        of_reference = self.reference.score(forks, are_sampled(groups))
        log_ratios = [
            tuned.logprobs.sum(-1) - reference.logprobs.sum(-1)
            for tuned, reference in zip(of_tuned, of_reference, strict=True)
        ]
        return [self.settings.beta * log_ratio for log_ratio in sum_by_response(by_group, log_ratios)]
