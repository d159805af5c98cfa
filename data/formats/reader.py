"""Raw rows to examples: each row's conversation, with its media found and put in their places."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from forktune.data import limits
from forktune.data.errors import BadRow, InputError, SkipRow
from forktune.data.example import Example, MediaFile, Message, Need, text_of
from forktune.data.formats import conversations
from forktune.data.formats.columns import ROLES, Columns, known_names, lookup, normalise
from forktune.data.formats.messages import parse_json
from forktune.data.media import decoding
from forktune.data.sources.opening import RawRow, Source
from forktune.data.storage import digest


@dataclass(frozen=True)
class ReadOptions:
    need: Need
    columns: dict[str, str | None] = field(default_factory=dict)
    prefer_by: str | None = None
    media_root: str | None = None
    placeholders: dict[str, str] = field(default_factory=dict)  # the model's own, for each kind of media it takes
    use_corrupted: bool = False
    keep_columns: bool = False  # for rewards
    reward_columns: dict[str, bool] = field(default_factory=dict)  # columns that rewards read: must it be a number?


class Outcome(NamedTuple):
    places: list[str]  # several where rows are paired up
    result: Example | BadRow | SkipRow


class Reader:
    """Reads a source, and keeps a record of the layouts and columns that it met."""

    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self.layouts: set[str] = set()
        self.used: dict[str, str] = {}
        self.seen: set[str] = set()

    def read(self, source: Source) -> Iterator[Outcome]:
        """Yield outcomes that between them account for every row of the source exactly once."""
        options = self.options
        scored: dict[str, list[tuple[str, Example, float]]] = defaultdict(list)
        for raw in source.read(known_names(options.columns)):
            try:
                row = Columns(raw.fields, options.columns)
                self.seen.update(row.by_name)
                ranks = options.need == "pair" or (options.need == "completion" and options.prefer_by is not None)
                if ranks and conversations.is_scored_response(row):
                    score = conversations.response_score(row, options.prefer_by)
                    example = self._example(row, raw, "completion", "scored responses")
                    scored[digest(example.prompt, example.media_digests)].append((raw.place, example, score))
                else:
                    yield Outcome([raw.place], self._example(row, raw, options.need))
            except (BadRow, SkipRow) as problem:
                yield Outcome([raw.place], problem)
            except InputError as error:
                raise InputError(f"{raw.place}: {error}") from None
        for group in scored.values():
            places, examples, scores = zip(*group, strict=True)
            for members, skip in conversations.pair_by_score(list(scores)):
                answers = [examples[index].answers[0] for index in members[: 2 if options.need == "pair" else 1]]
                pair = dataclasses.replace(examples[members[0]], answers=answers)
                yield Outcome([places[index] for index in members], skip or pair)

    def _example(self, row: Columns, raw: RawRow, need: Need, layout: str | None = None) -> Example:
        options = self.options
        conversation = conversations.read_conversation(row, need, options.prefer_by)
        prompt, answers = conversation.prompt, conversation.answers
        _check_text(prompt, answers)
        folder = Path(options.media_root).expanduser() if options.media_root else raw.folder
        files, corrupted = {}, {}
        for kind in decoding.ENDINGS:
            prompt, found = self._attach(kind, row, prompt, folder)
            if found:
                files[kind] = found
            if options.use_corrupted and (own := _listed(row.get(f"corrupted_{kind}s"), kind)):
                if len(own) != len(found):
                    raise BadRow(f"{len(own)} corrupted_{kind}s for {len(found)} {kind}s. Give one for each.")
                corrupted[kind] = [decoding.locate(value, kind, folder) for value in own]
        if not files and not any(text_of(message).strip() for message in prompt if message["role"] != "system"):
            raise BadRow("the prompt is empty. Fill it in, or name the right column with data.columns.prompt=NAME.")
        for name, numeric in options.reward_columns.items():
            value = lookup(row.fields, name)
            if value in (None, "") or (numeric and conversations.as_number(value) is None):
                wanted = "a number" if numeric else "a value"
                raise BadRow(f'a reward needs {wanted} in the column "{name}"; this row has {row.listing}.')
            row.used.setdefault(normalise(name), "reward")
        self.layouts.add(layout or conversation.layout)
        self.used.update(row.used)
        # Rewards get the decoded media instead of these columns, which may hold whole files.
        holds_media = {column for column, role in row.used.items() if role.endswith(("images", "audios"))}
        kept = {key: value for key, value in row.fields.items() if normalise(key) not in holds_media}
        return Example(prompt, answers, conversation.tools, files, corrupted, kept if options.keep_columns else {})

    def _attach(
        self, kind: str, row: Columns, prompt: list[Message], folder: Path
    ) -> tuple[list[Message], list[MediaFile]]:
        """Return the prompt with exactly one slot for each of the row's media of this kind, and those media."""
        role, placeholder = f"{kind}s", self.options.placeholders.get(kind)
        inline = [part["source"] for part in _parts(prompt, kind) if "source" in part]
        values = _listed(row.get(role), kind) or inline
        if role not in self.options.columns:
            _refuse_unclaimed(kind, row)
        if values and placeholder is None:
            raise InputError(
                f"the row has an {kind}, but the model takes none. Choose a model that does, or set "
                f"data.columns.{role}=null to train without the column."
            )
        if placeholder is not None:
            prompt = _mark_slots(prompt, kind, placeholder)
        slots = len(_parts(prompt, kind))
        if values and not slots:
            first = next((message for message in prompt if message["role"] == "user"), prompt[0])
            first["content"] = [{"type": kind} for _ in values] + first["content"]
        elif slots != len(values):
            raise BadRow(
                f"the prompt has {slots} {kind} placeholder(s), but the row has {len(values)} {kind}(s). "
                f"Make them match, or name the column with data.columns.{role}=NAME."
            )
        return prompt, [decoding.locate(value, kind, folder) for value in values]


def _parts(messages: list[Message], kind: str) -> list[dict[str, Any]]:
    return [part for message in messages for part in message["content"] if part["type"] == kind]


def _check_text(prompt: list[Message], answers: list[Message]) -> None:
    if any(_parts(answers, kind) for kind in decoding.ENDINGS):
        raise BadRow("an answer contains media, but only text can be learned. Move them to the prompt.")
    text = "".join(map(text_of, prompt + answers))
    if len(text) > limits.TEXT_CHARACTERS:
        raise BadRow(f"{len(text):,} characters of text, over the limit of {limits.TEXT_CHARACTERS:,}. Split the row.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"the text holds half of a character, {text[error.start]!a}. Remove it.") from None


def _listed(value: Any, kind: str) -> list[Any]:
    if isinstance(value, str) and value.lstrip().startswith(('["', "['", "[]")):  # a list in a CSV cell
        value = parse_json(value, f"{kind}s")
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None or (isinstance(value, str) and not value.strip()) else [value]


def _refuse_unclaimed(kind: str, row: Columns) -> None:
    """Stop at a column of media under a name that we do not know, instead of training without them."""
    for column, value in row.unused.items():
        value = value[0] if isinstance(value, list) and value else value
        # Bytes with no file name could be of either kind.
        anonymous = isinstance(value, Mapping) and value.get("bytes") and not value.get("path")
        name = value.get("path") if isinstance(value, Mapping) else value
        named = isinstance(name, str) and "\n" not in name and name.strip().lower().endswith(decoding.ENDINGS[kind])
        unnamed = kind == "image" and (anonymous or isinstance(value, Image.Image))
        mapped = column in {normalise(theirs) for theirs in row.mapping.values() if theirs}
        outranked = column in ROLES[f"{kind}s"]  # as RLAIF-V's image_path, which is only a label
        claimed = (
            mapped or outranked or column.startswith("corrupted_") or (unnamed and column == row.column_for("audios"))
        )
        if (named or unnamed) and not claimed:
            raise InputError(
                f'the column "{column}" seems to hold {kind}s. Use it with data.columns.{kind}s={column}, '
                f"or leave it out with data.columns.{kind}s={row.column_for(f'{kind}s') or 'null'}."
            )


def _mark_slots(prompt: list[Message], kind: str, placeholder: str) -> list[Message]:
    """Turn each <image> or <audio> in the text, and the model's own placeholder, into a part of that type."""
    marker = re.compile(f"(<{kind}>|{re.escape(placeholder)})")

    def split(part: dict[str, Any]) -> list[dict[str, Any]]:
        if part["type"] != "text":
            return [{"type": kind} if part["type"] == kind else part]
        pieces = marker.split(part["text"])
        marked = [{"type": kind} if index % 2 else {"type": "text", "text": text} for index, text in enumerate(pieces)]
        return [piece for piece in marked if piece.get("text") != ""] or [part]

    return [{**message, "content": [new for part in message["content"] for new in split(part)]} for message in prompt]
