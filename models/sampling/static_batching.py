"""Decoding a batch to its end with the model's own attention and cache, which works for every model.

Each prompt is prefilled once, and its cache is copied for each of its samples. Samples leave as they finish.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from forktune.data.fork import Fork, stack_media
from forktune.models import families
from forktune.models.device import to_device
from forktune.models.sampling import preallocated_cache
from forktune.models.sampling.interface import SamplingParams, Stops
from forktune.models.sampling.samples import Sample, closing_gaps, draw
from forktune.models.scoring.scorer import ScoringModel


@torch.no_grad()
def decode_static_batch(
    scorer: ScoringModel,
    groups: Sequence[list[Sample]],
    params: SamplingParams,
    stops: Stops,
    on_token: Callable[[], None] = lambda: None,
    any_rank_continues: Callable[[bool], bool] = bool,
) -> None:
    """Finish every sample. Each of `groups` has some of one prompt's.

    Where the weights stay sharded, all ranks run passes for as long as `any_rank_continues`.
    """
    batch = _StaticBatch(scorer, [group[0].request.prompt for group in groups], params.max_new_tokens)
    samples = [sample for group in groups for sample in group]
    rows = [row for row, group in enumerate(groups) for _ in group]  # the row of the batch that each continues
    logits = batch.logits[to_device(torch.tensor(rows), scorer.device)]
    while True:
        if samples:
            draw(samples, logits, params, stops)
            on_token()
        order = closing_gaps([not sample.finish_reason for sample in samples])
        if not any_rank_continues(bool(order)):
            return
        samples = [samples[index] for index in order]
        if samples:
            batch.keep_rows([rows[index] for index in order])
            batch.append(samples)
            rows = list(range(len(samples)))
            logits = batch.logits
        else:  # a pass on one token, only to take part in the others'
            _StaticBatch(scorer, [Fork([scorer.pad_id], [])], new_tokens=0)


class _StaticBatch:
    """Left-padded rows with their cache, and the logits of each row's next token, [rows, V]."""

    def __init__(self, scorer: ScoringModel, prompts: Sequence[Fork], new_tokens: int) -> None:
        self._scorer = scorer
        self._new_tokens = new_tokens
        self._takes_position_ids = "position_ids" in inspect.signature(scorer.model.forward).parameters
        self._long_rope_threshold = families.long_rope_threshold(scorer.model.config)
        self._prefill(prompts)

    def _prefill(self, prompts: Sequence[Fork]) -> None:
        scorer = self._scorer
        lengths = torch.tensor([len(fork.prompt) for fork in prompts])
        width = int(lengths.max())
        ids = torch.tensor([[scorer.pad_id] * (width - len(fork.prompt)) + fork.prompt for fork in prompts])
        mask = (torch.arange(width) >= width - lengths[:, None]).long()
        arguments = {"input_ids": ids, "attention_mask": mask, **stack_media([fork.media for fork in prompts])}
        arguments |= families.token_types(scorer.model, ids, is_answer=torch.zeros_like(ids))
        arguments = {name: to_device(tensor, scorer.device) for name, tensor in arguments.items()}

        self._mask = arguments["attention_mask"]
        # Positions count real tokens: GPT-2's are absolute, and left padding would shift them.
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)
        self.logits, self._cache, self._positions = scorer.next_token(arguments, positions)
        preallocated_cache.reserve(self._cache, self._new_tokens)

    def keep_rows(self, rows: list[int]) -> None:
        """A row that is named several times is copied."""
        if rows == list(range(len(self._mask))):
            return
        index = to_device(torch.tensor(rows), self._scorer.device)
        preallocated_cache.keep_rows(self._cache, rows, index)
        self._mask = self._mask[index]
        self._positions = self._positions[..., index, :]

    def append(self, samples: Sequence[Sample]) -> None:
        """Run the last token of each row's sample."""
        prompts = [sample.request.prompt for sample in samples]
        cached_lengths = [len(fork.prompt) + len(one.ids) - 1 for fork, one in zip(prompts, samples, strict=True)]
        if self._long_rope_threshold in cached_lengths:
            # A row has just become long, so its cached keys have the wrong frequencies.
            self._prefill(
                [Fork(fork.prompt + one.ids, [], fork.media) for fork, one in zip(prompts, samples, strict=True)]
            )
            return

        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        self._positions = self._positions + 1
        tokens: Tensor = torch.tensor([sample.ids[-1:] for sample in samples])
        arguments: dict[str, Any] = {
            "input_ids": to_device(tokens, self._scorer.device),
            "attention_mask": self._mask,
            "cache": self._cache,
        }
        if self._takes_position_ids:
            arguments["position_ids"] = self._positions
        self.logits, self._cache, _ = self._scorer.next_token(arguments, self._positions)
