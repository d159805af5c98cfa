"""Whisper's rows. Its clip goes to the encoder and takes no token, and its prompt only says what to do with it.

prompt   <|startoftranscript|><|en|><|transcribe|><|notimestamps|>
answer    Seven.<|endoftext|>
"""

import re
from collections.abc import Collection
from typing import Any

import regex
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TASK_IDS, TO_LANGUAGE_CODE

from forktune.data.errors import BadRow, InputError
from forktune.data.example import Message, ScoredTurn, text_of, with_text
from forktune.data.media.decoding import Decoded
from forktune.data.rendering.answers import RawWriter
from forktune.data.rendering.options import RenderOptions
from forktune.data.rendering.prompts import Prompt, PromptEncoder
from forktune.data.rendering.template import ChatTemplate, Dialect
from forktune.data.rendering.tokens import Tokens

# Whisper begins a transcript with a space, except in the scripts that have none between words.
_UNSPACED = regex.compile(r"$|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Myanmar}]")


def language_code(name: str) -> str | None:
    """Take "German", "de", "de-AT" or "Mandarin Chinese"."""
    first_word = re.split("[-_ ]", name.strip().lower())[0]
    code = TO_LANGUAGE_CODE.get(first_word, first_word)
    return code if code in LANGUAGES else None


class TranscriptionPrompts(PromptEncoder):
    def __init__(self, processor: Any, tokens: Tokens, template: ChatTemplate | None, options: RenderOptions) -> None:
        super().__init__(processor, tokens, template, options)
        self.placeholders = {"audio": "<audio>"}
        self._is_multilingual = options.transcribes == "any language"
        self._tokenizer.clean_up_tokenization_spaces = False  # transformers ignores it, with a warning
        if self._tokenizer.predict_timestamps:
            raise InputError("Whisper is trained without timestamps. Set model.processor.predict_timestamps=false.")
        self._task = self._tokenizer.task or "transcribe"
        if self._task not in (TASK_IDS if self._is_multilingual else ["transcribe"]):
            raise InputError(f"model.processor.task: this model cannot {self._task}. Set it to transcribe.")

    def encode(self, messages: list[Message], tools: list[Any] | None, dialect: Dialect, chat_media: Decoded) -> Prompt:
        if len(messages) > 1 or tools or text_of(messages[0]).strip():
            raise BadRow(
                "Whisper reads no prompt, system prompt or chat, and only hears a clip. Remove data.prompt and "
                "data.system, and leave the row's own text out, as with data.ignore=[prompt]."
            )
        clips = chat_media.get("audio", [])
        if len(clips) != 1:
            raise BadRow(f'Whisper hears one clip, and the row has {len(clips)}. Give one in a column "audio".')
        self.check_audio_length(clips[0])
        task = [self._language(messages[0]), self._task] if self._is_multilingual else []
        ids = [self._tokens.added[f"<|{name}|>"] for name in ("startoftranscript", *task, "notimestamps")]
        features = self._processor.feature_extractor(clips[0], sampling_rate=self.sampling_rate, return_tensors="pt")
        return Prompt(ids, {"input_features": features["input_features"]})  # [1, mel bins, frames]

    def _language(self, message: Message) -> str:
        """At inference Whisper can detect it. In training, a guess would teach it the clip as another language."""
        name = self._tokenizer.language or message.get("language")
        if name is None:
            raise InputError(
                "Whisper must be told which language is spoken. Set model.processor.language=en, or to whichever it "
                'is, or give each row a column "language".'
            )
        code = language_code(name)
        if code is None or f"<|{code}|>" not in self._tokens.added:
            mistake = InputError if self._tokenizer.language else BadRow
            raise mistake(
                f'Whisper has no language "{name:.40}". Set model.processor.language to the nearest that it has, by a '
                "name such as german or a code such as de."
            )
        return code


class TranscriptWriter(RawWriter):
    def __init__(
        self, template: ChatTemplate | None, tokens: Tokens, stop_ids: Collection[int], placeholders: Collection[str]
    ) -> None:
        super().__init__(tokens, placeholders)

    def ids(self, turn: ScoredTurn, tools: list[Any] | None, dialect: Dialect, is_sampled: bool) -> list[int]:
        text = text_of(turn.message).strip()
        spaced = with_text(turn.message, text if _UNSPACED.match(text) else f" {text}")
        ids = super().ids(turn._replace(message=spaced), tools, dialect, is_sampled)
        if max(ids) > self.end_of_turn and not is_sampled:  # languages, tasks and timestamps all come after it
            token = self._tokens.tokenizer.convert_ids_to_tokens(max(ids))
            raise BadRow(f"the transcript contains Whisper's own token {token}. Give only the words.")
        return ids

    def text(self, ids: list[int]) -> str:
        return super().text(ids).removeprefix(" ")
