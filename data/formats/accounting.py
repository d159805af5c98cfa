"""What of a row was not read. Metadata passes, and anything that could change the row's meaning stops the run.

Each rule looks at one unread column, and returns what is wrong with leaving it out and how to use it, or None.
"""

import functools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

from forktune.data.column_names import ROLES, as_number, is_empty
from forktune.data.errors import BadRow, UnusedData
from forktune.data.example import Example, Message, reasoning_of, text_of
from forktune.data.formats import thumbs
from forktune.data.formats.columns import Columns
from forktune.data.formats.media_values import kind_of
from forktune.data.formats.messages import is_chat, to_messages
from forktune.data.formats.options import ReadOptions
from forktune.data.media.modalities import MODALITIES
from forktune.data.storage import digest

_PART_OF_QUESTION = re.compile(
    r"(context|passage|document|article|paragraph|background|evidence|story|table|schema|hint|choice|option)s?"
    r"|(choice|option)_?[a-e0-9]|(answer|multiple)_(choices|options)|sql_context|source_text|(chat_)?history"
    r"|prompt|question|instruction|query|input|problem|system(_prompt|_message|_instruction)?"
)
_PART_OF_ANSWER = re.compile(
    r"reasoning(_content|_trace)?|thinking|thoughts?|rationale|solution|(complex_)?cot|chain_of_thought|tool_calls"
)
_ANSWER_TO_TEXT = re.compile(r"(summary|highlights|target|translation|label|reply|result)(_text)?")
_FEEDBACK = re.compile(r"(user_)?(feedback|thumbs?|rating|vote|verdict|quality)")
_YES_OR_NO = re.compile(r"(is_)?(correct|good|accepted|desirable|preferred|chosen_answer)|liked")
_SCORE = re.compile(r"(.*_)?(score|rank|rating|reward)|helpfulness")
_PLACEHOLDER = re.compile(f"<({'|'.join(MODALITIES)})>")
_ROW_WEIGHTS = ("weight", "sample_weight", "loss_weight", "loss_scale", "loss_mask")
_TEMPLATE_SETTINGS = ("chat_template_kwargs", "enable_thinking", "reasoning_effort")
_STARTS_OF_CLIP = ("start", "start_time", "audio_start", "audio_offset", "video_start")


class UnusedDataCheck:
    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._scores: dict[str, float] = {}  # for SFT, by prompt and column

    def check_before_reading(self, row: Columns) -> None:
        """These columns would otherwise be reported as something else that is missing."""
        problems = {}
        options = self._options
        if options.need in ("pair", "labelled") and not (options.takes_media_pairs or options.use_corrupted):
            for column in (f"rejected_{kind}s" for kind in MODALITIES):
                if not is_empty(row.by_name.get(column)):
                    problems[column] = (
                        f'the column "{column}" holds other media for the rejected answer, but this method shows both '
                        "answers the same. Use method dpo, mdpo or reward."
                    )
        self._refuse(problems)

    def check(self, row: Columns, example: Example) -> None:
        problems = {
            key: f'a message has the key "{key}", which nothing reads. If it matters, put it in the text with data.map.'
            for key in row.chats.unknown_keys
        }
        read = _RowContext(row, example, self._options)
        for column, value in row.unused.items():
            if not is_empty(value) and not _was_passed_over(row, column):
                problem = next(filter(None, (rule(column, value, read) for rule in _RULES)), None)
                problem = problem or self._ranks_answers(column, value, read)
                if problem:
                    problems[column] = problem
        self._refuse(problems)

    def _ranks_answers(self, column: str, value: Any, read: "_RowContext") -> str | None:
        score = as_number(value) if read.learns_one_answer and _SCORE.fullmatch(column) else None
        if score is None:
            return None
        prompt = digest(column, read.example.messages[:-1], read.example.media_digests)
        if self._scores.setdefault(prompt, score) == score:
            return None
        return (
            f'this prompt has several answers whose "{column}" differs, and SFT would learn the worst too. To learn '
            f"the best alone, set data.prefer_by={column}."
        )

    def _refuse(self, problems: dict[str, str]) -> None:
        if problems:
            names = ", ".join(
                json.dumps(name) if re.search(r"\W", name) else name for name in (*self._options.ignore, *problems)
            )
            way_out = f'To train without {"them" if len(problems) > 1 else "it"}, set "data.ignore=[{names}]".'
            raise UnusedData(" ".join(["\n".join(problems.values()), way_out]), problems)


class _RowContext:
    """A row, and what was made of it."""

    def __init__(self, row: Columns, example: Example, options: ReadOptions) -> None:
        self.row = row
        self.example = example
        self.fps = options.video.fps
        self.has_answers = options.need != "prompt"
        self.learns_one_answer = options.need == "completion" and not row.has("chosen") and not options.prefer_by

    @functools.cached_property
    def text(self) -> str:
        return _text_of_turns(self.example.messages)

    def holds(self, value: Any) -> bool:
        """Say whether what the value says reached the chat anyway."""
        return all(text in self.text for text in _content_of(value))

    def asks(self, value: Any) -> bool:
        """As `holds`. But a value that the answer only quotes is not shown to the model. A whole answer passes."""
        example = self.example
        if example.is_document:
            return self.holds(value)
        earlier = [turn for candidate in example.candidates for turn in candidate.messages[:-1]]
        question = _text_of_turns(example.prompt + earlier)
        answers = [_squeezed(text_of(candidate.messages[-1])) for candidate in example.candidates]
        return all(text in question or text in answers for text in _content_of(value))


def _was_passed_over(row: Columns, column: str) -> bool:
    """Say whether the config chose another column for this one's role, or none."""
    if column in ("input", "instruction"):  # these go with another column
        return row.is_left_out("prompt")
    return any(column in ROLES[role] for role in row.mapping)


def _holds_media(column: str, value: Any, read: _RowContext) -> str | None:
    kind = kind_of(column, value)
    row = read.row
    if kind is None or row.is_left_out(f"{kind}s"):
        return None
    if column in ROLES[f"corrupted_{kind}s"]:  # a method that has a use for them has read them
        return None
    claimed = row.column_for(f"{kind}s")
    if claimed and isinstance(value, str):
        # A file's name beside the file itself is only a label, as RLAIF-V's image_path is.
        names = {PurePath(text).name for text in _texts_in(row.by_name[claimed])}
        if column in ROLES[f"{kind}s"] or PurePath(value).name in names:
            return None
    plural = MODALITIES[kind].plural
    if claimed:
        return f'the column "{column}" seems to hold {plural}, beside "{claimed}". Join them with data.map.'
    return f'the column "{column}" seems to hold {plural}. Use it with data.columns.{kind}s={column}.'


def _holds_chat(column: str, value: Any, read: _RowContext) -> str | None:
    try:
        value = read.row.chats.unserialised(value, "messages") if isinstance(value, str) else value
        chat = to_messages(value, "user", column) if is_chat(value) else []
    except BadRow:
        return None
    # Its answers are those of some other method or model, but what it asks must be what this row asks.
    answered = next((number for number, turn in enumerate(chat) if turn["role"] == "assistant"), len(chat))
    if read.asks([text_of(turn) for turn in chat[:answered]]):
        return None
    fix = "data.columns.prompt=null" if column == read.row.column_for("messages") else f"data.columns.messages={column}"
    return f'the column "{column}" holds a chat that the prompt does not. To use that chat, set {fix}.'


def _is_part_of_question(column: str, value: Any, read: _RowContext) -> str | None:
    is_lettered_choice = column in ("a", "b", "c", "d") and {"a", "b", "c"} <= read.row.by_name.keys()
    if not (_PART_OF_QUESTION.fullmatch(column) or is_lettered_choice) or is_chat(value):
        return None
    if column in ("input", "table") and not any(_texts_in(value)):  # elsewhere, a number is likelier an id
        value = _as_list(value)
    if read.asks(value):
        return None
    if read.holds(value):
        return (
            f'the column "{column}" is in the answer, but not in the prompt. If it is a part of the answer, ignore it. '
            f'If the model should be shown it, set prompt: "{{prompt}}\\n\\n{{{column}}}" under data.'
        )
    if column.startswith("system"):
        return f'the column "{column}" seems to hold a system prompt. Use it with data.columns.system={column}.'
    return (
        f'the column "{column}" seems to be a part of the question, but the prompt does not hold it. Add it in the '
        f'config, with prompt: "{{prompt}}\\n\\n{{{column}}}" under data.'
    )


def _is_part_of_answer(column: str, value: Any, read: _RowContext) -> str | None:
    if not (read.learns_one_answer and _PART_OF_ANSWER.fullmatch(column)) or read.holds(value):
        return None
    return (
        f'the column "{column}" seems to be a part of the answer, but would not be learned. Learn it alone with '
        f"data.columns.completion={column}, or join the two with data.map."
    )


def _answers_document(column: str, value: Any, read: _RowContext) -> str | None:
    if not (read.example.is_document and isinstance(value, str) and _ANSWER_TO_TEXT.fullmatch(column)):
        return None
    return (
        f'the column "{column}" seems to be an answer to the text, which would be learned alone. Set data.columns to '
        f"{{prompt: {read.row.column_for('text')}, completion: {column}}}."
    )


def _labels_answer(column: str, value: Any, read: _RowContext) -> str | None:
    if not read.learns_one_answer:
        return None
    if column == read.row.column_for("label"):
        return (
            f'"{column}" is {value!r:.40}, which may be a class or may say whether the answer is good. If it says '
            f"that, set data.columns.label={column}, and only the good answers are learned."
        )
    is_verdict = _YES_OR_NO.fullmatch(column) or (_FEEDBACK.fullmatch(column) and as_number(value) in (None, -1))
    if (is_verdict or (value is False and _FEEDBACK.fullmatch(column))) and thumbs.as_thumb(value) is False:
        return (
            f'"{column}" is {value!r:.40}, so this answer seems to be a bad one. To learn only the good ones, set '
            f"data.columns.label={column}."
        )
    return None


def _is_setting(column: str, value: Any, read: _RowContext) -> str | None:
    if column in _TEMPLATE_SETTINGS:
        return (
            f'the column "{column}" holds settings for the chat template, which are the same for all of a run\'s rows. '
            "Put them in model.chat_template_kwargs, and then ignore the column."
        )
    if column in _ROW_WEIGHTS and read.has_answers and as_number(value) not in (None, 1):
        return f'the column "{column}" seems to weigh the row. For SFT, move it to the "weight" of the answer\'s turn.'
    if column in _STARTS_OF_CLIP and read.example.media.keys() - {"image"}:
        return (
            f'the column "{column}" names a stretch of the file, but the whole file would be used. Give that stretch '
            'as "offset" and "duration", in seconds, with data.map. If the files are cut already, ignore the column.'
        )
    listed = [file for file in read.example.media.get("video", []) if file.frames]
    if column in ("fps", "sample_fps") and listed and as_number(value) != read.fps:
        return (
            f'"{column}" is {value!r:.20}, but a list of frames is taken to have data.video.fps, which is '
            f"{read.fps:g}. Set that to the frames' rate."
        )
    if column == "objects" and ("<bbox>" in read.text or "<ref-object>" in read.text):
        return (
            'the text has <bbox> or <ref-object> in place of the column "objects". Write the boxes and names into the '
            "text, in the model's own form, with data.map."
        )
    return None


_RULES = (
    _holds_media,
    _holds_chat,
    _is_part_of_question,
    _is_part_of_answer,
    _answers_document,
    _labels_answer,
    _is_setting,
)


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(item)


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    return value if isinstance(value, list) else [value]


def _content_of(value: Any) -> list[str]:
    """Return each text in the value, and each number in a list, ready to be compared."""
    if isinstance(value, list):
        value = [str(item) if isinstance(item, int | float) else item for item in value]
    return [_squeezed(text) for text in _texts_in(value)]


def _text_of_turns(turns: list[Message]) -> str:
    return _squeezed(" ".join(f"{reasoning_of(turn)} {text_of(turn)}" for turn in turns))


def _squeezed(text: str) -> str:
    """Compare text without its spacing and its media placeholders, which reading changes."""
    return "".join(_PLACEHOLDER.sub("", text).split())
