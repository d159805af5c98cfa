"""A sampler that is a vLLM server. It gets the adapter through a shared folder, and token ids go both ways."""

import uuid
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from forktune.data import progress
from forktune.data.errors import InputError
from forktune.data.storage import remove
from forktune.engine.distributed.process_group import ProcessGroup
from forktune.engine.rewards import event_loop
from forktune.engine.rollouts.vllm_server import Choice, UnknownAdapter, VllmServer
from forktune.models.adapters import saving as adapter_saving
from forktune.models.io import saving
from forktune.models.loaded_model import LoadedModel
from forktune.models.sampling.interface import Completion, Request, Sampler, SamplingParams, Stops

_BAN = -100  # the lowest logit_bias that the API takes
_MOST_STOP_STRINGS = 4  # that vLLM takes. A response is cut at any others here.
# Whatever the model's generation config says, the server must sample from the distribution that is scored.
_UNRESTRICTED = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}


class ServerSampler(Sampler):
    def __init__(
        self, address: str, policy: LoadedModel, processes: ProcessGroup, stops: Stops, run_folder: Path
    ) -> None:
        self._server = VllmServer(address)
        self._policy = policy
        self._processes = processes
        self._stops = stops
        self._folder = run_folder.resolve() / ".server-adapters.partial"  # the next start removes what a kill leaves
        self._context_length: int | None = None
        self._adapter: str | None = None  # the name of the one that the server has
        self._is_stale = True

    def note_new_weights(self) -> None:
        self._is_stale = True

    def sample(self, requests: Sequence[Request], params: SamplingParams) -> list[list[Completion]]:
        if any(request.prompt.media for request in requests):
            raise InputError("rollout.server takes only text, but an observation has media. Remove it.")
        with progress.task("Waiting for the server", len(requests), on_every_rank=True) as task:
            self._check_context(requests, params)
            if self._is_stale:
                self._send_adapter()
            # All at once, so that the server can batch them.
            replies = [event_loop.start(self._complete(request, params)) for request in requests]
            try:
                groups = []
                for request, reply in zip(requests, replies, strict=True):
                    groups.append([self._completion(choice, request, params) for choice in reply.result()])
                    task.done += 1
                return groups
            finally:
                for reply in replies:
                    reply.cancel()

    def close(self) -> None:
        if self._processes.is_main:
            if self._adapter is not None:
                self._server.unload_adapter(self._adapter)
            remove(self._folder)
        self._adapter = None

    def _check_context(self, requests: Sequence[Request], params: SamplingParams) -> None:
        self._context_length = self._context_length or event_loop.start(self._server.context_length()).result()
        needed = max((len(request.prompt.prompt) + _limit(request, params) for request in requests), default=0)
        if needed > self._context_length:
            raise InputError(
                f"{self._server.title} has a context of {self._context_length} tokens, and a prompt with its response "
                f"needs {needed}. Raise its --max-model-len, or start a new run with a lower data.max_length."
            )

    def _send_adapter(self) -> None:
        """Each version has a new name, since the server caches prompts' keys by it."""
        policy = self._policy
        weights = saving.gather_weights(policy, keep=self._processes.is_main)
        name = self._processes.all_gather([f"forktune-{uuid.uuid4().hex}"])[0]
        self.close()
        self._adapter = name
        if self._processes.is_main:
            (self._folder / name).mkdir(parents=True)
            adapter_saving.save(policy.adapters, policy.trainable, weights, policy.location, self._folder / name)
            event_loop.start(self._server.load_adapter(name, self._folder / name)).result()
        self._processes.barrier()
        self._is_stale = False

    async def _complete(self, request: Request, params: SamplingParams) -> list[Choice]:
        name = self._adapter
        assert name is not None
        body = _UNRESTRICTED | {
            "model": name,
            "prompt": request.prompt.prompt,
            "n": request.count,
            "seed": int(np.random.default_rng(request.seed).integers(2**62)),
            "max_tokens": _limit(request, params),
            "temperature": 0 if params.greedy else params.distribution.temperature,
            "logit_bias": dict.fromkeys(map(str, params.distribution.banned_ids), _BAN),
            "stop_token_ids": sorted({*self._stops.ids, *params.stop_ids}),
            "stop": list(params.stop_strings[:_MOST_STOP_STRINGS]),
            "skip_special_tokens": False,  # a stop string may be one
            "logprobs": 0,
            "return_token_ids": True,
        }
        try:
            return await self._server.complete(body)
        except UnknownAdapter:
            await self._server.load_adapter(name, self._folder / name)
            return await self._server.complete(body)

    def _completion(self, choice: Choice, request: Request, params: SamplingParams) -> Completion:
        """Our own rule says where it ends, so that both samplers agree."""
        assert choice.token_ids and choice.logprobs
        ids, logprobs = choice.token_ids, choice.logprobs.token_logprobs
        vocabulary = len(self._policy.scorer.model.get_output_embeddings().weight)
        if max(ids) >= vocabulary:
            raise InputError(f"{self._server.title} has another vocabulary. Start it on {self._policy.location.base}.")
        for length in range(1, len(ids) + 1):
            if reason := self._stops.finish_reason(ids[:length], request, params):
                return Completion(ids[:length], logprobs[:length], reason)
        # The server has a limit of its own, or a stop token, which stays in the text.
        return Completion(ids, logprobs, "length" if choice.finish_reason == "length" else "stop_string")


def _limit(request: Request, params: SamplingParams) -> int:
    return min(params.max_new_tokens, request.room or params.max_new_tokens)
