"""A prompt's ids and media tensors, from the model's own processor, exactly as at inference."""

import contextlib
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from forktune.data.errors import BadRow, SkipRow, first_line
from forktune.data.example import Message, parts_of, text_of
from forktune.data.media.audio import longer_than_window
from forktune.data.media.decoding import Decoded
from forktune.data.media.modalities import MODALITIES, video_options
from forktune.data.rendering.backend import is_standard
from forktune.data.rendering.options import RenderOptions
from forktune.data.rendering.template import TEMPLATE_ERRORS, ChatTemplate, Dialect
from forktune.data.rendering.tokens import Tokens, all_text, any_of

_PER_TOKEN_OUTPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "labels")
_STRUCTURAL_TOKEN = (
    "the prompt's text contains one of the model's special tokens, which this processor cannot read as plain text. "
    "Remove it."
)


class Prompt(NamedTuple):
    ids: list[int]
    media: dict[str, Tensor]


class PromptEncoder:
    def __init__(self, processor: Any, tokens: Tokens, template: ChatTemplate | None, options: RenderOptions) -> None:
        self._processor = processor
        self._tokenizer = tokens.tokenizer
        self._tokens = tokens
        self._template = template
        self._is_standard = is_standard(processor) and not processor.split_special_tokens
        source = "".join(template.sources) if template and options.writer is None else ""  # a stored run keeps its ids
        self._markup = any_of(token for token in tokens.added if token in source)
        self._two_starts = [tokens.tokenizer.bos_token_id] * 2
        self._image_processor: Any = getattr(processor, "image_processor", None)
        self._max_audio_samples = options.max_audio_samples
        self._extractor = getattr(processor, "feature_extractor", None)
        self._needs_image = options.processor_needs_image
        self.sampling_rate: int = getattr(self._extractor, "sampling_rate", 16_000)
        self.placeholders: dict[str, str] = {}  # the model's token for each kind of media that it takes
        for kind, modality in MODALITIES.items():
            token = getattr(processor, f"{kind}_token", None)
            if token and hasattr(processor, modality.processor_part) and kind not in options.missing_media:
                self.placeholders[kind] = str(token)
        self._frames_are_images = options.frames_are_images
        # The token that stands for each kind in a prompt's ids. SmolVLM's <video> is only text, and never does.
        self.media_tokens = dict(self.placeholders)
        if options.frames_are_images and "video" in self.placeholders:
            self.media_tokens["video"] = self.placeholders["image"]

    def has_structural(self, messages: list[Message], tools: list[Any] | None) -> bool:
        """Say whether the user wrote a structural token anywhere: in text, reasoning, a tool call or a tool."""
        found_in = self._tokens.has_structural
        # Markup such as Qwen's </tool_response> is a token without being special, and a result may be anybody's text.
        if any(self._markup.search(text_of(message)) for message in messages if message["role"] == "tool"):
            return True
        if not found_in(all_text([messages, tools])):  # as in nearly every row
            return False
        others = [message for message in messages if message["role"] != "assistant"]
        return found_in(all_text([others, tools])) or found_in(all_text(messages), is_assistant=True)

    @contextlib.contextmanager
    def for_ids_only(self) -> Iterator[None]:
        """Within this, images are resized by the cheapest filter. Their ids depend on sizes, and not on pixels."""
        image_processor = self._image_processor
        if getattr(image_processor, "resample", None) is None:
            yield
            return
        with self._tokens.lock:  # so that no other thread gets such pixels
            own_filter = image_processor.resample
            image_processor.resample = Image.Resampling.NEAREST
            try:
                yield
            finally:
                image_processor.resample = own_filter

    def encode(self, messages: list[Message], tools: list[Any] | None, dialect: Dialect, chat_media: Decoded) -> Prompt:
        """`chat_media` is that of the whole chat, of which these messages may be only the start."""
        media = {kind: values[: len(parts_of(messages, kind))] for kind, values in chat_media.items()}
        media = {kind: values for kind, values in media.items() if values}
        for clip in media.get("audio", []):
            self.check_audio_length(clip)
        has_structural = self.has_structural(messages, tools)
        if self._frames_are_images and {"image", "video"} <= media.keys():
            raise BadRow("this model takes either images or videos in a row, and not both. Leave one kind out.")
        try:
            with self._tokens.lock:
                if self._template is None:
                    inputs = self._raw(messages, tools, media, has_structural)
                elif self._is_standard and not (media or has_structural):
                    # In two steps, so that the answers find the prompt rendered.
                    text = self._template.render(messages, tools, dialect, generation_prompt=True)
                    inputs = {"input_ids": self._tokens.encode_rendered(text)}
                else:
                    arguments = self._template.arguments(messages, tools, dialect, media)
                    inputs = self._templated(arguments, media, has_structural)
        except (*TEMPLATE_ERRORS, NotImplementedError) as error:
            if has_structural:
                raise BadRow(_STRUCTURAL_TOKEN) from None
            raise BadRow(f"the model's processor refuses this prompt: {first_line(error)}") from None

        ids = inputs["input_ids"]
        ids = ids[0].tolist() if isinstance(ids, Tensor) else ids
        if ids[:2] == self._two_starts:  # one from the template, and one from the tokenizer
            ids = ids[1:]
        if not ids:
            raise BadRow("the prompt has no tokens. Fill it in.")
        for kind in media:
            if self._tokenizer.convert_tokens_to_ids(self.media_tokens[kind]) not in ids:
                raise BadRow(f"the chat template leaves out the {kind}. Give a model.chat_template that shows it.")
        tensors = {key: torch.as_tensor(value) for key, value in inputs.items() if key not in _PER_TOKEN_OUTPUTS}
        if "video_second_per_grid" in tensors:  # Qwen-Omni's processor takes every video to have two frames a second
            frames_per_grid = self._processor.video_processor.temporal_patch_size
            seconds = [frames_per_grid * video.seconds / len(video.frames) for video in media["video"]]
            tensors["video_second_per_grid"] = torch.tensor(seconds)
        return Prompt(ids, tensors)

    def encode_unprocessed(self, messages: list[Message], tools: list[Any] | None, dialect: Dialect) -> list[int]:
        """Return the ids with each medium as the template writes it, which is how a server takes them."""
        with self._tokens.lock:
            if self._template is None:
                return self._tokens.encode_raw_prompt(self._raw_text(messages[0]))
            arguments = self._template.arguments(messages, tools, dialect)
            has_structural = self.has_structural(messages, tools)
            return self._templated(arguments, {}, has_structural, text_only=True)["input_ids"]

    def _raw_text(self, message: Message) -> str:
        return "".join(self.placeholders.get(part["type"]) or part["text"] for part in message["content"])

    def _templated(
        self, arguments: dict[str, Any], media: Decoded, has_structural: bool, text_only: bool = False
    ) -> Any:
        text_only |= self._processor is self._tokenizer or (not media and self._needs_image)
        if "video" in media:
            arguments["processor_kwargs"] = video_options(media["video"])
        with self._tokens.sparing_live_tokens() if has_structural else contextlib.nullcontext():
            return (self._tokenizer if text_only else self._processor).apply_chat_template(
                **arguments,
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors=None if text_only else "pt",
                sanitize_control_tokens=has_structural,
            )

    def _raw(self, messages: list[Message], tools: list[Any] | None, media: Decoded, has_structural: bool) -> Any:
        if len(messages) > 1 or tools:
            raise BadRow(
                "the row has a chat, a system prompt or tools, but the model has no chat template. "
                "Give it one with model.chat_template."
            )
        text = self._raw_text(messages[0])
        if has_structural and (media or self._needs_image):
            raise BadRow(_STRUCTURAL_TOKEN)
        if media:
            arguments = {"text": [text], "return_tensors": "pt"}
            for kind, values in media.items():
                arguments |= MODALITIES[kind].processor_arguments(values, self.sampling_rate)
            return self._processor(**arguments)
        if self._needs_image:  # what its processor writes after the images
            text = f"{self._tokenizer.bos_token}{text}\n"
            return self._tokenizer(text, split_special_tokens=False, verbose=False)
        return {"input_ids": self._tokens.encode_raw_prompt(text)}

    def check_audio_length(self, clip: Sized) -> None:
        samples = len(clip)
        seconds = samples / self.sampling_rate
        window = self._max_audio_samples or samples
        if samples > window:  # the extractor would cut it without a word
            raise longer_than_window(seconds, window / self.sampling_rate)
        if samples <= 2 * getattr(self._extractor, "hop_length", 0):  # fewer than three frames pool to nothing
            raise SkipRow("a clip is too short to give a token", f"the clip lasts {seconds:.3f} s")
