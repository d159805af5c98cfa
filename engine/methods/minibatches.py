"""Which responses make each update, how their losses are averaged, and which rank computes each."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from forktune.data.fork import Fork
from forktune.data.randomness import random_stream
from forktune.engine.config import Config
from forktune.engine.distributed.process_group import Cluster
from forktune.engine.rollouts.trajectory import Prompts, Response, by_prompt, is_tied, with_completions


class ResponseItem(NamedTuple):
    """Responses to one prompt that are scored in one fork."""

    responses: list[Response]
    forks: list[Fork]


class Minibatch:
    """One update's responses, over all ranks."""

    def __init__(self, responses: list[Response], config: Config, skips_zero_advantages: bool = False) -> None:
        self._config = config
        self.size = len(responses)  # a masked response has no tokens, but still counts as a response
        masks_truncated = config.rollout.mask_truncated
        self.trained = [response for response in responses if not (masks_truncated and response.is_truncated)]
        self.tokens = sum(len(response) for response in self.trained)
        self.scored = [response for response in self.trained if response.is_scored]
        # The other trained responses count in the average, with a loss of 0.
        self.computed = [one for one in self.scored if not skips_zero_advantages or one.has_advantage]

    def average(self, token_losses: Tensor, mask: Tensor) -> Tensor:
        """Return some of the responses' part of the minibatch's loss. Both tensors are [responses, T]."""
        sums = torch.where(mask, token_losses, 0).sum(-1)
        match self._config.ppo.average:
            case "tokens":
                return sums.sum() / self.tokens
            case "responses":
                return (sums / mask.sum(-1)).sum() / self.size
            case "constant":
                return sums.sum() / (self.size * self._config.rollout.max_new_tokens)

    def local_items(
        self, prompts: Prompts, cluster: Cluster, divide: Callable[[Fork], list[Fork]]
    ) -> list[ResponseItem]:
        """Return this rank's responses, in the forks into which `divide` puts each prompt's."""
        items = []
        for index, group in by_prompt(_share_of_rank(self.computed, prompts, cluster)).items():
            completions = [response.completion for response in group]
            start = 0
            for fork in divide(with_completions(prompts.fork(index), completions)):
                end = start + len(fork.answers)
                items.append(ResponseItem(group[start:end], [fork]))
                start = end
        return items


def minibatches(
    responses: list[Response], config: Config, step_number: int, skips_zero_advantages: bool
) -> Iterator[Minibatch]:
    """Shuffle prompts and not single responses, so that a prompt's samples can go on sharing it."""
    settings = config.ppo
    groups = by_prompt(responses)
    left_out = {index for index, group in groups.items() if settings.drop_tied_groups and is_tied(group)}
    size = settings.minibatch_size or len(responses)
    for epoch in range(settings.epochs):
        order = random_stream(config.seed, "minibatch", step_number, epoch).permutation(len(groups))
        shuffled = [response for index in order if index not in left_out for response in groups[index]]
        for start in range(0, len(shuffled), size):
            minibatch = Minibatch(shuffled[start : start + size], config, skips_zero_advantages)
            if minibatch.scored:
                yield minibatch


def _share_of_rank(responses: list[Response], prompts: Prompts, cluster: Cluster) -> list[Response]:
    """Cut the responses, in order, into a run of about equal cost for each rank.

    Only a prompt at a cut is computed by two ranks, and a minibatch of a single prompt still keeps them all at work.
    """
    groups = by_prompt(responses)
    prompt_costs = {index: len(prompts.rows[index].prompt_ids) / len(group) for index, group in groups.items()}
    costs = [len(response) + prompt_costs[response.prompt_index] for response in responses]
    cost_of_a_rank = sum(costs) / cluster.size

    share = []
    cost_before = 0.0
    for response, cost in zip(responses, costs, strict=True):
        if int((cost_before + cost / 2) / cost_of_a_rank) == cluster.rank:  # where its middle falls
            share.append(response)
        cost_before += cost
    return share
