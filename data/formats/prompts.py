"""A row's prompt: from its own columns, and by `data.prompt`."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from forktune.data.column_names import normalise
from forktune.data.errors import BadRow, UnusedData
from forktune.data.example import Message, text_message, text_of
from forktune.data.formats import prompt_template, templated
from forktune.data.formats.columns import Columns
from forktune.data.formats.json_text import parse_json
from forktune.data.formats.options import ReadOptions
from forktune.data.formats.prompt_template import OWN_TURN

_IN_TEMPLATE = "a part of data.prompt"  # the role of a column that it reads


class GivenPrompt(NamedTuple):
    messages: list[Message]  # none where the row has only a chat, or nothing
    tools: list[Any] | None
    was_chat: bool
    was_templated: bool


def given_prompt(row: Columns, of_format: str | None, options: ReadOptions) -> GivenPrompt:
    """`of_format` is the prompt of a published format that keeps it in a place of its own."""
    fields = prompt_template.columns_in(options.prompt or "")
    is_only_a_field = row.column_for("prompt") in fields and OWN_TURN not in fields
    value = row.get("prompt") if row.has("prompt") and not is_only_a_field else of_format
    tools = _tools(row.get("tools"), are_bare=row.column_for("tools") == "functions")
    if isinstance(value, Mapping) and "messages" in value:  # OpenAI's fine-tuning form
        value, tools = value["messages"], _tools(value.get("tools")) or tools
    if row.column_for("prompt") == "instruction" and isinstance(value, str) and "input" in row.unused:  # Alpaca's
        value = "\n\n".join(str(piece) for piece in (value, row.take("input", "prompt")) if piece or piece == 0)
    if value is None and options.transcribes and not row.has("messages"):
        value = ""
    if value is None:
        return GivenPrompt([], tools, was_chat=False, was_templated=False)

    value = row.chats.unserialised(value, "prompt") if isinstance(value, str) else value
    messages = row.messages(value, "user", "prompt")
    is_one_text = isinstance(value, str) and messages == [text_message("user", value)]
    parsed = templated.chat_in(str(value), options.template.markers) if is_one_text else None
    messages = parsed or messages
    if len(messages) > 1 and messages[-1] == text_message("assistant", ""):  # a transcript that ends in "Assistant:"
        messages.pop()
    return GivenPrompt(_history(row) + messages, tools, not isinstance(value, str | int), parsed is not None)


def _tools(value: Any, are_bare: bool = False) -> list[Any] | None:
    tools = parse_json(value, "tools") if isinstance(value, str) and value.strip() else value
    if not tools or (isinstance(tools, str) and not tools.strip()):
        return None
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise BadRow('"tools" must be a list of JSON schemas.')
    return [{"type": "function", "function": tool} if are_bare and "function" not in tool else tool for tool in tools]


def _history(row: Columns) -> list[Message]:
    """Alpaca's earlier turns."""
    history = row.unused.get("history")
    if isinstance(history, str) and history.lstrip().startswith("["):  # as in a CSV cell
        history = parse_json(history, "history")
    if not history:
        return []
    if not (isinstance(history, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in history)):
        raise BadRow('"history" must be a list of [question, answer] pairs. Fix it, or set data.ignore=[history].')
    row.take("history", "prompt")
    turns = zip(itertools.cycle(("user", "assistant")), itertools.chain(*history))
    return [message for role, text in turns for message in row.messages(text, role, "history")]


def refuse_begun_answer(prompt: list[Message], endings: list[list[Message]]) -> None:
    """The template would close that turn, and open a second one for the rest."""
    is_answered_next = all(ending[0]["role"] == "assistant" for ending in endings)
    if prompt[-1]["role"] == "assistant" and is_answered_next:
        raise BadRow(
            "the prompt ends with an assistant turn, and an answer that is begun there cannot be continued. Move its "
            "text to the start of the answer, or remove it."
        )


def asked_by_template(template: str, row: Columns, prompt: list[Message]) -> tuple[list[Message], str]:
    """Return the prompt with its user turn from `data.prompt`, and the text that this took from the row."""
    asked = [number for number, message in enumerate(prompt) if message["role"] == "user"]
    if len(asked) > 1:
        raise BadRow("data.prompt writes one user turn, and this chat has several. Use data.system or data.map.")
    own = prompt[asked[0]] if asked else text_message("user", "")
    own_text = text_of(own)
    fields = dict(row.fields)
    if asked:
        fields = {name: value for name, value in fields.items() if normalise(name) != OWN_TURN}
        fields[OWN_TURN] = prompt_template.unfilled(template, fields, own_text)
    text, question = prompt_template.fill(template, fields)
    for column in prompt_template.columns_in(template):
        if column in row.unused:
            row.take(column, _IN_TEMPLATE)
    if own_text.strip() not in text:
        problem = f"data.prompt leaves out the row's own prompt. Put {{{OWN_TURN}}} in it"
        name = row.column_for("prompt")
        raise UnusedData(f"{problem}, or add {name} to data.ignore.", [name]) if name else BadRow(f"{problem}.")

    media = [part for part in own["content"] if part["type"] != "text"]
    turn = own | {"content": [*media, {"type": "text", "text": text}]}
    place = asked[0] if asked else len(prompt)
    return [*prompt[:place], turn, *prompt[place + 1 :]], question


def with_system_column(prompt: list[Message], row: Columns) -> list[Message]:
    system = row.get("system")
    if system is None or system == "":
        return prompt
    message = row.messages(system, "system", "system")
    if prompt[0]["role"] != "system":
        return message + prompt
    if prompt[:1] != message:
        raise BadRow('the "system" column and the chat\'s own system turn differ. Keep one.')
    return prompt


def with_language(prompt: list[Message], row: Columns) -> list[Message]:
    """Note the language that is spoken, where a column names it as Common Voice's or FLEURS's does."""
    column = next((name for name in ("language", "locale", "lang") if row.by_name.get(name)), None)
    return prompt if column is None else [*prompt[:-1], prompt[-1] | {"language": str(row.take(column, "language"))}]
