"""Calls to a judge's OpenAI-style endpoint: its key, the time limit, retries, and what each failure means."""

import asyncio
import contextlib
import json
import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from forktune.data.errors import InputError, first_line
from forktune.data.log import log
from forktune.engine.config import reward_schema
from forktune.engine.errors import RunFailure

Content = str | list[dict[str, Any]]  # of a user's message

_REFUSALS = (400, 413, 422)  # perhaps of this one request, which is too long or was filtered
_WORTH_RETRYING = (408, 409, 429)  # and every status from 500
_BACKOFF = 4  # the waits are about 1, 4, 16 and 60 seconds, which outlasts a short outage
_LONGEST_WAIT = 60


class Reply(NamedTuple):
    text: str  # the judge's answer, or else what came in its place
    is_answer: bool = False
    was_refused: bool = False


class Endpoint:
    def __init__(self, settings: reward_schema.JudgeReward) -> None:
        self.settings = settings
        self.title = f"judge {settings.name} at {settings.url}"
        self._key = settings.api_key()
        self._request = dict(settings.request)

    async def ask_all(self, contents: Sequence[Content]) -> list[Reply]:
        import openai  # an extra

        from forktune.engine.openai_client import headers_without_account

        slots = asyncio.Semaphore(self.settings.concurrency)
        key = self._key or "none"  # without one, the client would send $OPENAI_API_KEY
        client = openai.AsyncOpenAI(
            base_url=self.settings.url,
            api_key=key,
            default_headers=None if self.settings.is_openai else headers_without_account(key),
            # Its own limit is on each read, so a reply that trickles in would never reach it.
            timeout=None,
            max_retries=0,
        )

        async def ask_in_turn(content: Content) -> Reply:
            async with slots:
                return await self._ask(client, content)

        try:
            async with client, asyncio.TaskGroup() as group:  # one failure cancels the calls that are still to come
                tasks = [group.create_task(ask_in_turn(content)) for content in contents]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _ask(self, client: Any, content: Content) -> Reply:
        import openai

        for attempt in range(self.settings.retries + 1):
            headers: Mapping[str, str] = {}
            try:
                async with asyncio.timeout(self.settings.timeout):
                    return _reply_in(self._without_key(await self._post(client, content)))
            except TimeoutError:
                cause = "Request timed out"
            except openai.APIStatusError as error:
                cause = self._without_key(first_line(error))
                if error.status_code in _REFUSALS:
                    return Reply(cause, was_refused=True)
                if error.status_code < 500 and error.status_code not in _WORTH_RETRYING:
                    raise InputError(f"The {self.title} {self._mistake(error.status_code, cause)}") from None
                headers = error.response.headers
            except openai.APIError as error:
                cause = self._without_key(first_line(error))
            if attempt < self.settings.retries:
                await asyncio.sleep(seconds_to_wait(attempt, headers))
        raise RunFailure(
            f"The {self.title} failed, with retries={self.settings.retries} ({cause:.200}). "
            "Check the server, or give this reward a higher timeout or retries, or a lower concurrency."
        )

    async def _post(self, client: Any, content: Content) -> str:
        import openai

        request = dict(self._request)
        try:
            response = await client.chat.completions.with_raw_response.create(
                model=self.settings.name, messages=[{"role": "user", "content": content}], extra_body=request
            )
        except openai.BadRequestError as error:
            # OpenAI's reasoning models refuse our default temperature, and every other but their own.
            if error.param != "temperature" or request.get("temperature") != 0:
                raise
            if self._request.pop("temperature", None) is not None:
                log.info(f"The {self.title} does not take a temperature of 0, so it samples at its own.")
            return await self._post(client, content)
        return response.text

    def _mistake(self, status: int, cause: str) -> str:
        if status in (401, 403):
            variable = self.settings.key_variable
            fix = f"Set ${variable}." if variable else "Put its key in a variable, and name that in its api_key_env."
            return f"did not accept the key (status {status}). {fix}"
        if status == 404:
            return "was not found (status 404). Check its name, and its url, which usually ends in /v1."
        return f"refuses to answer ({cause:.200}). Check its url, and your account there."

    def _without_key(self, text: str) -> str:
        """A server may repeat the key in a message, which would then reach a log."""
        is_secret = len(self._key) >= 8  # and not a stand-in such as "x", which any text may contain
        return text.replace(self._key, "***") if is_secret else text


def seconds_to_wait(attempt: int, headers: Mapping[str, str]) -> float:
    """Return what the server asks for, or else a backoff, with jitter so that the calls do not return together."""
    for name, unit in (("retry-after-ms", 1e-3), ("retry-after", 1)):
        with contextlib.suppress(KeyError, ValueError):
            if (seconds := float(headers[name]) * unit) > 0:
                return min(seconds, _LONGEST_WAIT)
    return min(_BACKOFF**attempt, _LONGEST_WAIT) * random.SystemRandom().uniform(0.75, 1)


def _reply_in(body: str) -> Reply:
    try:
        choice = json.loads(body)["choices"][0]
        text = choice["message"]["content"]
    except (ValueError, LookupError, TypeError, RecursionError):  # no chat completion, such as a proxy's own page
        return Reply(body)
    if not isinstance(text, str) or choice.get("finish_reason") == "length":  # a cut reply's numbers are not its score
        return Reply(f"{text} (finish_reason {choice.get('finish_reason')})")
    return Reply(text, is_answer=True)
