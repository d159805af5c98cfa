"""The ways in which data sets lay out a prompt and its answers, each reduced to messages."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from forktune.data.errors import BadRow, InputError, SkipRow
from forktune.data.example import Message, Need, text_message, text_of
from forktune.data.formats.columns import Columns, normalise
from forktune.data.formats.messages import parse_json, to_messages


class Conversation(NamedTuple):
    layout: str
    prompt: list[Message]
    answers: list[Message]
    tools: list[Any] | None


def read_conversation(row: Columns, need: Need, prefer_by: str | None) -> Conversation:
    prompt, tools = _given_prompt(row)
    named_completion = "completion" in row.mapping or "completion" in row.by_name
    if need == "completion" and named_completion and row.has("completion"):
        layout, answers = "prompt and completion", [to_messages(row.get("completion"), "assistant", "completion")]
    elif "response_0" in row.by_name and "response_1" in row.by_name and not row.has("chosen"):
        layout, answers = "two responses and a label", [] if need == "prompt" else _labelled(row, prefer_by)
    elif need == "pair" or row.has("chosen"):
        roles = ("chosen", "rejected") if need == "pair" or row.has("rejected") else ("chosen",)
        layout, answers = "chosen and rejected", [to_messages(row.require(role), "assistant", role) for role in roles]
    elif need == "completion" and (row.has("prompt") or row.has("completion")):
        role = "messages" if row.has("messages") and not row.column_for("completion") else "completion"  # UltraChat's
        layout, answers = f"prompt and {role}", [to_messages(row.require(role), "assistant", role)]
    else:
        layout, answers = "prompts" if row.has("prompt") else "chats", []

    if not row.has("prompt") and row.has("messages") and all(len(answer) == 1 for answer in answers):
        prompt = to_messages(row.get("messages"), "user", "messages")
        if prompt and prompt[-1]["role"] == "assistant":
            last = prompt.pop()
            if answers and last not in (answer[0] for answer in answers):
                raise BadRow("the chat already ends with an assistant turn, which is neither answer. Remove that turn.")
            answers = answers or [[last]]
        elif need == "completion" and not answers:
            raise BadRow("the chat does not end with an assistant turn, so there is no answer to learn. Add one.")

    prompt, final_turns = _split_at_last_turn(prompt, answers)
    if not any(message["role"] != "system" for message in prompt):
        row.require("prompt")
        raise BadRow("the prompt has no user turn. Add one.")
    if need == "completion" and (final_turns[0].get("weight") == 0 or str(row.unused.get("label")).lower() == "false"):
        raise SkipRow("the answer is marked as not to be learned, by a weight of 0 or a false label")
    wanted = {"pair": 2, "completion": 1, "prompt": 0}[need]
    return Conversation(layout, _with_system(prompt, row.get("system")), final_turns[:wanted], tools)


def _given_prompt(row: Columns) -> tuple[list[Message], list[Any] | None]:
    value, tools = row.get("prompt"), row.get("tools")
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
    if prompt and (history := row.unused.get("history")):  # Alpaca's earlier turns
        if not (isinstance(history, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in history)):
            raise BadRow('"history" must be a list of [question, answer] pairs. Fix it, or rename the column.')
        turns = zip(itertools.cycle(("user", "assistant")), itertools.chain(*row.take("history", "prompt")))
        prompt = [message for role, text in turns for message in to_messages(text, role, "history")] + prompt
    return prompt, tools


def _split_at_last_turn(prompt: list[Message], answers: list[list[Message]]) -> tuple[list[Message], list[Message]]:
    """Move whatever precedes each answer's last turn into the prompt, where it appears once."""
    if any(not answer or answer[-1]["role"] != "assistant" for answer in answers):
        raise BadRow("an answer does not end with an assistant turn. Add one, or give the answer as text.")
    if any(answer[:-1] != answers[0][:-1] for answer in answers):
        raise SkipRow("the two chats differ before their last turn")
    earlier = answers[0][:-1] if answers else []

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
    return prompt, [answer[-1] for answer in answers]


def _with_system(prompt: list[Message], system: Any) -> list[Message]:
    if system is None or system == "":
        return prompt
    message = to_messages(system, "system", "system")
    if prompt[0]["role"] != "system":
        return message + prompt
    if prompt[:1] != message:
        raise BadRow('the "system" column and the chat\'s own system turn differ. Keep one.')
    return prompt


def _labelled(row: Columns, prefer_by: str | None) -> list[list[Message]]:
    """PKU-SafeRLHF: a column holds the number of the response that won."""
    column = _choice(row, prefer_by, [name for name in row.by_name if name.endswith("_id")], "says which response won")
    winner = _number(row.take(column, "label"), column)
    if winner not in (0, 1):
        raise BadRow(f'"{column}" must be 0 or 1, the number of the response that won, not {winner:g}.')
    names = ["response_0", "response_1"][:: -1 if winner else 1]
    return [to_messages(row.take(name, "answer"), "assistant", name) for name in names]


def is_scored_response(row: Columns) -> bool:
    """HelpSteer2: one response a row, with scores. Rows of one prompt make a pair."""
    return row.has("completion") and not row.column_for("chosen") and bool(_numeric_columns(row))


def response_score(row: Columns, prefer_by: str | None) -> float:
    column = _choice(row, prefer_by, _numeric_columns(row), "ranks the responses to a prompt")
    return _number(row.take(column, "score"), column)


def pair_by_score(scores: list[float]) -> Iterator[tuple[list[int], SkipRow | None]]:
    """Split one prompt's responses into [best, worst] and the rest, each of those with why it is left out."""
    ranked = sorted(range(len(scores)), key=lambda index: -scores[index])
    if scores[ranked[0]] == scores[ranked[-1]]:
        yield ranked, SkipRow("no other response to this prompt has a different score")
        return
    yield [ranked[0], ranked[-1]], None
    if len(ranked) > 2:
        yield ranked[1:-1], SkipRow("neither the best nor the worst response to its prompt")


def _choice(row: Columns, prefer_by: str | None, candidates: list[str], purpose: str) -> str:
    if prefer_by is None:
        options = ", ".join(candidates) or row.listing
        raise InputError(f"This data needs a choice. Set data.prefer_by to the column that {purpose}: {options}.")
    if normalise(prefer_by) not in row.by_name:
        raise BadRow(f'data.prefer_by is "{prefer_by}", but the columns are {row.listing}.')
    return normalise(prefer_by)


def _numeric_columns(row: Columns) -> list[str]:
    return [name for name, value in row.by_name.items() if as_number(value) is not None]


def as_number(value: Any) -> float | None:
    try:
        return number if math.isfinite(number := float(value)) else None
    except (TypeError, ValueError, OverflowError):
        return None


def _number(value: Any, column: str) -> float:
    if (number := as_number(value)) is None:
        raise BadRow(f'"{column}" must be a number such as 1 or 3.5, not {value!r:.40}.')
    return number
