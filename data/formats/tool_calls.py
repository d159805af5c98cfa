"""Undoing what storage does to tools and their calls, so that every kind of file gives the same tokens."""

import dataclasses
from typing import Any

from forktune.data.errors import BadRow
from forktune.data.example import Candidate, Example, Message
from forktune.data.formats.json_text import parse_json


def with_clean_tools(example: Example, from_table: bool) -> Example:
    """`from_table` says that Arrow held the row. It gives every object the keys of all the others, with null."""

    def clean_message(message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        return {**message, "tool_calls": [_clean_call(call, from_table) for call in message["tool_calls"]]}

    if not example.tools and not any("tool_calls" in message for message in example.messages):
        return example
    return dataclasses.replace(
        example,
        prompt=[clean_message(message) for message in example.prompt],
        candidates=[
            Candidate([clean_message(m) for m in candidate.messages], candidate.scored)
            for candidate in example.candidates
        ],
        tools=without_nulls(example.tools) if from_table else example.tools,
    )


def _clean_call(call: dict[str, Any], from_table: bool) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    if isinstance(arguments, str):  # JSON text that was encoded once more
        arguments = parse_json(arguments, "arguments")
    if not isinstance(arguments, dict):
        raise BadRow(f"a tool call's arguments must be an object with named values, not {arguments!r:.40}.")
    if from_table:
        arguments = without_nulls(arguments)
    return {**call, "function": {**call["function"], "arguments": arguments}}


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value
