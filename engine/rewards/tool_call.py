"""1 when a response's tool calls are those in a column, in any order, and otherwise 0."""

import json
from collections.abc import Sequence
from typing import Any

from forktune.data.call_parser import CallParser, MalformedCall
from forktune.data.column_names import lookup
from forktune.data.errors import BadRow, InputError
from forktune.data.example import Message
from forktune.data.formats.json_text import parse_json
from forktune.data.formats.messages import to_messages
from forktune.data.formats.tool_calls import without_nulls
from forktune.data.row import Row
from forktune.engine.config import reward_schema
from forktune.engine.rewards.base import Reward, RewardContext, RewardInput


class ToolCall(Reward):
    def __init__(self, settings: reward_schema.ToolCallReward, context: RewardContext) -> None:
        self.column = settings.column
        self.parser = CallParser(context.renderer, context.response_template)
        self.stop_ids = {self.parser.stop_id, context.renderer.end_of_turn, *context.renderer.options.stop_ids}

    def __call__(self, groups: Sequence[RewardInput]) -> list[bool]:
        scores = []
        for group in groups:
            expected = _comparable([self._expected(group.row)])
            scores += [messages is not None and _comparable(messages) == expected for messages in self._turns(group)]
        return scores

    def _turns(self, group: RewardInput) -> Sequence[list[Message] | None]:
        if group.episodes is not None:  # None stands for a call that could not be read
            return [one.messages if one.calls == len(_comparable(one.messages)) else None for one in group.episodes]
        if not group.is_sampled:
            return [candidate.messages for candidate in group.example.candidates]
        return [self._parsed(ids, group.row) for ids in group.ids]

    def _parsed(self, ids: list[int], row: Row) -> list[Message] | None:
        try:
            return [self.parser.parse(ids[:-1] if ids[-1] in self.stop_ids else ids, row.prompt_ids, row.example.tools)]
        except MalformedCall:
            return None

    def _expected(self, row: Row) -> Message:
        value = lookup(row.example.columns, self.column)
        value = value.tolist() if hasattr(value, "tolist") else value
        try:
            calls = parse_json(value, self.column) if isinstance(value, str) else value
            return to_messages([{"role": "assistant", "content": "", "tool_calls": calls}], "assistant", self.column)[0]
        except BadRow as problem:
            raise InputError(f"{row.place}: the reward tool_call cannot read its column: {problem}") from None


def _comparable(messages: list[Message]) -> list[str]:
    """Null arguments do not count, as a table gives each call those of all the others. 7.0 is 7."""

    def plain(function: dict[str, Any]) -> Any:
        text = json.dumps([function["name"], without_nulls(function["arguments"])], default=str)
        return json.loads(text, parse_float=lambda digits: int(n) if (n := float(digits)).is_integer() else n)

    calls = [call for message in messages for call in message.get("tool_calls", [])]
    return sorted(json.dumps(plain(call["function"]), sort_keys=True) for call in calls)
