"""A row in our own form, before and after tokenising."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from forktune.data.answer import Answer

# {"role": ..., "content": [{"type": "text", "text": ...} | {"type": "image"} | {"type": "audio"}]}, and any other
# keys that the data had, such as "tool_calls".
Message = dict[str, Any]

# What a method needs from a row: two answers, one, or none.
Need = Literal["pair", "completion", "prompt"]


class MediaFile(NamedTuple):
    path: str
    digest: str


@dataclass(frozen=True)
class Example:
    prompt: list[Message]
    answers: list[Message]  # [chosen, rejected], [completion] or []
    tools: list[Any] | None = None
    media: dict[str, list[MediaFile]] = field(default_factory=dict)  # by "image" and "audio"
    corrupted: dict[str, list[MediaFile]] = field(default_factory=dict)  # the user's own, for mDPO
    columns: dict[str, Any] = field(default_factory=dict)  # the row as it was read, for rewards

    @property
    def prompt_text(self) -> str:
        """The text of a single turn, or a transcript of several."""
        if len(self.prompt) == 1:
            return text_of(self.prompt[0])
        return "\n\n".join(f"{message['role']}: {text_of(message)}" for message in self.prompt)

    def with_answers(self, texts: list[str]) -> Self:
        return dataclasses.replace(self, answers=[text_message("assistant", text) for text in texts])

    def with_media_of(self, kinds: Collection[str]) -> Self:
        """Return the example without its other kinds of media."""
        prompt = []
        for message in self.prompt:
            parts = [part for part in message["content"] if part["type"] in ("text", *kinds)]
            prompt.append({**message, "content": parts})
        media = {kind: files for kind, files in self.media.items() if kind in kinds}
        return dataclasses.replace(self, prompt=prompt, media=media)

    @property
    def media_digests(self) -> list[str]:
        return [file.digest for files in self.media.values() for file in files]


@dataclass(frozen=True)
class Row:
    """An example with its token ids. Its media stay on disk until a step needs them."""

    place: str  # "pairs.jsonl, line 3"
    example: Example
    prompt_ids: list[int]
    answers: list[Answer]
    index: int = 0  # among the usable rows of its source; randomness is drawn from it

    @property
    def tokens(self) -> int:
        return len(self.prompt_ids) + sum(len(answer) for answer in self.answers)

    def description(self) -> dict[str, Any]:
        """Return the prompt as the logs show it."""
        media = {f"{kind}s": [file.path for file in files] for kind, files in self.example.media.items()}
        return {"place": self.place, "prompt": self.example.prompt_text, **media}

    def sample_record(self, split: str, response: str, **rewards: Any) -> dict[str, Any]:
        """Return a line for samples.jsonl. `split` is "train" or "eval"."""
        return {"split": split, **self.description(), "response": response, **rewards}

    def to_json(self) -> dict[str, Any]:
        answers = [answer.to_json() for answer in self.answers]
        return {**vars(self), "example": vars(self.example), "answers": answers}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        example = stored["example"]
        for key in ("media", "corrupted"):
            example[key] = {kind: [MediaFile(*file) for file in files] for kind, files in example[key].items()}
        answers = [Answer.from_json(answer) for answer in stored["answers"]]
        return cls(**{**stored, "example": Example(**example), "answers": answers})


def text_message(role: str, text: str) -> Message:
    return {"role": role, "content": [{"type": "text", "text": text}]}


def text_of(message: Message) -> str:
    return "".join(part["text"] for part in message["content"] if part["type"] == "text")
