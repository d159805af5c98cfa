"""What decides a model's token ids, beside its processor."""

import datetime
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from forktune.data.rendering.answers import AnswerWriter


@dataclass(frozen=True)
class RenderOptions:
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    date: datetime.date = field(default_factory=lambda: datetime.date.today())  # for a template that prints it
    # Takes the place of `answers.answer_writer`. Its repr is part of the cache's key.
    writer: Callable[..., "AnswerWriter"] | None = None

    # The rest is what `models/` knows of the model.
    stop_ids: tuple[int, ...] = ()  # those of the model's generation config
    embedding_rows: int = 2**31  # a tokenizer may know more tokens than its model
    bidirectional_prompt: bool = False  # the model reads a prompt both ways, so no turn can continue another
    processor_needs_image: bool = False  # it refuses a prompt without an image, but its tokenizer does not
    missing_media: tuple[str, ...] = ()  # the kinds that the processor takes, and the model does not
    frames_are_images: bool = False  # a video has no tokens or tensors of its own, and takes those of images
    transcribes: Literal["English", "any language"] | None = None  # it is Whisper
    max_audio_samples: int | None = None  # in samples
