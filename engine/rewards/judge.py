"""The number that a model behind an OpenAI-style endpoint gives a response."""

import base64
import io
import math
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np
import soundfile
from PIL import Image

from forktune.data.errors import InputError
from forktune.data.media.video import Video
from forktune.data.row import Row
from forktune.engine import event_loop
from forktune.engine.config import reward_schema
from forktune.engine.errors import RunFailure
from forktune.engine.rewards import judge_text
from forktune.engine.rewards.base import LARGEST_SCORE, Reward, RewardContext, RewardInput
from forktune.engine.rewards.judge_endpoint import Content, Endpoint, Reply

_UNSCORED_ROWS_THAT_STOP = 3  # with no score between them; one or two may just be too long, or filtered
_MAX_PIXELS = 1024 * 1024  # each response's request carries the row's images again
_MAX_VIDEO_PIXELS = 4 * _MAX_PIXELS  # of all its frames
_MAX_LOSSLESS_PIXELS = 256 * 256  # JPEG would blur a small image, and save little


class _Question(NamedTuple):
    place: str
    text: str


class Judge(Reward):
    def __init__(self, settings: reward_schema.JudgeReward, context: RewardContext) -> None:
        self.settings = settings
        self.context = context
        self.endpoint = Endpoint(settings)
        self._has_taken_a_request = False
        self._unscored_places: set[str] = set()  # since the last call that gave any score

    def __call__(self, groups: Sequence[RewardInput]) -> Future[list[float | None]]:
        questions = []
        contents: dict[_Question, Content] = {}  # equal samples are paid for once, and tie
        for group in groups:
            example = group.row.example
            media = self.media_parts(group.row)
            for response in group.texts:
                text = judge_text.question(
                    self.settings.prompt, example.prompt_text, response, example.columns, self.settings.range
                )
                questions.append(_Question(group.row.place, text))
                contents[questions[-1]] = [*media, {"type": "text", "text": text}] if media else text
        return event_loop.start(self._scores(questions, contents))

    def media_parts(self, row: Row) -> list[dict[str, Any]]:
        renderer = self.context.renderer
        sent = {kind: files for kind, files in row.example.media.items() if kind in self.settings.media}
        decoded = renderer.media_of(row.with_example(media=sent))
        parts = [_image_part(image, _MAX_PIXELS) for image in decoded.get("image", [])]
        parts += [_audio_part(clip, renderer.sampling_rate) for clip in decoded.get("audio", [])]
        for video in decoded.get("video", []):
            parts += _video_parts(video)
        return parts

    async def _scores(self, questions: list[_Question], contents: dict[_Question, Content]) -> list[float | None]:
        replies = dict(zip(contents, await self.endpoint.ask_all(list(contents.values())), strict=True))
        scores = {question: self._score(reply) for question, reply in replies.items()}
        self._has_taken_a_request |= any(not reply.was_refused for reply in replies.values())
        unscored = [question for question, score in scores.items() if score is None]
        if len(unscored) < len(scores):
            self._unscored_places.clear()
        else:
            self._unscored_places.update(question.place for question in unscored)
        if unscored:
            self._report(unscored[0].place, replies[unscored[0]], f"{len(unscored)} of {len(scores)}")
        return [scores[question] for question in questions]

    def _score(self, reply: Reply) -> float | None:
        score = judge_text.score_in(reply.text) if reply.is_answer else None
        lowest, highest = self.settings.range or (-LARGEST_SCORE, LARGEST_SCORE)
        return score if score is not None and lowest <= score <= highest else None

    def _report(self, place: str, reply: Reply, count: str) -> None:
        """Stop if the judge no longer works. Otherwise a run would go on with its other rewards alone."""
        title = self.endpoint.title
        said = repr(reply.text[-200:])
        if len(self._unscored_places) < _UNSCORED_ROWS_THAT_STOP:
            self.context.warn_once(
                f"judge {title}",
                f"The {title} gave no score in {count} replies, as for {place}: {said}. Such a response is neither "
                "rewarded nor punished, and the metrics under unscored/ count them.",
            )
        elif self._has_taken_a_request:
            raise RunFailure(
                f"The {title} gave no score for any of the last {len(self._unscored_places)} rows, as for {place}: "
                f"{said}. Check the server, and this reward's prompt and range."
            )
        else:
            raise InputError(
                f"{place}: the {title} refused every request: {reply.text:.400}\n"
                "Check this reward's request. If the judge takes only text, give the reward media: []."
            )


def _video_parts(video: Video) -> list[dict[str, Any]]:
    """Endpoints agree on no form for a video, so it goes as the frames that the policy saw, each after its time."""
    parts = []
    for index, frame in zip(video.indices, video.images, strict=True):
        time = {"type": "text", "text": f"Frame at {index / video.fps:.1f} s:"}
        parts += [time, _image_part(frame, _MAX_VIDEO_PIXELS // len(video.frames))]
    return parts


def _image_part(image: Image.Image, max_pixels: int) -> dict[str, Any]:
    pixels = image.width * image.height
    if pixels > max_pixels:
        shrink = math.sqrt(max_pixels / pixels)
        image = image.resize((max(1, int(image.width * shrink)), max(1, int(image.height * shrink))))
    kind = "png" if pixels <= _MAX_LOSSLESS_PIXELS else "jpeg"
    buffer = io.BytesIO()
    image.save(buffer, kind, quality=90)
    return {"type": "image_url", "image_url": {"url": f"data:image/{kind};base64,{_base64(buffer)}"}}


def _audio_part(samples: np.ndarray, sampling_rate: int) -> dict[str, Any]:
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, sampling_rate, format="WAV")
    return {"type": "input_audio", "input_audio": {"data": _base64(buffer), "format": "wav"}}


def _base64(buffer: io.BytesIO) -> str:
    return base64.b64encode(buffer.getvalue()).decode()
