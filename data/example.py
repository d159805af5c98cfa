"""A row in our own form, before it is tokenised. This module is light enough to import before torch."""

import copy
import dataclasses
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from forktune.data import column_values

# {"role": ..., "content": [{"type": "text", "text": ...} | {"type": "image" | "audio" | "video"}]}, and any
# other keys that the data had, such as "tool_calls".
Message = dict[str, Any]

# The keys under which transformers finds a message's reasoning. The first is the standard one.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_EXCERPT = 300  # characters

# What a method needs from a row: answers to compare, one answer, answers that are good or bad, or none.
# To score a row takes whichever "answers" it has.
Need = Literal["pair", "completion", "labelled", "prompt", "answers"]


class Stretch(NamedTuple):
    """The part of a clip or a video that a row uses, in seconds."""

    offset: float
    duration: float | None  # None goes to the end


class FrameSampling(NamedTuple):
    fps: float = 2.0
    max_frames: int = 32


class MediaFile(NamedTuple):
    """An image, audio clip or video: in a file of the user's, or inline, as bytes that the row itself held."""

    path: str  # empty where it is inline, or a list of frames
    digest: str
    offset: int | None = None  # where inline bytes are in the file of prepared rows
    content: bytes | None = None  # those bytes, while the row is in use
    max_pixels: int | None = None  # an image or a frame is scaled down to this on decoding
    stretch: Stretch | None = None
    sampling: FrameSampling | None = None  # of a video
    frames: Sequence["MediaFile"] = ()  # of a video that is given as images

    @property
    def identity(self) -> str:
        """Names what the row shows or plays. `digest` names the file, of which two rows may use different parts."""
        return self.digest if self.stretch is None else f"{self.digest} {tuple(self.stretch)}"

    @property
    def decoded_key(self) -> str:
        """Names what decoding gives, for results that are cached."""
        key = self.identity if self.max_pixels is None else f"{self.identity} within {self.max_pixels}"
        return key if self.sampling is None else f"{key} at {tuple(self.sampling)}"

    @classmethod
    def from_json(cls, stored: list[Any]) -> "MediaFile":
        file = cls(*stored)
        return file._replace(
            stretch=file.stretch and Stretch(*file.stretch),
            sampling=file.sampling and FrameSampling(*file.sampling),
            frames=tuple(map(cls.from_json, stored[-1])),
        )


class Candidate(NamedTuple):
    """The messages of one candidate after the prompt: usually one assistant turn, but perhaps the rest of a chat."""

    messages: list[Message]
    scored: list[int]  # the indices of the assistant turns that are learned

    @property
    def text(self) -> str:
        return transcript(self.messages)

    def last_turn_only(self) -> "Candidate":
        return Candidate(self.messages, self.scored[-1:])


class ScoredTurn(NamedTuple):
    candidate: int
    context: list[Message]  # all that comes before it
    message: Message


@dataclass(frozen=True)
class Example:
    prompt: list[Message]
    candidates: list[Candidate]  # [chosen, rejected], ranked answers from the best, [completion] or []
    tools: list[Any] | None = None
    media: dict[str, list[MediaFile]] = field(default_factory=dict)  # by their kind, in the chat's order
    corrupted: dict[str, list[MediaFile]] = field(default_factory=dict)  # the user's own, to compare `media` with
    columns: dict[str, Any] = field(default_factory=dict)  # the row as it was read, for rewards
    ranked_pairs: list[tuple[int, int]] | None = None  # of more than two candidates: each better one with a worse
    labels: list[bool] | None = None  # for KTO: whether each candidate is good
    was_chat: bool = False  # the data had the prompt as messages, and not as one string
    teacher_media: dict[str, list[MediaFile]] = field(default_factory=dict)  # shown to a teacher in place of `media`
    is_media_pair: bool = False  # the rejected answer is shown `corrupted`, and may be the chosen one's very text
    is_document: bool = False  # plain text, held as its one candidate. It has no prompt, and gets no chat template.

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """The candidates that are compared, the better first."""
        if self.ranked_pairs is not None:
            return self.ranked_pairs
        return [(0, 1)] if len(self.candidates) == 2 else []

    @property
    def prompt_text(self) -> str:
        """A document goes by its beginning."""
        return self.messages[0]["content"][0]["text"][:_EXCERPT] if self.is_document else transcript(self.prompt)

    @property
    def messages(self) -> list[Message]:
        """Those of the prompt, and then those of each candidate."""
        return self.prompt + [message for candidate in self.candidates for message in candidate.messages]

    @property
    def media_digests(self) -> list[str]:
        return [file.identity for files in self.media.values() for file in files]

    def scored_turns(self) -> Iterator[ScoredTurn]:
        for number, candidate in enumerate(self.candidates):
            for index in candidate.scored:
                yield ScoredTurn(number, self.prompt + candidate.messages[:index], candidate.messages[index])

    def with_responses(self, responses: Sequence[str | Message]) -> Self:
        """Return the example with other answers, each of them one turn, in place of the first scored one."""
        first_turn = next(self.scored_turns(), None)
        prompt = self.prompt if first_turn is None else first_turn.context
        turns = [text_message("assistant", one) if isinstance(one, str) else one for one in responses]
        candidates = [Candidate([turn], [0]) for turn in turns]
        return dataclasses.replace(
            self, prompt=prompt, candidates=candidates, ranked_pairs=None, labels=None, is_media_pair=False
        )

    def with_media_of(self, kinds: Collection[str]) -> Self:
        """Return the example without its other kinds of media. Only the prompt's are looked at."""
        prompt = []
        for message in self.prompt:
            parts = [part for part in message["content"] if part["type"] in ("text", *kinds)]
            prompt.append({**message, "content": parts})
        media = {kind: files for kind, files in self.media.items() if kind in kinds}
        return dataclasses.replace(self, prompt=prompt, media=media)

    def with_each_file(self, change: Callable[[MediaFile], MediaFile]) -> Self:
        """Return the example with `change` applied to each of its files, and to each frame that is one."""

        def with_frames(file: MediaFile) -> MediaFile:
            return change(file)._replace(frames=tuple(map(change, file.frames)))

        def changed(media: dict[str, list[MediaFile]]) -> dict[str, list[MediaFile]]:
            return {kind: [with_frames(file) for file in files] for kind, files in media.items()}

        return dataclasses.replace(
            self,
            media=changed(self.media),
            corrupted=changed(self.corrupted),
            teacher_media=changed(self.teacher_media),
        )

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"columns": column_values.to_json(self.columns)}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        fields = {**stored, "candidates": [Candidate(*candidate) for candidate in stored["candidates"]]}
        fields["columns"] = column_values.from_json(stored["columns"])
        fields["ranked_pairs"] = stored["ranked_pairs"] and [tuple(pair) for pair in stored["ranked_pairs"]]
        for key in ("media", "corrupted", "teacher_media"):
            fields[key] = {kind: [*map(MediaFile.from_json, files)] for kind, files in stored[key].items()}
        return cls(**fields)


def text_message(role: str, text: str) -> Message:
    return {"role": role, "content": [{"type": "text", "text": text}]}


def with_text(message: Message, text: str) -> Message:
    return {**message, "content": [{"type": "text", "text": text}]}


def text_of(message: Message) -> str:
    return "".join(part["text"] for part in message["content"] if part["type"] == "text")


def reasoning_of(message: Message) -> str:
    return next((str(message[key]) for key in REASONING_KEYS if message.get(key)), "")


def parts_of(messages: list[Message], kind: str) -> list[dict[str, Any]]:
    return [part for message in messages for part in message["content"] if part["type"] == kind]


def with_media(messages: list[Message], media: Mapping[str, Iterable[Any]]) -> list[Message]:
    """Return the messages as people write them: a lone text as a string, and each of `media` in its part."""
    queues = {kind: iter(values) for kind, values in media.items()}

    def content(message: Message) -> Any:
        parts = message["content"]
        if all(part["type"] == "text" for part in parts):
            return text_of(message)
        return [one | {one["type"]: next(queues[one["type"]])} if one["type"] in queues else {**one} for one in parts]

    return [copy.deepcopy(message) | {"content": content(message)} for message in messages]


def text_with_calls(message: Message) -> str:
    """Return the text, and then a line for each tool call, as in `tool call: add({"a": 1})`."""
    lines = [text] if (text := text_of(message)) else []
    for call in message.get("tool_calls", []):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        lines.append(f"tool call: {call['function']['name']}({arguments})")
    return "\n".join(lines)


def transcript(messages: list[Message]) -> str:
    """Return the text and tool calls of a single turn, or of several with their roles."""
    if len(messages) == 1:
        return text_with_calls(messages[0])
    return "\n\n".join(f"{message['role']}: {text_with_calls(message)}" for message in messages)


class UnprocessedPrompt(NamedTuple):
    """A prompt before the processor has seen its media, so that each still has only its placeholder."""

    ids: list[int]
    files: dict[str, list[MediaFile]]
