"""Sampled text as a message again, so that a chat template writes it with the tokens that were sampled.

Most models write an answer as plain text, with any reasoning inline. Others mark its parts with special tokens:

    <|channel|>analysis<|message|>Why.<|end|><|start|>assistant<|channel|>final<|message|>Yes.
    {"role": "assistant", "reasoning_content": "Why.", "content": "Yes."}

The markers are not listed here. They are read off what the model's own template writes for a few messages.
"""

import json
import re
from typing import Any

from forktune.data.errors import BadRow, SkipRow
from forktune.data.example import Example, Message, reasoning_of, text_message, text_of, text_with_calls, with_text
from forktune.data.rendering.renderer import Renderer
from forktune.data.rendering.tokens import CLOSE_REASONING, OPEN_REASONING

_TEXT, _REASONING, _NAME = "ForktuneText", "ForktuneReasoning", "ForktuneName"
_ARGUMENTS = {"ForktuneArgument": 1}
_GROUPS = {_TEXT: "text", _REASONING: "reasoning", _NAME: "name", json.dumps(_ARGUMENTS): "arguments"}
_PLACE = re.compile(f"({'|'.join(map(re.escape, _GROUPS))})")
_PROBE_TOKENS = 2**20  # the run's own max_length might cut a probe
_INLINE_TAGS = (OPEN_REASONING, CLOSE_REASONING)  # the renderer reads these in an answer's text
# gpt-oss names a call's recipient after the channel, where its template names it before.
_RECIPIENT_AFTER_CHANNEL = re.compile(r"(<\|channel\|>commentary)( to=[^\s<]++) ?(?:<\|constrain\|>)?json")


class ResponseParser:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = Renderer(renderer.processor, _PROBE_TOKENS, renderer.options)
        added = renderer.tokenizer.added_tokens_decoder.values()
        self._markers = {token.content for token in added if token.special} - set(_INLINE_TAGS)

        plain = text_message("assistant", _TEXT)
        function = {"name": _NAME, "arguments": _ARGUMENTS}
        calling = text_message("assistant", "") | {"tool_calls": [{"type": "function", "function": function}]}
        reasoned = [probe | {"reasoning_content": _REASONING} for probe in (calling, plain)]
        self._writes_reasoning = bool(self._written(reasoned[-1]))
        self._writes_calls = bool(self._written(calling))

        forms = [written for probe in (*reasoned, calling, plain) if (written := self._written(probe))]
        forms += [(text.partition(_REASONING)[0] + _REASONING, "") for text, _ in forms if _REASONING in text][:1]
        self._patterns = [pattern for form in forms if (pattern := _pattern(*form))]
        before_answer = (self._written(plain) or ("", ""))[0].partition(_TEXT)[0]
        self._has_header = bool(re.sub("|".join(_INLINE_TAGS), "", before_answer).strip())

    def parse(self, text: str) -> Message | None:
        """Return None if the text has special tokens in places where the template never writes them."""
        has_markers = self._has_markers(text)
        if has_markers or self._has_header:
            as_the_template = _RECIPIENT_AFTER_CHANNEL.sub(r"\2\1 json", text)
            for pattern in self._patterns:
                match = pattern.match(as_the_template)
                if match and (message := self._message(match.groupdict())):
                    return message
        return None if has_markers else text_message("assistant", text)

    def parse_or_quote(self, text: str) -> Message:
        """For a response that must be scored whatever its form. Misplaced special tokens become plain text."""
        return self.parse(text) or text_message("assistant", text)

    def parse_turn(self, text: str) -> Message:
        """For a turn that becomes history. Inline reasoning gets its field, as a server would give it back."""
        message = self.parse_or_quote(text)
        reasoning, closing, reply = text_of(message).partition(CLOSE_REASONING)
        if closing and self._writes_reasoning and not reasoning_of(message):
            reasoning = reasoning.strip().removeprefix(OPEN_REASONING).strip()
            return with_text(message, reply.lstrip()) | ({"reasoning_content": reasoning} if reasoning else {})
        return message

    def adopt(self, message: Message) -> Message:
        """Return another model's parsed response as this template can write it, which may be without the reasoning."""
        adopted = dict(message) if self._writes_calls else text_message("assistant", text_with_calls(message))
        adopted.pop("reasoning_content", None)
        if self._writes_reasoning and "reasoning_content" in message:
            adopted["reasoning_content"] = message["reasoning_content"]
        return adopted

    def _has_markers(self, text: str) -> bool:
        return any(marker in text for marker in self._markers)

    def _message(self, parts: dict[str, str]) -> Message | None:
        if any(map(self._has_markers, parts.values())):
            return None
        message = text_message("assistant", parts.get("text", ""))
        if "reasoning" in parts:
            message["reasoning_content"] = parts["reasoning"]
        if "name" in parts:
            arguments = _json_object(parts["arguments"])
            if arguments is None or not parts["name"]:
                return None
            message["tool_calls"] = [{"type": "function", "function": {"name": parts["name"], "arguments": arguments}}]
        return message

    def _written(self, message: Message) -> tuple[str, str] | None:
        """Return what the model would write for a message, and the token that ends it. None if it cannot."""
        example = Example([text_message("user", "?")], []).with_responses([message])
        try:
            forks, _ = self._renderer.render(example, is_sampled=False)
        except (BadRow, SkipRow):
            return None
        *ids, end = forks[0].answers[0].scored_ids
        return self._renderer.response_text(ids), self._renderer.text([end], special=True)


def _pattern(written: str, end: str) -> re.Pattern[str] | None:
    """Return a pattern with a group in each of the probe's places. None for a call whose arguments are not JSON."""
    first, *rest = _PLACE.split(written)
    names, markups = [_GROUPS[place] for place in rest[::2]], [_markup(text) for text in rest[1::2]]
    if not names or len(set(names)) < len(names) or ("name" in names) != ("arguments" in names):
        return None
    markups[-1] += rf"(?:{re.escape(end)})?\Z"  # a stop string stays in the text
    # Each group ends for good at the first place where it can, which keeps the search linear.
    groups = [f"(?>(?P<{name}>.*?){markup})" for name, markup in zip(names, markups, strict=True)]
    return re.compile(_markup(first) + "".join(groups), re.S)


def _markup(text: str) -> str:
    """A model may leave out the white space that its template writes around the markers."""
    before, core, after = text.partition(text.strip()) if text.strip() else (text, "", "")
    return f"(?:{re.escape(before)})?{re.escape(core)}(?:{re.escape(after)})?"


def _json_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
