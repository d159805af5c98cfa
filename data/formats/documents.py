"""Plain text: a row with only `text`, or a text file."""

from forktune.data.errors import BadRow, InputError, SkipRow
from forktune.data.example import Candidate, Example, text_message
from forktune.data.formats import prompt_template, templated
from forktune.data.formats.columns import Columns
from forktune.data.formats.options import ReadOptions
from forktune.data.sources.opening import RawRow

_OF_CHATS = ("prompt", "messages", "chosen", "rejected", "completion", "images", "audios", "videos")


def is_document(row: Columns, raw: RawRow, options: ReadOptions) -> bool:
    is_read_by_prompt = not row.by_name.keys().isdisjoint(prompt_template.columns_in(options.prompt or ""))
    if not row.has("text") or any(map(row.has, _OF_CHATS)) or is_read_by_prompt:
        return False
    if raw.is_text_file and options.document_tokens is None:
        raise InputError(
            "a text file is read as one document, which only method: sft trains on, and any but reward takes as "
            'data.eval. Give prompts in a .jsonl file, with a line such as {"prompt": "Why?"} for each.'
        )
    return options.document_tokens is not None and (raw.is_text_file or not options.has_environment)


def as_chat(row: Columns, raw: RawRow, options: ReadOptions) -> RawRow | None:
    """Data for other trainers often has each chat in `text`, written out by the model's template."""
    column = row.column_for("text")
    text = row.by_name[str(column)]
    parts = templated.last_answer_apart(text, options.template.markers) if isinstance(text, str) else None
    if parts is None or raw.is_text_file:
        return None
    others = {name: value for name, value in row.by_name.items() if name != column}
    return raw._replace(fields=others | dict(zip(("prompt", "completion"), parts, strict=True)))


def read(row: Columns) -> Example:
    text = row.get("text")
    if not isinstance(text, str):
        raise BadRow(f'"{row.column_for("text")}" must hold text, not {text!r:.40}.')
    if not text.strip():
        raise SkipRow("the text is empty")
    templated.refuse_written_chat(text)
    return Example([], [Candidate([text_message("assistant", text)], [0])], is_document=True)
