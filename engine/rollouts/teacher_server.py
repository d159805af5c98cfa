"""A teacher behind a stock `vllm serve`, which gives the log-prob of each token of a prompt."""

import asyncio
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from forktune.data import progress
from forktune.data.errors import InputError
from forktune.data.fork import Answer, Fork
from forktune.data.rendering.renderer import Renderer
from forktune.engine import event_loop
from forktune.engine.rollouts.vllm_server import VllmServer


class TeacherServer:
    def __init__(self, address: str, name: str, renderer: Renderer) -> None:
        """`name` is the teacher's, whose tokenizer and template `renderer` has."""
        self._server = VllmServer(address, "teacher.server")
        self._name = name
        self._renderer = renderer
        self._served: dict[str, Any] | None = None

    def logprobs(self, forks: Sequence[Fork]) -> list[Tensor]:
        """Return those of each fork's scored tokens, [tokens], one answer after another."""
        with progress.task("Waiting for the teacher's server", on_every_rank=True):
            self._served = self._served or self._model()
            replies = [event_loop.start(self._of_fork(fork)) for fork in forks]  # all at once, for it to batch
            try:
                return [reply.result() for reply in replies]
            finally:
                for reply in replies:
                    reply.cancel()

    def _model(self) -> dict[str, Any]:
        models = event_loop.start(self._server.models()).result()
        named = [model for model in models if self._name in (model["id"], model.get("root"))]
        if not named and len(models) > 1:
            listing = ", ".join(model["id"] for model in models)
            raise InputError(f"{self._server.title} has {listing}. Start it with --served-model-name {self._name}.")
        return (named or models)[0]

    async def _of_fork(self, fork: Fork) -> Tensor:
        by_answer = await asyncio.gather(*(self._of_answer(fork.prompt, answer) for answer in fork.answers))
        return torch.tensor([logprob for own in by_answer for logprob in own])

    async def _of_answer(self, prompt: list[int], answer: Answer) -> list[float]:
        assert self._served is not None
        request = {"model": self._served["id"], "prompt": prompt + answer.ids, "max_tokens": 1, "prompt_logprobs": 0}
        by_position = await self._server.prompt_logprobs(request)
        try:
            entries = [by_position[len(prompt) + at][str(answer.ids[at])] for at in answer.scored_positions]
            logprobs = [float(entry["logprob"]) for entry in entries]
        except (LookupError, TypeError, ValueError):
            raise InputError(
                f"{self._server.title} gives no prompt_logprobs as vLLM does. Check teacher.server."
            ) from None
        for token, entry in zip(answer.scored_ids, entries, strict=True):
            own, theirs = self._renderer.text([token]).strip(), str(entry.get("decoded_token") or "").strip()
            if own.isascii() and own.isalnum() and theirs and theirs != own:  # other tokens decode by their neighbours
                raise InputError(f"{self._server.title} has another vocabulary. Start it on {self._name}.")
        return logprobs
