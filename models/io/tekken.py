"""Mistral's models whose tokenizer is a tekken.json, which has no chat template and an interface of its own.

transformers converts such a file to an ordinary tokenizer, and mistral-common writes the template that goes with it.
"""

import base64
import importlib.util
import io
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from transformers.integrations.mistral import convert_tekken_tokenizer

from forktune.data.errors import InputError
from forktune.data.example import Message
from forktune.models.files.locate import optional_file


def only_tokenizer_file(source: str | Path, revision: str | None) -> str | None:
    """Return the model's tekken.json, unless it comes with an ordinary tokenizer too."""
    has_ordinary = optional_file(source, "tokenizer.json", revision)
    found = None if has_ordinary else optional_file(source, "tekken.json", revision)
    return None if found is None else str(found)


def tokenizer(path: str) -> Any:
    if importlib.util.find_spec("mistral_common") is None:
        raise InputError(f"The chat format of {path} needs a package: pip install mistral-common.")
    converted = convert_tekken_tokenizer(path)
    if converted.chat_template is None:
        raise InputError(f"mistral-common gives no chat template for {path}. Run pip install -U mistral-common.")
    return converted


class VoxtralChat:
    """Voxtral's processor, with the interface of the others. The template writes one placeholder for each clip."""

    def __init__(self, processor: Any, converted_tokenizer: Any) -> None:
        self._processor = processor
        self.tokenizer = converted_tokenizer
        self.chat_template = converted_tokenizer.chat_template
        self.feature_extractor = processor.feature_extractor
        self.audio_token = processor.audio_token
        self.to_dict = processor.to_dict
        self.to_json_string = processor.to_json_string

    def save_pretrained(self, folder: Path) -> None:
        self._processor.save_pretrained(folder)
        # An adapter's folder has no config.json, by which transformers would know this tokenizer's class.
        (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "MistralCommonBackend"}\n', encoding="utf-8")

    def apply_chat_template(self, conversation: list[Message], tokenize: bool = False, **options: Any) -> Any:
        parts = [
            part for message in conversation if isinstance(message["content"], list) for part in message["content"]
        ]
        conversation = [_in_mistrals_terms(message) for message in conversation]
        if not tokenize:
            return self.tokenizer.apply_chat_template(conversation, tokenize=False, **options)
        options["return_tensors"] = None
        with_placeholders = self.tokenizer.apply_chat_template(conversation, tokenize=True, **options)["input_ids"]
        clips = [self._encode(part["audio"]) for part in parts if part["type"] == "audio"]

        clip_ids = (ids for ids, _ in clips)
        ids: list[int] = []
        for token in with_placeholders:
            ids += next(clip_ids) if token == self._processor.audio_token_id else [token]
        features = {"input_features": torch.cat([features for _, features in clips])} if clips else {}
        return {"input_ids": ids, **features}

    def _encode(self, clip: np.ndarray) -> tuple[list[int], torch.Tensor]:
        """Return a clip's tokens and features, as the model's own processor gives them for a chat of that clip."""
        file = io.BytesIO()
        soundfile.write(file, clip, self.feature_extractor.sampling_rate, format="WAV", subtype="FLOAT")
        part = {"type": "audio", "base64": base64.b64encode(file.getvalue()).decode()}
        inputs = self._processor.apply_chat_template([{"role": "user", "content": [part]}])
        ids = inputs["input_ids"][0].tolist()
        start = ids.index(self.tokenizer.convert_tokens_to_ids("[BEGIN_AUDIO]"))
        return ids[start : start + 1 + ids.count(self._processor.audio_token_id)], inputs["input_features"]


def _in_mistrals_terms(message: Message) -> Message:
    if isinstance(message["content"], str):
        return message
    parts = [{"type": "input_audio"} if part["type"] == "audio" else part for part in message["content"]]
    return message | {"content": parts}
