"""Raw rows to examples: each row's conversation, with its media found and put in their places."""

import dataclasses
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from forktune.data import column_values, limits, split_groups
from forktune.data.column_names import as_number, is_empty, lookup, normalise
from forktune.data.errors import BadRow, InputError, SkipRow
from forktune.data.example import Candidate, Example, MediaFile, Message, Need, parts_of, text_message, text_of
from forktune.data.formats import conversations, documents, marks, media_pairs, prompt_template, rankings, thumbs
from forktune.data.formats.accounting import UnusedDataCheck
from forktune.data.formats.columns import Columns
from forktune.data.formats.media_columns import (
    attach_media,
    corrupted_media,
    has_empty_slot,
    teacher_media,
    with_stretch,
)
from forktune.data.formats.options import ReadOptions
from forktune.data.formats.published import published_format
from forktune.data.formats.tool_calls import with_clean_tools
from forktune.data.media import locating
from forktune.data.media.locating import MediaStore
from forktune.data.media.modalities import MODALITIES
from forktune.data.sources.opening import RawRow, Source
from forktune.data.storage import digest


class Outcome(NamedTuple):
    places: list[str]  # several where rows are paired up
    result: Example | BadRow | SkipRow
    keys: Sequence[split_groups.Key] = ()


class _KeyedExample(NamedTuple):
    example: Example
    keys: list[split_groups.Key]

    def changed(self, **changes: Any) -> "_KeyedExample":
        return _KeyedExample(dataclasses.replace(self.example, **changes), self.keys)


class _RatedResponse(NamedTuple):
    place: str
    read: _KeyedExample
    score: float


class Reader:
    """Reads a source, and keeps a record of the formats and columns that it met."""

    def __init__(self, options: ReadOptions, media_store: MediaStore | None = None) -> None:
        self.options = options
        self._media_store = media_store or MediaStore()
        self.formats: set[str] = set()
        self.used: dict[str, str] = {}  # column: role
        self.seen: set[str] = set()
        self.notes: Counter[str] = Counter()
        self.media_kinds: set[str] = set()
        self.has_groups = False
        self._unused_data = UnusedDataCheck(options)

    def read(self, source: Source) -> Iterator[Outcome]:
        """Yield outcomes that between them account for every row of the source exactly once."""
        options = self.options
        takes_the_best = options.need in ("completion", "labelled") and options.prefer_by is not None
        may_rank = options.need == "pair" or takes_the_best
        rated_by_prompt: dict[str, list[_RatedResponse]] = defaultdict(list)
        for raw in source.read(options.known_columns):
            try:
                row = Columns(raw, options)
                self.seen.update(map(normalise, row.fields))
                if documents.is_document(row, raw, options):
                    chat = documents.as_chat(row, raw, options)
                    if chat is None:
                        yield Outcome([raw.place], *self._document(row))
                        continue
                    row = Columns(chat, options)
                self._unused_data.check_before_reading(row)
                self._refuse_labels_for_pairs(row)
                if media_pairs.has_one_answer(row, options):
                    yield Outcome([raw.place], *self._example(row, raw, "completion"))
                elif may_rank and rankings.is_rated_response(row, options.prefer_by) and published_format(row) is None:
                    response = self._rated_response(row, raw)
                    example = response.read.example
                    rated_by_prompt[digest(example.messages[:-1], example.tools, example.media_digests)].append(
                        response
                    )
                else:
                    yield Outcome([raw.place], *self._whole_example(row, raw))
            except (BadRow, SkipRow) as problem:
                if isinstance(problem, SkipRow) and problem is not raw.fields:
                    self.used.update(row.used)  # its label or its scores were of use
                yield Outcome([raw.place], problem)
            except InputError as error:
                error.args = (f"{raw.place}: {error}",)
                raise
        scores = [one.score for responses in rated_by_prompt.values() for one in responses]
        middle = (min(scores) + max(scores)) / 2 if scores else 0
        for responses in rated_by_prompt.values():
            yield from self._paired(responses, middle)

    def _document(self, row: Columns) -> _KeyedExample:
        example = documents.read(row)
        _check_messages([], example.candidates, None, {})
        if "label" in self.options.columns and thumbs.rules_out(row):
            raise SkipRow(marks.UNWANTED)
        keys = split_groups.document_keys(example.candidates[0].text, self._group_of(row))
        self._unused_data.check(row, example)
        self.formats.add("documents")
        self.used.update(row.used)
        return _KeyedExample(example, keys)

    def _refuse_labels_for_pairs(self, row: Columns) -> None:
        if self.options.need == "pair" and self.options.prefer_by is None and _has_one_labelled_answer(row):
            raise InputError(
                "this row has one answer, labelled good or bad, where this method needs two. Use method: kto. Or, if "
                f"each prompt has rows of both kinds, pair them with data.prefer_by={row.column_for('label')}."
            )

    def _rated_response(self, row: Columns, raw: RawRow) -> _RatedResponse:
        score = rankings.response_score(row, self.options.prefer_by)
        if row.column_for("label") not in row.used and thumbs.rules_out(row):
            raise SkipRow(marks.UNWANTED)
        return _RatedResponse(raw.place, self._example(row, raw, "completion", "scored responses"), score)

    def _whole_example(self, row: Columns, raw: RawRow) -> _KeyedExample:
        """Read a row that needs no other."""
        options = self.options
        if options.need == "answers":
            has_several = row.has("rejected") or published_format(row) is not None
            return self._example(row, raw, "pair" if has_several else "completion")
        if options.need == "labelled" and _compares_answers(row):
            return self._example(row, raw, "pair").changed(labels=[True, False])
        if options.need == "labelled":
            is_good = thumbs.required(row)
            return self._example(row, raw, "completion").changed(labels=[is_good])
        if options.need == "completion" and thumbs.rules_out(row):
            raise SkipRow(marks.UNWANTED)
        return self._example(row, raw, options.need)

    def _paired(self, responses: list[_RatedResponse], middle: float) -> Iterator[Outcome]:
        """`middle` is halfway between the source's worst score and its best."""
        need = self.options.need
        selection = rankings.select([response.score for response in responses], self.options.keeps_whole_rankings)
        reason = "no other response to this prompt has a different score"
        if selection is None and need == "completion" and self.options.learns_unranked:
            reason += ", and its own is not in the upper half of the scores' range"
            if responses[0].score > middle:
                selection = rankings.Selection(list(range(len(responses))), None)
        if selection is None:
            yield Outcome([response.place for response in responses], SkipRow(reason))
            return
        members = [responses[index] for index in selection.indices]
        learned = members[:1] if need == "completion" else members
        read = members[0].read.changed(
            candidates=[member.read.example.candidates[0] for member in learned],
            ranked_pairs=selection.pairs,
            labels=[True, False] if need == "labelled" else None,
        )
        yield Outcome([member.place for member in members], *read)
        between = [response.place for index, response in enumerate(responses) if index not in selection.indices]
        if between:
            yield Outcome(between, SkipRow("neither the best nor the worst response to its prompt"))

    def _example(self, row: Columns, raw: RawRow, need: Need, format_name: str | None = None) -> _KeyedExample:
        options = self.options
        if format_name is not None and options.need != "completion":
            # Scored responses are paired up by their prompt, so they differ only in their last turn.
            options = dataclasses.replace(options, train_on="last")
        conversation = conversations.read_conversation(row, need, options)
        candidates = conversation.candidates
        if options.last_turn_only:
            candidates = [candidate.last_turn_only() for candidate in candidates]
        if options.need != "completion":
            marks.refuse_weights(candidates)
        _check_messages(conversation.prompt, candidates, conversation.tools, options.placeholders)

        is_media_pair = media_pairs.is_media_pair(row, candidates, options)
        example = self._with_media(Example(conversation.prompt, candidates, is_media_pair=is_media_pair), row, raw)
        if is_media_pair:
            example = media_pairs.as_media_pair(example, conversation.ranked_pairs)
        has_text = any(text_of(message).strip() for message in example.prompt if message["role"] != "system")
        if options.transcribes and not example.media:
            raise BadRow(f"there is no clip among {row.listing}. Name its column with data.columns.audios=NAME.")
        if not (example.media or has_text or options.has_environment):
            raise BadRow("the prompt is empty. Fill it in, or name the right column with data.columns.prompt=NAME.")
        chat = example.prompt + [message for candidate in example.candidates[:1] for message in candidate.messages]
        group = self._group_of(row)
        if options.has_environment:  # rows with one prompt may still be different tasks
            row.used |= dict.fromkeys(row.unused, "environment")
            task = digest(chat, column_values.to_json(_for_rewards(row)))
            keys = split_groups.keys_of([text_message("user", task)], example.media_digests, None, group)
        else:
            keys = split_groups.keys_of(chat, example.media_digests, conversation.question, group)
        if example.is_media_pair:
            keys.append(split_groups.mirror_key(media_pairs.media_by_candidate(example)))
        needs_system = options.system is not None and example.prompt[0]["role"] != "system"
        example = dataclasses.replace(
            example,
            prompt=[text_message("system", str(options.system)), *example.prompt] if needs_system else example.prompt,
            tools=conversation.tools,
            columns=_for_rewards(row) if options.keep_columns or options.has_environment else {},
            ranked_pairs=conversation.ranked_pairs,
            was_chat=conversation.was_chat,
        )

        self._check_reward_columns(row)
        self._check_teacher_columns(row)
        self._unused_data.check(row, example)
        self.formats.add(format_name or conversation.format_name)
        self.used.update(row.used)
        self.notes.update(conversation.notes)
        self.media_kinds.update(example.media)
        return _KeyedExample(with_clean_tools(example), keys)

    def _with_media(self, example: Example, row: Columns, raw: RawRow) -> Example:
        options = self.options
        folder = Path(options.media_root).expanduser() if options.media_root else raw.folder

        def locate(value: Any, kind: str) -> MediaFile:
            file = locating.locate(value, kind, folder, self._media_store)
            return locating.with_settings(file, kind, options.max_pixels, options.video)

        placeholders = dict(options.placeholders)
        if row.is_left_out("videos"):  # <video> is then text, as in HTML
            placeholders.pop("video", None)
        # Media may stand in any message but a scored one, where <image> is only text.
        context = example.prompt + [message for candidate in example.candidates for message in _unscored(candidate)]
        media: dict[str, list[MediaFile]] = {}
        corrupted: dict[str, list[MediaFile]] = {}
        uses_corrupted = options.use_corrupted or example.is_media_pair
        for kind in MODALITIES:
            context, files = attach_media(kind, row, context, placeholders.get(kind), locate)
            if files:
                media[kind] = files
            corruptions = corrupted_media(kind, row, len(files), locate) if uses_corrupted else []
            if corruptions:
                corrupted[kind] = corruptions
        for_teacher = {} if options.teacher_columns is None else teacher_media(row, locate)
        prompt, candidates = _put_back(context, len(example.prompt), example.candidates)
        example = Example(prompt, candidates, media=media, corrupted=corrupted, teacher_media=for_teacher)
        return with_stretch(row, example)

    def _group_of(self, row: Columns) -> Any:
        name = self.options.group_by
        value = None if name is None else lookup(row.fields, name)
        if name is None or is_empty(value):
            return None
        self.has_groups = True
        if normalise(name) in row.unused:
            row.take(normalise(name), "group")
        return value

    def _check_teacher_columns(self, row: Columns) -> None:
        for column in self.options.teacher_columns or ():
            is_needed = self.options.has_teacher_prompt and column != prompt_template.OWN_TURN
            if is_needed and column in map(normalise, row.fields) and is_empty(lookup(row.fields, column)):
                raise BadRow(f'teacher.prompt needs a value in the column "{column}", which is empty in this row.')
            if column in row.unused:
                row.used[column] = "teacher"

    def _check_reward_columns(self, row: Columns) -> None:
        for name, must_be_number in self.options.reward_columns.items():
            value = lookup(row.fields, name)
            if value is None or (isinstance(value, str) and not value) or (must_be_number and as_number(value) is None):
                wanted = "a number" if must_be_number else "a value"
                raise BadRow(f'a reward needs {wanted} in the column "{name}"; this row has {row.listing}.')
        for name in (*self.options.reward_columns, *self.options.eval_reward_columns):
            is_path = normalise(name) not in row.by_name
            column = normalise(name.partition(".")[0] if is_path else name)
            if column in row.by_name:
                row.used.setdefault(column, "reward")


def _compares_answers(row: Columns) -> bool:
    return row.has("chosen") or published_format(row) is not None


def _has_one_labelled_answer(row: Columns) -> bool:
    has_one_answer = (row.has("completion") or row.has("messages")) and not row.column_for("rejected")
    return has_one_answer and thumbs.as_thumb(thumbs.label_of(row)) is not None and not _compares_answers(row)


def _for_rewards(row: Columns) -> dict[str, Any]:
    """Rewards get the decoded media instead of their columns, which may hold whole files."""
    holds_media = {column for column, role in row.used.items() if role.removesuffix("s").endswith(tuple(MODALITIES))}
    columns = {key: value for key, value in row.fields.items() if normalise(key) not in holds_media}
    for name, value in columns.items():
        _check_characters(value if isinstance(value, str) else _as_text(value), f'the column "{name}"')
    return columns


def _unscored(candidate: Candidate) -> list[Message]:
    scored = set(candidate.scored)
    return [message for index, message in enumerate(candidate.messages) if index not in scored]


def _put_back(
    context: list[Message], prompt_length: int, candidates: list[Candidate]
) -> tuple[list[Message], list[Candidate]]:
    """Return the prompt and the candidates, given the prompt's messages followed by their unscored ones."""
    unscored = iter(context[prompt_length:])
    rebuilt = []
    for candidate in candidates:
        scored = set(candidate.scored)
        messages = [message if index in scored else next(unscored) for index, message in enumerate(candidate.messages)]
        rebuilt.append(Candidate(messages, candidate.scored))
    return context[:prompt_length], rebuilt


def _check_messages(
    prompt: list[Message], candidates: list[Candidate], tools: list[Any] | None, placeholders: dict[str, str]
) -> None:
    scored = [candidate.messages[index] for candidate in candidates for index in candidate.scored]
    unscored = [message for candidate in candidates for message in _unscored(candidate)]
    if any(parts_of(scored, kind) for kind in MODALITIES):
        raise BadRow("an answer contains media, but only text can be learned. Move them to the prompt.")
    if len(candidates) > 1 and any(has_empty_slot(message, placeholders) for message in unscored):
        raise BadRow(
            "an image, clip or video comes after chosen and rejected diverge, so its column is ambiguous. Name its "
            'file in its own part, as in {"type": "image", "image": "a.png"}.'
        )
    text = "".join(_all_text(message) for message in prompt + scored + unscored) + (_as_text(tools) if tools else "")
    if len(text) > limits.TEXT_CHARACTERS:
        raise BadRow(f"{len(text):,} characters of text, over the limit of {limits.TEXT_CHARACTERS:,}. Split the row.")
    _check_characters(text, "the text")


def _check_characters(text: str, name: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(
            f"{name} holds half of a character, the unpaired surrogate {text[error.start]!a}. Remove it."
        ) from None


def _all_text(message: Message) -> str:
    others = {key: value for key, value in message.items() if key not in ("role", "content")}
    return text_of(message) + (_as_text(others) if others else "")


def _as_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, skipkeys=True, default=lambda _: None)
