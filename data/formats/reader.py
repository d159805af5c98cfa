"""Raw rows to examples: each row's conversation, with its media found and put in their places."""

import dataclasses
import functools
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from forktune.data import limits
from forktune.data.errors import BadRow, InputError, SkipRow
from forktune.data.example import Branch, Example, MediaFile, Message, Need, parts_of, reasoning_of, text_of
from forktune.data.formats import conversations, marks, rankings, thumbs
from forktune.data.formats.columns import Columns, as_number, is_empty, known_names, lookup, normalise
from forktune.data.formats.media_columns import attach_media, corrupted_media, has_media_slot
from forktune.data.formats.messages import is_chat
from forktune.data.formats.options import ReadOptions
from forktune.data.formats.published import published_format
from forktune.data.formats.tool_calls import with_clean_tools
from forktune.data.media import decoding, locating
from forktune.data.media.locating import MediaStore
from forktune.data.sources.opening import RawRow, Source
from forktune.data.storage import digest


class Outcome(NamedTuple):
    places: list[str]  # several where rows are paired up
    result: Example | BadRow | SkipRow


class _ScoredResponse(NamedTuple):
    place: str
    example: Example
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
        self._has_ruled_out_by_number = False
        self._has_other_labels = False

    def read(self, source: Source) -> Iterator[Outcome]:
        """Yield outcomes that between them account for every row of the source exactly once."""
        options = self.options
        takes_the_best = options.need in ("completion", "labelled") and options.prefer_by is not None
        may_rank = options.need == "pair" or takes_the_best
        scored_by_prompt: dict[str, list[_ScoredResponse]] = defaultdict(list)
        for raw in source.read(known_names(options.columns)):
            try:
                row = Columns(raw.fields, options.columns)
                self.seen.update(row.by_name)
                self._refuse_what_would_be_lost(row)
                if may_rank and rankings.is_scored_response(row) and published_format(row) is None:
                    score = rankings.response_score(row, options.prefer_by)
                    if row.column_for("label") not in row.used and thumbs.rules_out(row, only_by_word=True):
                        raise SkipRow(marks.UNWANTED)
                    example = self._example(row, raw, "completion", "scored responses")
                    prompt = digest(example.prompt, example.media_digests)
                    scored_by_prompt[prompt].append(_ScoredResponse(raw.place, example, score))
                else:
                    yield Outcome([raw.place], self._whole_example(row, raw))
            except (BadRow, SkipRow) as problem:
                if isinstance(problem, SkipRow):
                    self.used.update(row.used)  # its label or its scores were of use
                yield Outcome([raw.place], problem)
            except InputError as error:
                raise type(error)(f"{raw.place}: {error}") from None
        for responses in scored_by_prompt.values():
            yield from self._paired(responses)

    def _refuse_what_would_be_lost(self, row: Columns) -> None:
        options = self.options
        videos = row.column_for("videos")
        if videos is not None and not is_empty(row.by_name[videos]) and not options.first_release:
            raise InputError(
                f'the column "{videos}" holds video, which Forktune does not take. Give frames as images instead, or '
                "set data.columns.videos=null to train without it."
            )
        if options.need == "pair" and options.prefer_by is None and _has_one_labelled_answer(row):
            raise InputError(
                "this row has one answer, labelled good or bad, where this method needs two. Use method: kto. Or, if "
                f"each prompt has rows of both kinds, pair them with data.prefer_by={row.column_for('label')}."
            )

    def _whole_example(self, row: Columns, raw: RawRow) -> Example:
        """Read a row that needs no other."""
        options = self.options
        if options.need == "answers":
            has_several = row.has("rejected") or published_format(row) is not None
            return self._example(row, raw, "pair" if has_several else "completion")
        if options.need == "labelled" and _compares_answers(row):
            return dataclasses.replace(self._example(row, raw, "pair"), labels=[True, False])
        if options.need == "labelled":
            is_good = thumbs.required(row)
            return dataclasses.replace(self._example(row, raw, "completion"), labels=[is_good])
        if options.need == "completion":
            self._skip_if_labelled_bad(row)
        return self._example(row, raw, options.need)

    def _skip_if_labelled_bad(self, row: Columns) -> None:
        options = self.options
        # The first release knew only the word. And beside a pair, a number says which answer won, or something else.
        only_by_word = options.first_release or options.labels_are_classes or row.has("chosen")
        label = thumbs.label_of(row)
        is_ruled_out = thumbs.rules_out(row, only_by_word)
        self._has_ruled_out_by_number |= is_ruled_out and as_number(str(label)) is not None
        self._has_other_labels |= not is_empty(label) and thumbs.as_thumb(label) is None
        if self._has_ruled_out_by_number and self._has_other_labels:
            raise thumbs.LabelsAreClasses
        if is_ruled_out:
            raise SkipRow(marks.UNWANTED)

    def _paired(self, responses: list[_ScoredResponse]) -> Iterator[Outcome]:
        need = self.options.need
        keep_all = need == "pair" and self.options.pairs == "all"
        selection = rankings.select([response.score for response in responses], keep_all)
        if selection is None:
            places = [response.place for response in responses]
            yield Outcome(places, SkipRow("no other response to this prompt has a different score"))
            return
        members = [responses[index] for index in selection.indices]
        learned = members[:1] if need == "completion" else members
        example = dataclasses.replace(
            members[0].example,
            branches=[member.example.branches[0] for member in learned],
            ranked_pairs=selection.pairs,
            labels=[True, False] if need == "labelled" else None,
        )
        yield Outcome([member.place for member in members], example)
        between = [response.place for index, response in enumerate(responses) if index not in selection.indices]
        if between:
            yield Outcome(between, SkipRow("neither the best nor the worst response to its prompt"))

    def _example(self, row: Columns, raw: RawRow, need: Need, format_name: str | None = None) -> Example:
        options = self.options
        if format_name is not None and options.need != "completion":
            # Scored responses are paired up by their prompt, so they differ only in their last turn.
            options = dataclasses.replace(options, train_on="last")
        conversation = conversations.read_conversation(row, need, options)
        branches = conversation.branches
        if options.last_turn_only:
            branches = [branch.last_turn_only() for branch in branches]
        _check_messages(conversation.prompt, branches, options.placeholders)

        # Media may stand in any message but a scored one, where <image> is only text.
        context = conversation.prompt + [message for branch in branches for message in _unscored(branch)]
        folder = Path(options.media_root).expanduser() if options.media_root else raw.folder
        locate = functools.partial(locating.locate, folder=folder, store=self._media_store)
        media: dict[str, list[MediaFile]] = {}
        corrupted: dict[str, list[MediaFile]] = {}
        for kind in decoding.ENDINGS:
            context, files = attach_media(kind, row, context, options.placeholders.get(kind), locate)
            if files:
                media[kind] = files
            corruptions = corrupted_media(kind, row, len(files), locate) if options.use_corrupted else []
            if corruptions:
                corrupted[kind] = corruptions
        prompt, branches = _put_back(context, len(conversation.prompt), branches)
        has_text = any(text_of(message).strip() for message in prompt if message["role"] != "system")
        if not media and not has_text:
            raise BadRow("the prompt is empty. Fill it in, or name the right column with data.columns.prompt=NAME.")

        self._check_reward_columns(row)
        self.formats.add(format_name or conversation.format_name)
        self.used.update(row.used)
        self.notes.update(conversation.notes)
        columns = _without_media(row) if options.keep_columns else {}
        example = Example(prompt, branches, conversation.tools, media, corrupted, columns, conversation.ranked_pairs)
        example = dataclasses.replace(example, was_chat=_prompt_is_chat(row, prompt))
        return example if options.first_release else with_clean_tools(example, raw.from_table)

    def _check_reward_columns(self, row: Columns) -> None:
        for name, must_be_number in self.options.reward_columns.items():
            value = lookup(row.fields, name)
            if value is None or (isinstance(value, str) and not value) or (must_be_number and as_number(value) is None):
                wanted = "a number" if must_be_number else "a value"
                raise BadRow(f'a reward needs {wanted} in the column "{name}"; this row has {row.listing}.')
        for name in (*self.options.reward_columns, *self.options.held_out_columns):
            is_path = normalise(name) not in row.by_name
            column = normalise(name.partition(".")[0] if is_path else name)
            if column in row.by_name:
                row.used.setdefault(column, "reward")


def _prompt_is_chat(row: Columns, prompt: list[Message]) -> bool:
    has_several_turns = sum(message["role"] != "system" for message in prompt) > 1
    return has_several_turns or not row.has("prompt") or is_chat(row.get("prompt"))


def _compares_answers(row: Columns) -> bool:
    return row.has("chosen") or published_format(row) is not None


def _has_one_labelled_answer(row: Columns) -> bool:
    has_one_answer = (row.has("completion") or row.has("messages")) and not row.column_for("rejected")
    return has_one_answer and thumbs.as_thumb(thumbs.label_of(row)) is not None and not _compares_answers(row)


def _without_media(row: Columns) -> dict[str, Any]:
    """Rewards get the decoded media instead of their columns, which may hold whole files."""
    holds_media = {column for column, role in row.used.items() if role.endswith(("images", "audios"))}
    return {key: value for key, value in row.fields.items() if normalise(key) not in holds_media}


def _unscored(branch: Branch) -> list[Message]:
    return [message for index, message in enumerate(branch.messages) if index not in branch.scored]


def _put_back(context: list[Message], prompt_length: int, branches: list[Branch]) -> tuple[list[Message], list[Branch]]:
    """Return the prompt and the branches, given the prompt's messages followed by the branches' unscored ones."""
    unscored = iter(context[prompt_length:])
    rebuilt = []
    for branch in branches:
        numbered = enumerate(branch.messages)
        messages = [message if index in branch.scored else next(unscored) for index, message in numbered]
        rebuilt.append(Branch(messages, branch.scored))
    return context[:prompt_length], rebuilt


def _check_messages(prompt: list[Message], branches: list[Branch], placeholders: dict[str, str]) -> None:
    scored = [branch.messages[index] for branch in branches for index in branch.scored]
    unscored = [message for branch in branches for message in _unscored(branch)]
    if any(parts_of(scored, kind) for kind in decoding.ENDINGS):
        raise BadRow("an answer contains media, but only text can be learned. Move them to the prompt.")
    if len(branches) > 1 and any(has_media_slot(message, placeholders) for message in unscored):
        raise BadRow("a picture or clip comes after the two chats part. In a pair, put them in the turns before that.")
    text = "".join(_all_text(message) for message in prompt + scored + unscored)
    if len(text) > limits.TEXT_CHARACTERS:
        raise BadRow(f"{len(text):,} characters of text, over the limit of {limits.TEXT_CHARACTERS:,}. Split the row.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"the text holds half of a character, {text[error.start]!a}. Remove it.") from None


def _all_text(message: Message) -> str:
    calls = json.dumps(message["tool_calls"], ensure_ascii=False, default=str) if "tool_calls" in message else ""
    return text_of(message) + reasoning_of(message) + calls
