"""The number that a model behind an OpenAI-style endpoint gives a response."""

import asyncio
import base64
import io
import json
import os
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from PIL import Image

from forktune.data.errors import InputError, first_line
from forktune.data.row import Row
from forktune.engine.config import reward_schema
from forktune.engine.config.reward_schema import JUDGE_KEY_VARIABLE
from forktune.engine.errors import RunFailure
from forktune.engine.rewards import event_loop, judge_text
from forktune.engine.rewards.base import ResponseGroup, Reward, RewardContext

_REFUSED_ROWS_THAT_STOP = 3  # if it has taken none; a single row may just be too long, or filtered


class _Question(NamedTuple):
    place: str
    text: str
    pictures: tuple[str, ...]  # as data URLs


class _Verdict(NamedTuple):
    score: float | None
    said: str  # its reply, or why it refused the request
    was_refused: bool = False


class Judge(Reward):
    def __init__(self, settings: reward_schema.JudgeReward, context: RewardContext) -> None:
        self.settings = settings
        self.context = context
        self.title = f"judge {settings.name} at {settings.url}"
        self._has_taken_a_request = False
        self._refused_places: set[str] = set()

    def __call__(self, groups: Sequence[ResponseGroup]) -> Future[list[float | None]]:
        questions = []
        for group in groups:
            example = group.row.example
            pictures = self._pictures(group.row)
            for response in group.texts:
                text = judge_text.question(self.settings.prompt, example.prompt_text, response, example.columns)
                questions.append(_Question(group.row.place, text, pictures))
        return event_loop.start(self._scores(questions))

    def _pictures(self, row: Row) -> tuple[str, ...]:
        if "audio" in row.example.media:
            self.context.warn_once("judge audio", f"The {self.title} is not sent this data's clips.")
        if "image" not in row.example.media:
            return ()
        return tuple(_data_url(picture) for picture in self.context.renderer.media_of(row)["image"])

    async def _scores(self, questions: list[_Question]) -> list[float | None]:
        verdicts = await self._ask_all(list(dict.fromkeys(questions)))  # equal samples are paid for once, and tie
        failed = [(question, verdict) for question, verdict in verdicts.items() if verdict.score is None]
        self._has_taken_a_request |= any(not verdict.was_refused for verdict in verdicts.values())
        if failed:
            question, verdict = failed[0]
            if not self._has_taken_a_request:
                self._refused_places.update(asked.place for asked in verdicts)
            if len(self._refused_places) >= _REFUSED_ROWS_THAT_STOP:
                raise InputError(f"{question.place}: the {self.title} refused every request: {verdict.said}")
            self.context.warn_once(
                f"judge {self.title}",
                f"The {self.title} gave no score in {len(failed)} of {len(verdicts)} replies, as for "
                f"{question.place}: {verdict.said[-200:]!r}. Such a response gets the mean of its prompt's others, "
                "and the metrics under unscored/ count them.",
            )
        return [verdicts[question].score for question in questions]

    async def _ask_all(self, questions: list[_Question]) -> dict[_Question, _Verdict]:
        import openai  # an extra

        settings = self.settings
        slots = asyncio.Semaphore(settings.concurrency)
        key = os.environ.get(JUDGE_KEY_VARIABLE) or "none"  # the client insists on one, and a local server needs none
        client = openai.AsyncOpenAI(
            base_url=settings.url, api_key=key, timeout=settings.timeout, max_retries=settings.retries
        )

        async def ask_in_turn(question: _Question) -> _Verdict:
            async with slots:
                return await self._ask(client, question)

        try:
            async with client, asyncio.TaskGroup() as group:  # one failure cancels the calls that are still to come
                tasks = {question: group.create_task(ask_in_turn(question)) for question in questions}
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return {question: task.result() for question, task in tasks.items()}

    async def _ask(self, client: Any, question: _Question) -> _Verdict:
        import openai

        pictures = [{"type": "image_url", "image_url": {"url": url}} for url in question.pictures]
        content = [*pictures, {"type": "text", "text": question.text}] if pictures else question.text
        try:
            response = await client.chat.completions.with_raw_response.create(
                model=self.settings.name,
                messages=[{"role": "user", "content": content}],
                extra_body=self.settings.request,
            )
        except openai.BadRequestError as error:  # perhaps of this one response, by a content filter
            return _Verdict(None, _without_key(first_line(error)), was_refused=True)
        except (openai.AuthenticationError, openai.PermissionDeniedError) as error:
            raise InputError(
                f"The {self.title} did not accept the key (status {error.status_code}). Set ${JUDGE_KEY_VARIABLE}."
            ) from None
        except openai.NotFoundError:
            raise InputError(
                f"The {self.title} was not found (status 404). Check its name, and its url, which usually ends in /v1."
            ) from None
        except openai.APIError as error:
            cause = _without_key(first_line(error))
            raise RunFailure(
                f"The {self.title} failed, with retries={self.settings.retries} ({cause:.200}). "
                "Check the server, or give this reward a higher timeout or retries, or a lower concurrency."
            ) from None
        return _verdict(_without_key(response.text))


def _verdict(body: str) -> _Verdict:
    try:
        choice = json.loads(body)["choices"][0]
        reply = choice["message"]["content"]
    except (ValueError, LookupError, TypeError):  # no chat completion at all, such as a proxy's own page
        return _Verdict(None, body)
    if not isinstance(reply, str) or choice.get("finish_reason") == "length":  # a cut reply's numbers are not its score
        return _Verdict(None, f"{reply} (finish_reason {choice.get('finish_reason')})")
    return _Verdict(judge_text.score_in(reply), reply)


def _without_key(text: str) -> str:
    """A server may repeat the key in a message, which would then reach a log."""
    key = os.environ.get(JUDGE_KEY_VARIABLE, "")
    is_secret = len(key) >= 8  # and not a stand-in such as "x", which any text may contain
    return text.replace(key, "***") if is_secret else text


def _data_url(picture: Image.Image) -> str:
    buffer = io.BytesIO()
    picture.save(buffer, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
