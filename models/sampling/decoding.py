"""Batched sampling from exactly the distribution that is scored, whatever a checkpoint's generation settings."""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from forktune.data.fork import Fork
from forktune.models import families
from forktune.models.scoring import layouts
from forktune.models.scoring.scorer import Scorer


class Sampler(Protocol):
    """All that the methods need from a sampler. A serving engine can stand behind the same call."""

    def __call__(self, prompts: Sequence[Fork], draws: Sequence[np.ndarray]) -> list[Fork]:
        """Return each prompt with its sampled answers; one that finished ends with its stop token.

        A prompt's `draws` are [samples, max_new_tokens] uniform numbers, which are all the randomness there is. Where
        a draw is NaN, the likeliest token is taken.
        """


def stop_ids(model: Any, *own: int | None) -> set[int]:
    listed = getattr(model.generation_config, "eos_token_id", None)
    return {token for token in (*own, *(listed if isinstance(listed, list) else [listed])) if token is not None}


class CachedSampler:
    """Prefills each prompt once, copies its cache for each sample, and drops samples as they finish."""

    def __init__(self, scorer: Scorer, stops: Collection[int], in_step: Callable[[bool], bool]) -> None:
        self.scorer, self.stops = scorer, stops
        self.in_step = in_step  # under sharding: is any rank still sampling?
        self._takes_positions = "position_ids" in inspect.signature(scorer.model.forward).parameters

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Fork], draws: Sequence[np.ndarray]) -> list[Fork]:
        device = self.scorer.device
        uniform = torch.from_numpy(np.concatenate(draws)).to(device)
        greedy = bool(np.isnan(draws[0]).all())
        answers: list[list[int]] = [[] for _ in range(len(uniform))]
        logits, cache, positions, mask = self._prefill(prompts)
        live = list(range(len(uniform)))  # the samples in the batch
        rows = [prompt for prompt, own in enumerate(draws) for _ in own]  # the row of the cache that each continues
        for step in range(uniform.shape[1]):
            tokens = (logits.argmax(-1)[rows] if greedy else _draw(logits, rows, uniform[live, step])).tolist()
            for sample, token in zip(live, tokens, strict=True):
                if not answers[sample] or answers[sample][-1] not in self.stops:
                    answers[sample].append(token)
            going = [at for at, sample in enumerate(live) if answers[sample][-1] not in self.stops]
            if step + 1 == uniform.shape[1] or not self.in_step(bool(going)):
                break
            going = going or [0]  # a finished rank keeps one row, to take part in the others' passes
            kept = [rows[at] for at in going]
            if kept != list(range(len(mask))):
                index = torch.tensor(kept, device=device)
                cache.reorder_cache(index)
                mask, positions = mask[index], positions[..., index, :]
            live, rows = [live[at] for at in going], list(range(len(going)))
            mask, positions = torch.nn.functional.pad(mask, (0, 1), value=1), positions + 1
            inputs = {"input_ids": torch.tensor([[tokens[at]] for at in going], device=device), "attention_mask": mask}
            inputs |= {"cache": cache} | ({"position_ids": positions} if self._takes_positions else {})
            logits, cache, _ = self.scorer.next_token(inputs, positions)
        remaining = iter(answers)
        return [fork.with_answers(next(remaining) for _ in own) for fork, own in zip(prompts, draws, strict=True)]

    def _prefill(self, prompts: Sequence[Fork]) -> tuple[Tensor, Any, Tensor, Tensor]:
        scorer, width = self.scorer, max(len(fork.prompt) for fork in prompts)
        ids = torch.tensor([[scorer.filler] * (width - len(fork.prompt)) + fork.prompt for fork in prompts])
        mask = (torch.arange(width, 0, -1) <= torch.tensor([len(fork.prompt) for fork in prompts])[:, None]).long()
        inputs = {"input_ids": ids, "attention_mask": mask, **layouts.stack_media(prompts)}
        inputs |= families.token_types(scorer.model, ids, torch.zeros_like(ids))
        inputs = {name: layouts.to_device(value, scorer.device) for name, value in inputs.items()}
        mask = inputs["attention_mask"]
        # Positions count real tokens: GPT-2's are absolute, and left padding would shift them.
        return *scorer.next_token(inputs, (mask.cumsum(1) - 1).clamp(min=0)), mask


def _draw(logits: Tensor, rows: list[int], uniform: Tensor) -> Tensor:
    """Invert each row's cumulative distribution. In float32 the sum would lose the tail of a large vocabulary."""
    cumulative = logits.softmax(-1).cumsum(-1, dtype=torch.float64)[rows]
    if not cumulative[:, -1].isfinite().all():
        raise FloatingPointError("The model's next-token probabilities are not finite.")
    return torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True).squeeze(1)
