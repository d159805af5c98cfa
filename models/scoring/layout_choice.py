"""Which of the layouts a pass gets: as much sharing as leaves this model's results as they would be alone."""

from collections.abc import Sequence
from typing import Any

import torch

from forktune.data.fork import Answer, Fork
from forktune.models import families
from forktune.models.scoring import layouts, whisper
from forktune.models.scoring.layouts import ModelInputs
from forktune.models.scoring.plan import ScoringPlan
from forktune.models.scoring.prefix_kv import ForkPart

# After a common prefix, each prompt takes a call of its own in each recurrent layer. A shorter one is not worth those.
_RECURRENT_PREFIX_ON_CUDA = 256


def lay_out(model: Any, forks: Sequence[Fork], plan: ScoringPlan, pad_id: int, device: torch.device) -> ModelInputs:
    if families.transcribes(model.config):
        return whisper.lay_out(forks, pad_id)
    if not plan.shared:
        return layouts.padded(forks, pad_id)
    if isinstance(forks[0], ForkPart):
        return layouts.after_cached_prefix(forks, [len(forks[0].prompt) - 1])
    threshold = families.long_rope_threshold(model.config)
    has_answer_media = any(answer.media for fork in forks for answer in fork.answers)
    media_stand_alone = has_answer_media and families.media_change_the_mask(model)

    def kind(fork: Fork, answer: Answer) -> object:
        if media_stand_alone and answer.media:
            return object()
        return threshold is not None and len(fork.prompt) + len(answer) > threshold

    if any(kind(fork, answer) for fork in forks for answer in fork.answers):
        return layouts.shared_among_alike(forks, kind)
    # Where a prompt attends both ways, its first tokens depend on the rest, and cannot serve another prompt.
    if not plan.common_prefix or families.prompt_attends_both_ways(model.config):
        return layouts.shared(forks)
    common_prefix = layouts.common_prefix_length(forks, families.media_token_ids(model.config))
    if device.type == "cuda" and common_prefix < _RECURRENT_PREFIX_ON_CUDA and families.recurrent_layers(model):
        common_prefix = 0
    return layouts.shared(forks, common_prefix)


def can_reuse_prefix_kv(model: Any, fork: Fork) -> bool:
    """Say whether all but the last token of a prompt can be computed apart from the rest of the fork."""
    config = model.config
    longest = len(fork.prompt) + max(len(answer) for answer in fork.answers)
    return (
        len(fork.prompt) > 1
        and fork.prompt[-1] not in families.media_token_ids(model.config)
        and not (any(answer.media for answer in fork.answers) and families.media_change_the_mask(model))
        and longest <= (families.long_rope_threshold(config) or longest)
        and not families.prompt_attends_both_ways(config)
        and not families.router_loss_weight(config)  # an answer's balance loss covers its prompt too
    )
