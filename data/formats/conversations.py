"""The formats in which data sets hold a prompt and its answers, each reduced to messages."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from forktune.data.errors import BadRow, SkipRow
from forktune.data.example import Branch, Message, Need, text_message, text_of
from forktune.data.formats import marks, rankings
from forktune.data.formats.columns import Columns
from forktune.data.formats.marks import TrainOn
from forktune.data.formats.messages import parse_json, to_messages
from forktune.data.formats.options import ReadOptions
from forktune.data.formats.published import published_format

PARTED_EARLY = "the two chats differ before their last turn"
TIED = "no answer is rated above another"


class Conversation(NamedTuple):
    format_name: str
    prompt: list[Message]
    branches: list[Branch]
    tools: list[Any] | None
    ranked_pairs: list[tuple[int, int]] | None
    notes: list[str]  # each completes "12 ..."


class _Answers(NamedTuple):
    format_name: str
    answers: list[list[Message]]  # each may be a whole chat
    prompt: str | None = None  # where the format has it in a place of its own
    ranked_pairs: list[tuple[int, int]] | None = None
    notes: tuple[str, ...] = ()


def read_conversation(row: Columns, need: Need, options: ReadOptions) -> Conversation:
    """`need` is what to take from this one row, which a row that is labelled or paired up later has of its own."""
    train_on = options.train_on
    given = _ranked_answers(row, need, options) or _Answers(*_given_answers(row, need))
    prompt, tools = _given_prompt(row, given.prompt)
    answers = given.answers
    answers_follow_chat = all(len(answer) == 1 or (answer and answer[0]["role"] == "assistant") for answer in answers)
    if not row.has("prompt") and row.has("messages") and answers_follow_chat:
        prompt, answers = _split_chat(row, need, answers)
    prompt, endings = _split_where_they_part(prompt, answers, train_on)
    if all(message["role"] == "system" for message in prompt):
        row.require("prompt")  # a missing column has the better message
        raise BadRow("the prompt has no user turn. Add one.")
    prompt = _with_system(prompt, row.get("system"))

    branches = []
    if need == "pair" and train_on == "all":
        branches = [marks.wanted_turns(ending) for ending in endings]
    elif need == "pair":  # the pair itself says what is to be learned from its last turns
        branches = [Branch(ending, [0]) for ending in endings]
    elif need == "completion":
        ending = endings[0]
        if options.first_release and ending[-1].get("weight") == 0:
            raise SkipRow(marks.UNWANTED)
        branch = Branch(ending, [0])
        if not options.first_release or train_on == "all":  # it knew no other marks
            prompt, branch = marks.split_for_sft(prompt + ending, train_on)
        branches = [branch]
    return Conversation(given.format_name, prompt, branches, tools, given.ranked_pairs, list(given.notes))


def _ranked_answers(row: Columns, need: Need, options: ReadOptions) -> _Answers | None:
    """Read the row by one of the published formats, unless it has what is needed in the usual columns."""
    if need == "prompt" and (row.has("prompt") or row.has("messages")):
        return None
    # Beside numbered responses, a column such as "response" is not taken for the answer unless it is named.
    if need == "completion" and row.has("completion") and (_names_completion(row) or "response_0" not in row.by_name):
        return None
    published = published_format(row)
    if published is None:
        return None
    ranked = published.read(row, options.prefer_by)
    if need == "prompt":
        return _Answers(published.name, ranked.answers[:1], ranked.prompt)

    rated = [index for index, score in enumerate(ranked.scores) if score is not None]
    keep_all = need == "pair" and options.pairs == "all"
    selection = rankings.select([ranked.scores[index] for index in rated], keep_all)
    if selection is None:
        raise SkipRow(TIED)
    answers = [ranked.answers[rated[index]] for index in selection.indices]
    notes = []
    if len(rated) < len(ranked.answers):
        notes.append("have an answer without a rating, which is left out")
    if options.need == "pair" and len(answers) < len(rated):
        notes.append("have answers between their best and their worst, which only data.pairs=all learns from")
    return _Answers(
        published.name, answers if need == "pair" else answers[:1], ranked.prompt, selection.pairs, tuple(notes)
    )


def _names_completion(row: Columns) -> bool:
    return "completion" in row.mapping or "completion" in row.by_name


def _given_answers(row: Columns, need: Need) -> tuple[str, list[list[Message]]]:
    """Return the name of the row's format, and its answers. Each answer may be a whole chat."""

    def answer_in(role: str) -> list[Message]:
        return to_messages(row.require(role), "assistant", role)

    if need == "completion" and _names_completion(row) and row.has("completion"):
        return "prompt and completion", [answer_in("completion")]
    if need == "pair" or row.has("chosen"):
        roles = ("chosen", "rejected") if need == "pair" or row.has("rejected") else ("chosen",)
        return "chosen and rejected", [answer_in(role) for role in roles]
    if need == "completion" and (row.has("prompt") or row.has("completion")):
        # UltraChat has a prompt, and beside it the whole chat.
        role = "messages" if row.has("messages") and not row.column_for("completion") else "completion"
        return f"prompt and {role}", [answer_in(role)]
    return "prompts" if row.has("prompt") else "chats", []


def _split_chat(row: Columns, need: Need, answers: list[list[Message]]) -> tuple[list[Message], list[list[Message]]]:
    """Return the prompt and the answers of a row whose prompt is a chat, which may end with an answer itself."""
    chat = to_messages(row.get("messages"), "user", "messages")
    if chat and chat[-1]["role"] == "assistant":
        last_turn = chat.pop()
        if answers and [last_turn] not in answers:
            raise BadRow("the chat already ends with an assistant turn, which is neither answer. Remove that turn.")
        return chat, answers or [[last_turn]]
    if need == "completion" and not answers:
        raise BadRow("the chat does not end with an assistant turn, so there is no answer to learn. Add one.")
    return chat, answers


def _given_prompt(row: Columns, of_format: str | None) -> tuple[list[Message], list[Any] | None]:
    """Return the prompt's messages and the tools."""
    value = row.get("prompt") if row.has("prompt") else of_format
    tools = row.get("tools")
    if isinstance(value, Mapping) and "messages" in value:  # OpenAI's fine-tuning form
        value, tools = value["messages"], value.get("tools")
    if row.column_for("prompt") == "instruction" and isinstance(value, str) and "input" in row.unused:  # Alpaca's
        value = "\n\n".join(str(piece) for piece in (value, row.take("input", "prompt")) if piece)
    tools = parse_json(tools, "tools") if isinstance(tools, str) and tools.strip() else tools or None
    if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise BadRow('"tools" must be a list of JSON schemas.')
    prompt = [] if value is None else to_messages(value, "user", "prompt")
    if len(prompt) > 1 and prompt[-1] == text_message("assistant", ""):  # a transcript that ends in "Assistant:"
        prompt.pop()
    history = row.unused.get("history")  # Alpaca's earlier turns
    if prompt and history:
        if not (isinstance(history, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in history)):
            raise BadRow('"history" must be a list of [question, answer] pairs. Fix it, or rename the column.')
        turns = zip(itertools.cycle(("user", "assistant")), itertools.chain(*row.take("history", "prompt")))
        prompt = [message for role, text in turns for message in to_messages(text, role, "history")] + prompt
    return prompt, tools


def _split_where_they_part(
    prompt: list[Message], answers: list[list[Message]], train_on: TrainOn
) -> tuple[list[Message], list[list[Message]]]:
    """Move the messages that all the answers begin with into the prompt. Each answer keeps its last turn."""
    if any(not answer or answer[-1]["role"] != "assistant" for answer in answers):
        raise BadRow("an answer does not end with an assistant turn. Add one, or give the answer as text.")
    earlier = []
    for messages in zip(*(answer[:-1] for answer in answers), strict=False):
        if any(message != messages[0] for message in messages):
            break
        earlier.append(messages[0])
    endings = [answer[len(earlier) :] for answer in answers]
    if any(len(ending) > 1 for ending in endings):
        if train_on == "last":
            raise SkipRow(PARTED_EARLY, f"{PARTED_EARLY}; data.train_on=all learns from such pairs")
        share_a_turn = any(message["role"] != "system" for message in earlier)
        if not share_a_turn and any(ending[0]["role"] != "assistant" for ending in endings):
            raise SkipRow("the two chats do not begin with the same prompt")

    def spoken(messages: list[Message]) -> list[str]:
        return [text_of(message).strip() for message in messages if message["role"] != "system"]

    if earlier and set(spoken(prompt)) <= {*spoken(earlier), ""}:  # the answers repeat the prompt
        has_system = earlier[0]["role"] == "system"
        prompt = [message for message in prompt if message["role"] == "system" and not has_system] + earlier
    elif earlier and earlier[0]["role"] != "assistant" and prompt[-1]["role"] == "user":
        raise BadRow(
            "the prompt differs from the user turn inside the answers. Fix it, or set data.columns.prompt=null."
        )
    else:
        prompt = prompt + earlier
    return prompt, endings


def _with_system(prompt: list[Message], system: Any) -> list[Message]:
    if system is None or system == "":
        return prompt
    message = to_messages(system, "system", "system")
    if prompt[0]["role"] != "system":
        return message + prompt
    if prompt[:1] != message:
        raise BadRow('the "system" column and the chat\'s own system turn differ. Keep one.')
    return prompt
