"""From rows to the policy's completions, and from those to text."""

from collections.abc import Sequence

from forktune.data.randomness import derive_seed
from forktune.data.rendering.renderer import Renderer
from forktune.data.row import Row
from forktune.data.rows import Rows
from forktune.engine.distributed.process_group import Cluster
from forktune.models import families
from forktune.models.loaded_model import LoadedModel
from forktune.models.sampling.interface import Completion, Request, Sampler, SamplingParams
from forktune.models.scoring.plan import Distribution

_SAMPLES_A_CALL = {"cpu": 256, "cuda": 4096}  # on each rank
_MEDIA_PROMPTS_A_CALL = 32  # their processed pictures and clips are all in memory at once


class Generator:
    def __init__(self, sampler: Sampler, policy: LoadedModel, renderer: Renderer, cluster: Cluster, seed: int) -> None:
        self.sampler = sampler
        self._policy = policy
        self._renderer = renderer
        self._cluster = cluster
        self._seed = seed

    def distribution(self, temperature: float) -> Distribution:
        """Media placeholders are banned: one that was sampled would ask for a picture or clip that is not there."""
        return Distribution(temperature, banned_ids=self._policy.scorer.media_ids)

    def prompts_per_batch(self, rows: Rows, samples_per_prompt: int = 1) -> int:
        """Return how many prompts to give the sampler at once: enough to keep its batch full."""
        prompts = max(1, _SAMPLES_A_CALL[self._cluster.device.type] // samples_per_prompt)
        if rows.index["has_media"].any():
            prompts = min(prompts, _MEDIA_PROMPTS_A_CALL)
        return prompts * self._cluster.size

    def answer(self, rows: Sequence[Row], max_new_tokens: int, temperature: float | None = None) -> list[Completion]:
        """Return one answer to each row, on every rank: sampled at `temperature`, or else the likeliest tokens."""
        return [group[0] for group in self.answers(rows, 1, max_new_tokens, temperature)]

    def answers(
        self,
        rows: Sequence[Row],
        count: int,
        max_new_tokens: int,
        temperature: float | None,
        stop_strings: Sequence[str] = (),
    ) -> list[list[Completion]]:
        """As `answer`, with `count` for each row. Each may take the room that its own prompt leaves in the context."""
        context = families.context_length(self._policy.scorer.model.config)
        prompt_lengths = [len(row.prompt_ids) for row in rows]
        params = SamplingParams(
            max_new_tokens=max(1, min(max_new_tokens, context - min(prompt_lengths, default=0))),
            distribution=self.distribution(temperature or 1.0),
            greedy=temperature is None,
            stop_strings=tuple(stop_strings),
        )
        indices = self._cluster.indices_for_rank(prompt_lengths)
        requests = [
            Request(
                self._renderer.prompt_fork(rows[index]),
                count,
                seed=derive_seed(self._seed, "answer", rows[index].index),
                room=max(1, context - prompt_lengths[index]),
            )
            for index in indices
        ]
        groups = self.sampler.sample(requests, params)
        self._policy.tower_cache.end_batch()
        by_index = dict(self._cluster.all_gather(list(zip(indices, groups, strict=True))))
        return [by_index[index] for index in range(len(rows))]

    def text(self, completion: Completion, stop_strings: Sequence[str] = ()) -> str:
        """Return what the model wrote, less a stop token, or through a stop string, which may end within a token."""
        text = self._renderer.response_text(completion.content_ids)
        ends = [text.index(string) + len(string) for string in stop_strings if string in text]
        return text[: min(ends, default=None)]
