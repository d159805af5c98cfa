"""Decoding one batch from exactly the distribution that is scored, whatever the model's generation settings.

Each prompt is prefilled once, its cache is copied for each of its samples, and samples leave the batch as they finish.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from forktune.data.fork import Fork
from forktune.models import families
from forktune.models.device import to_device
from forktune.models.sampling.interface import Completion, FinishReason, Request, SamplingParams, Stops
from forktune.models.scoring import layouts
from forktune.models.scoring.scorer import Scorer


@torch.no_grad()
def decode(
    scorer: Scorer,
    requests: Sequence[Request],
    params: SamplingParams,
    stops: Stops,
    any_rank_continues: Callable[[bool], bool] = bool,
    on_token: Callable[[int], None] = lambda position: None,
) -> list[list[Completion]]:
    """Return each request's completions. Under FSDP, all ranks decode for as long as `any_rank_continues`.

    `on_token` is told how many tokens the longest completion has so far.
    """
    uniforms = _uniforms(requests, params.max_new_tokens).to(scorer.device)  # [samples, max_new_tokens]
    ids: list[list[int]] = [[] for _ in range(len(uniforms))]
    logps: list[list[float]] = [[] for _ in range(len(uniforms))]
    reasons: dict[int, FinishReason] = {}  # of the samples that have finished
    request_of = [request for request in requests for _ in range(request.count)]

    batch = _DecodingBatch(scorer, [request.prompt for request in requests])
    # The samples that are still in the batch, and for each the row of the batch that it continues.
    live = list(range(len(uniforms)))
    rows = [row for row, request in enumerate(requests) for _ in range(request.count)]
    for step in range(params.max_new_tokens):
        logits = params.distribution.apply(batch.logits)
        tokens, token_logps = _choose_tokens(logits, rows, None if params.greedy else uniforms[live, step])
        for sample, token, logp in zip(live, tokens, token_logps, strict=True):
            if sample not in reasons:
                ids[sample].append(token)
                logps[sample].append(logp)
                if reason := stops.finish_reason(ids[sample], request_of[sample], params):
                    reasons[sample] = reason
        on_token(step + 1)

        continuing = [slot for slot, sample in enumerate(live) if sample not in reasons]
        if step + 1 == params.max_new_tokens or not any_rank_continues(bool(continuing)):
            break
        continuing = continuing or [0]  # a finished rank keeps one row, to take part in the others' passes
        batch.keep_rows([rows[slot] for slot in continuing])
        batch.append([tokens[slot] for slot in continuing])
        live = [live[slot] for slot in continuing]
        rows = list(range(len(live)))

    completions = (Completion(ids[sample], logps[sample], reasons[sample]) for sample in range(len(uniforms)))
    return [[next(completions) for _ in range(request.count)] for request in requests]


class _DecodingBatch:
    """Left-padded rows with their key-value cache, and the logits of each row's next token, [rows, V]."""

    def __init__(self, scorer: Scorer, prompts: Sequence[Fork]) -> None:
        self._scorer = scorer
        self._takes_position_ids = "position_ids" in inspect.signature(scorer.model.forward).parameters
        self._long_rope_threshold = families.long_rope_threshold(scorer.model.config)
        self._prompts = list(prompts)
        self._appended: list[list[int]] = [[] for _ in prompts]
        self._prefill(prompts)

    def _prefill(self, prompts: Sequence[Fork]) -> None:
        scorer = self._scorer
        lengths = torch.tensor([len(fork.prompt) for fork in prompts])
        width = int(lengths.max())
        ids = torch.tensor([[scorer.pad_id] * (width - len(fork.prompt)) + fork.prompt for fork in prompts])
        mask = (torch.arange(width) >= width - lengths[:, None]).long()
        arguments = {"input_ids": ids, "attention_mask": mask, **layouts.stack_media(prompts)}
        arguments |= families.token_types(scorer.model, ids, is_answer=torch.zeros_like(ids))
        arguments = {name: to_device(tensor, scorer.device) for name, tensor in arguments.items()}

        self._mask = arguments["attention_mask"]
        # Positions count real tokens: GPT-2's are absolute, and left padding would shift them.
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)
        self.logits, self._cache, self._positions = scorer.next_token(arguments, positions)

    def keep_rows(self, rows: list[int]) -> None:
        """A row that is named several times is copied."""
        if rows == list(range(len(self._mask))):
            return
        index = torch.tensor(rows, device=self._scorer.device)
        self._cache.reorder_cache(index)
        self._prompts = [self._prompts[row] for row in rows]
        self._appended = [list(self._appended[row]) for row in rows]
        self._mask = self._mask[index]
        self._positions = self._positions[..., index, :]

    def append(self, tokens: list[int]) -> None:
        for appended, token in zip(self._appended, tokens, strict=True):
            appended.append(token)
        rows = list(zip(self._prompts, self._appended, strict=True))
        if any(len(fork.prompt) + len(appended) - 1 == self._long_rope_threshold for fork, appended in rows):
            # A row has just become long, so its cached keys have the wrong frequencies.
            self._prefill([Fork(fork.prompt + appended, [], fork.media) for fork, appended in rows])
            return

        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        self._positions = self._positions + 1
        arguments: dict[str, Any] = {
            "input_ids": torch.tensor(tokens, device=self._scorer.device)[:, None],
            "attention_mask": self._mask,
            "cache": self._cache,
        }
        if self._takes_position_ids:
            arguments["position_ids"] = self._positions
        self.logits, self._cache, _ = self._scorer.next_token(arguments, self._positions)


def _uniforms(requests: Sequence[Request], max_new_tokens: int) -> Tensor:
    """Return a number in [0, 1) for each token of each sample. Stored runs depend on this order of drawing."""
    drawn = []
    for request in requests:
        from_the_start = np.random.default_rng(request.seed).random((request.first + request.count, max_new_tokens))
        drawn.append(from_the_start[request.first :])
    return torch.from_numpy(np.concatenate(drawn))


def _choose_tokens(logits: Tensor, rows: list[int], uniforms: Tensor | None) -> tuple[list[int], list[float]]:
    """Return a token and its log-prob for each of `rows`: the likeliest, or else the one that its uniform picks."""
    probabilities = logits.softmax(-1)  # [batch rows, V]
    if uniforms is None:
        tokens = logits.argmax(-1)[rows]
    else:
        # In float32 the sum would lose the tail of a large vocabulary.
        cumulative = probabilities.cumsum(-1, dtype=torch.float64)[rows]  # [samples, V]
        totals = cumulative[:, -1:]
        if not totals.isfinite().all():
            raise FloatingPointError("The model's next-token probabilities are not finite.")
        tokens = torch.searchsorted(cumulative, uniforms[:, None] * totals, right=True).squeeze(1)
    logps = probabilities[rows, tokens].log()
    # One tensor, so that the host waits for the device once. A float64 holds any token id exactly.
    token_values, logp_values = torch.stack([tokens.double(), logps.double()]).tolist()
    return [int(token) for token in token_values], logp_values
