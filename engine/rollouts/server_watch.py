"""Telling a busy vLLM server from a hung one. A reply may rightly take an hour, so no limit on its time can."""

import asyncio
import contextlib
import re
import time
from collections.abc import Awaitable
from typing import Any

import openai

SECONDS_WITHOUT_PROGRESS = 300.0
_SECONDS_BETWEEN_LOOKS = 15.0
_SECONDS_FOR_A_REPLY = 3600.0  # from a server that counts no tokens, and is only known to be up
_TOKEN_COUNTS = re.compile(r"^vllm:(?:prompt|generation)_tokens_total\b.*", re.M)


class Hung(Exception):
    pass


class Watch:
    """A server makes progress when it replies to anything, or when its /metrics count more tokens."""

    def __init__(self, client: Any) -> None:
        self._client = client.with_options(max_retries=0, timeout=_SECONDS_BETWEEN_LOOKS)
        self._counts: list[str] = []
        self._looked = self._progressed = self._was_up = 0.0

    async def reply_to(self, request: Awaitable[Any], counts_tokens: bool = True) -> Any:
        """`counts_tokens` is false for work that makes none, such as reading weights."""
        started = time.monotonic()
        reply = asyncio.ensure_future(request)
        try:
            while not (await asyncio.wait([reply], timeout=_SECONDS_BETWEEN_LOOKS))[0]:
                await self._look()
                now = time.monotonic()
                has_no_counts = not (counts_tokens and self._counts)
                is_trusted = has_no_counts and now - max(started, self._progressed) < _SECONDS_FOR_A_REPLY
                last_sign = max(started, self._progressed, self._was_up if is_trusted else 0)
                if now - last_sign > SECONDS_WITHOUT_PROGRESS and not reply.done():
                    raise Hung
            self._progressed = time.monotonic()
            return reply.result()
        finally:
            reply.cancel()

    async def _look(self) -> None:
        if time.monotonic() - self._looked < _SECONDS_BETWEEN_LOOKS:  # another request has just looked
            return
        self._looked = time.monotonic()
        counts = []
        with contextlib.suppress(openai.APIError):
            await self._client.get("/health", cast_to=str)
            self._was_up = time.monotonic()
            counts = _TOKEN_COUNTS.findall(await self._client.get("/metrics", cast_to=str))
        if counts and counts != self._counts:
            self._counts, self._progressed = counts, time.monotonic()
