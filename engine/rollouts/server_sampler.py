"""A sampler that is a vLLM server. Token ids go both ways, and it can work while this process trains."""

import asyncio
import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np
import torch

from forktune.data import progress
from forktune.data.errors import InputError
from forktune.data.fork import Answer, common_length
from forktune.engine import event_loop
from forktune.engine.config import schema
from forktune.engine.distributed.micro_batches import score_forks
from forktune.engine.distributed.run_models import Models
from forktune.engine.rollouts import server_media
from forktune.engine.rollouts.sampler_gap import require_same_model
from forktune.engine.rollouts.server_weights import ServerWeights
from forktune.engine.rollouts.user_thread import in_background, result_of, wait_for
from forktune.engine.rollouts.vllm_server import Choice, VllmServer
from forktune.models.sampling.interface import (
    Completion,
    Completions,
    Request,
    Sampler,
    SamplingParams,
    Stops,
    TurnQueue,
)

_BAN = -100  # the lowest logit_bias that the API takes
_MOST_STOP_STRINGS = 4  # that vLLM takes. A response is cut at any others here.
# Whatever the model's generation config says, the server must sample from the distribution that is scored.
_UNRESTRICTED = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
_SECONDS_BETWEEN_TURNS = 0.005  # between looks at the episodes
_COMPARED_SAMPLES = 8  # on each rank, for a model that does not train


class ServerSampler(Sampler):
    def __init__(self, settings: schema.Rollout, models: Models, stops: Stops, folder: Path) -> None:
        """The weights are written within `folder`."""
        self._settings = settings
        self._models = models
        self._policy = models.policy
        self._stops = stops
        self._server = VllmServer(str(settings.server))
        with progress.task("Waiting for the server", on_every_rank=True):
            self._weights = ServerWeights(self._server, models.policy, models.processes, folder)
        self._has_new_weights = True
        self._running: set[Future[Any]] = set()
        # A method compares each fresh sample's log-probs with its own. Where nothing trains, that is done once, here.
        self._must_compare = models.policy.trainable.is_frozen
        self._to_compare: list[tuple[Request, Completion]] = []

    def note_new_weights(self) -> None:
        self._has_new_weights = True

    def close(self) -> None:
        self._weights.close()

    def sample(self, requests: Sequence[Request], params: SamplingParams) -> Completions:
        with self.sampling(requests, params) as finish:
            return finish()

    @contextlib.contextmanager
    def sampling(self, requests: Sequence[Request], params: SamplingParams) -> Iterator[Callable[[], Completions]]:
        self._send_new_weights()
        replies = [event_loop.start(self._complete(one, params)) for one in requests]  # at once, for it to batch

        def finish() -> Completions:
            groups = []
            with progress.task("Waiting for the server", len(requests), on_every_rank=True) as task:
                for reply in replies:
                    groups.append(reply.result())
                    task.done += 1
            self._compare_once(params)
            return groups

        self._running.update(replies)
        try:
            yield finish
        finally:
            self._running.difference_update(replies)
            for reply in replies:
                reply.cancel()

    @contextlib.contextmanager
    def playing(self, queue: TurnQueue, params: SamplingParams) -> Iterator[Callable[[], None]]:
        self._send_new_weights()
        given_up = threading.Event()
        played = in_background(lambda: self._play(queue, params, given_up))

        def finish() -> None:
            result_of(played)
            self._compare_once(params)

        self._running.add(played)
        try:
            yield finish
        finally:
            self._running.remove(played)
            given_up.set()
            wait_for([played])

    def _play(self, queue: TurnQueue, params: SamplingParams, given_up: threading.Event) -> None:
        """Each turn is asked for as soon as it is ready, whatever the other episodes are doing."""
        replies: dict[Future[list[Completion]], Request] = {}
        try:
            while (replies or not queue.is_empty) and not given_up.wait(_SECONDS_BETWEEN_TURNS):
                replies |= {event_loop.start(self._complete(one, params)): one for one in queue.take(wait=False)}
                for reply in [reply for reply in replies if reply.done()]:
                    request = replies.pop(reply)
                    for number, completion in enumerate(reply.result()):
                        queue.finish(request, number, completion)
        finally:
            for reply in replies:
                reply.cancel()

    def wait_until_idle(self) -> None:
        with progress.task("Waiting for the server", on_every_rank=True):
            for work in self._running:
                wait_for([work])

    def _send_new_weights(self) -> None:
        """The server has one version at a time, so an evaluation first lets a lagged batch finish."""
        if self._has_new_weights:
            self.wait_until_idle()
            with progress.task("Sending the weights to the server", on_every_rank=True):
                self._weights.send()
            self._has_new_weights = False

    async def _complete(self, request: Request, params: SamplingParams) -> list[Completion]:
        ids, context = request.prompt.prompt, self._weights.base["max_model_len"]
        if (needed := len(ids) + _limit(request, params)) > context:
            raise InputError(
                f"{self._server.title} has a context of {context} tokens, and a prompt with its response needs "
                f"{needed}. Raise its --max-model-len, or start a new run with a lower data.max_length."
            )
        settings = _UNRESTRICTED | {
            "n": request.count,
            "seed": int(np.random.default_rng(request.seed).integers(2**62)),
            "max_tokens": _limit(request, params),
            "temperature": 0 if params.greedy else params.distribution.temperature,
            "logit_bias": dict.fromkeys(map(str, params.distribution.banned_ids), _BAN),
            "stop_token_ids": sorted({*self._stops.ids, *params.stop_ids}),
            "stop": list(params.stop_strings[:_MOST_STOP_STRINGS]),
            "skip_special_tokens": False,  # a stop string may be one
            "logprobs": 0,
        }
        sent, media = await asyncio.to_thread(self._with_media, request) if request.prompt.media else (ids, [])
        reply = await self._weights.complete(sent, settings, media)
        if media and reply.prompt_token_ids != ids:
            raise self._processes_media_differently(ids, reply.prompt_token_ids or [])
        completions = [self._completion(choice, request, params) for choice in reply.choices]
        if self._must_compare and len(self._to_compare) < _COMPARED_SAMPLES:
            self._to_compare.append((request, completions[0]))
        return completions

    def _with_media(self, request: Request) -> tuple[list[int], list[dict[str, str]]]:
        assert request.unprocessed is not None
        renderer, (ids, files) = self._models.renderer, request.unprocessed()
        bos = renderer.tokenizer.bos_token_id
        if request.prompt.prompt[0] == bos and ids[0] != bos:  # some processors add it, and not the template
            ids = [bos, *ids]
        return ids, server_media.content_parts(files, renderer.sampling_rate)

    def _processes_media_differently(self, ours: list[int], theirs: list[int]) -> InputError:
        at = common_length(ours, theirs)
        here, there = (self._models.renderer.text(ids[at : at + 4], special=True) for ids in (ours, theirs))
        return InputError(
            f"{self._server.title} makes {len(theirs)} tokens of a prompt with media, which has {len(ours)} here. It "
            f"has {there!r} where this model has {here!r}. Give it the settings of model.processor as "
            "--mm-processor-kwargs. If the tokens are a video's times, remove rollout.server."
        )

    def _compare_once(self, params: SamplingParams) -> None:
        if not self._must_compare:
            return
        self._must_compare = False
        samples, models = self._to_compare, self._models
        forks = [dataclasses.replace(request.prompt, answers=[Answer(one.ids)]) for request, one in samples]
        without_head = dataclasses.replace(self._policy, plan=dataclasses.replace(self._policy.plan, head=None))
        scores = score_forks(models.batcher, without_head, forks, params.distribution)
        local = [
            own.logprobs[own.mask] - torch.tensor(one.logprobs) for own, (_, one) in zip(scores, samples, strict=True)
        ]
        if log_ratios := models.processes.all_gather(local):
            require_same_model(float(torch.cat(log_ratios).abs().mean()), self._settings, self._policy.location.base)
        samples.clear()

    def _completion(self, choice: Choice, request: Request, params: SamplingParams) -> Completion:
        """Our own rule says where it ends, so that both samplers agree."""
        assert choice.token_ids and choice.logprobs
        ids, logprobs = choice.token_ids, choice.logprobs.token_logprobs
        vocabulary = len(self._policy.scorer.model.get_output_embeddings().weight)
        if max(ids) >= vocabulary:
            raise InputError(f"{self._server.title} has another vocabulary. Start it on {self._policy.location.base}.")
        kept = []
        for token in ids:
            kept.append(token)
            if reason := self._stops.finish_reason(kept, request, params):
                return Completion(kept, logprobs[: len(kept)], reason)
        # The server has a limit of its own, or a stop token, which stays in the text.
        return Completion(ids, logprobs, "length" if choice.finish_reason == "length" else "stop_string")


def _limit(request: Request, params: SamplingParams) -> int:
    return min(params.max_new_tokens, request.room or params.max_new_tokens)
