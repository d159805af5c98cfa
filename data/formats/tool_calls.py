"""Undoing what storage does to tools and their calls, so that every kind of file gives the same tokens."""

import dataclasses
from collections.abc import Collection
from typing import Any

from forktune.data.errors import BadRow
from forktune.data.example import Candidate, Example, Message
from forktune.data.formats.json_text import parse_json

ARGUMENT_KEYS = ("arguments", "parameters", "args")


def without_table_nulls(value: Any, tool_keys: Collection[str | None]) -> Any:
    """Arrow gives every object the keys of all the others, with null. Drop those from tools and from arguments.

    This comes before any JSON text in the row is parsed, since a null in that is the writer's own.
    """
    if isinstance(value, list):
        return [without_table_nulls(item, tool_keys) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: without_nulls(item) if key in tool_keys or key in ARGUMENT_KEYS else without_table_nulls(item, tool_keys)
        for key, item in value.items()
    }


def with_clean_tools(example: Example) -> Example:
    def clean_message(message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        return {**message, "tool_calls": [_clean_call(call) for call in message["tool_calls"]]}

    if not any("tool_calls" in message for message in example.messages):
        return example
    return dataclasses.replace(
        example,
        prompt=[clean_message(message) for message in example.prompt],
        candidates=[
            Candidate([clean_message(m) for m in candidate.messages], candidate.scored)
            for candidate in example.candidates
        ],
    )


def _clean_call(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    if isinstance(arguments, str):  # JSON text that was encoded once more
        arguments = parse_json(arguments, "arguments")
    if not isinstance(arguments, dict):
        raise BadRow(f"a tool call's arguments must be an object with named values, not {arguments!r:.40}.")
    return {**call, "function": {**call["function"], "arguments": arguments}}


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value
