"""What a model writes for a turn: the text with which its template continues its own generation prompt.

Most templates write a finished turn as the generation prompt and then more. The rest of this file is for those that do
not, where the aim is the text that the model would have to write at inference.
"""

import json
import re
from collections.abc import Callable

from forktune.data.errors import BadRow
from forktune.data.example import Message, reasoning_of, text_message, text_of, with_text
from forktune.data.rendering.tokens import CLOSE_REASONING, OPEN_REASONING

Render = Callable[[list[Message], bool], str]  # takes the messages, and whether to add the generation prompt

_BOUNDARY = "ForktuneBoundary"
_PROBE = "ForktuneProbe"
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_TAG_OR_CHARACTER = re.compile(f"{_TAG.pattern}|.", re.DOTALL)
_TRAILING_REASONING_TAGS = re.compile(rf"(?:{OPEN_REASONING}\s*|{CLOSE_REASONING}\s*)+$")

_NEVER_CLOSED = (
    "the chat template's generation prompt opens a reasoning block, and the template does not say how to close it. "
    "Begin the answer with its reasoning, as <think>...</think>, which may be empty; or set model.chat_template."
)
_ALREADY_CLOSED = (
    "the answer has reasoning, but the chat template's generation prompt leaves no room for it. Turn thinking on in "
    "model.chat_template_kwargs, such as with {enable_thinking: true}, or remove the reasoning."
)
_DOES_NOT_CONTINUE = (
    "the chat template does not write this answer after its own generation prompt, so the model could never say it. "
    "Set model.chat_template_kwargs or model.chat_template."
)


class Continuation:
    """The turns that may follow one context."""

    def __init__(self, render: Render, context: list[Message]) -> None:
        self._render = render
        self._context = context
        self.prompt = render(context, True)
        # The search is over a bounded end of the prompt, since its cost is quadratic.
        end = self.prompt[-200:]
        tags = _TRAILING_REASONING_TAGS.search(end) if OPEN_REASONING in end or CLOSE_REASONING in end else None
        self._reasoning_tags = tags[0] if tags else ""
        self._prompt_opens_reasoning = self._reasoning_tags.rstrip().endswith(OPEN_REASONING)

    def of(self, answer: Message) -> str:
        """Return all that the template writes for the turn after the prompt, which may go on past its stop token."""
        if self._has_inline_reasoning(answer):
            return self._with_inline_reasoning(answer)
        text = self._as_rendered(answer)
        if text is None and not reasoning_of(answer):
            text = self._with_empty_reasoning(answer)
        if text is None:
            text = self._after_header(answer)
        if self._prompt_opens_reasoning and CLOSE_REASONING not in text:
            raise BadRow(_NEVER_CLOSED)
        return text

    def verbatim(self, answer: Message) -> str:
        """Return the answer's text as it is, and then what the template ends a turn with."""
        whole = self._render([*self._context, with_text(answer, _PROBE)], False)
        return text_of(answer) + whole.rpartition(_PROBE)[2]

    def written_after(self, answer: Message, following: Message) -> str:
        """Return what the template adds when another message follows the turn, or nothing if it rewrites the turn."""
        whole = self._render([*self._context, answer], False)
        longer = self._render([*self._context, answer, following], False)
        return longer[len(whole) :] if longer.startswith(whole) else ""

    def _as_rendered(self, answer: Message) -> str | None:
        whole = self._render([*self._context, answer], False)
        if whole.startswith(self.prompt):
            return whole[len(self.prompt) :]
        # The template may have moved something earlier, as some do with the system prompt.
        prompt_end = self._after_context(None)
        whole_end = self._after_context(answer)
        return whole_end[len(prompt_end) :] if whole_end.startswith(prompt_end) else None

    def _after_context(self, answer: Message | None) -> str:
        """Return what follows the context's last text: the generation prompt, or with an answer the finished turn."""
        *earlier, last = self._context
        context = [*earlier, {**last, "content": [*last["content"], {"type": "text", "text": _BOUNDARY}]}]
        text = self._render(context, True) if answer is None else self._render([*context, answer], False)
        return text.rpartition(_BOUNDARY)[2]

    def _with_empty_reasoning(self, answer: Message) -> str | None:
        """Where the prompt opens a reasoning block, close it as the template does after some reasoning."""
        text = self._as_rendered({**answer, "reasoning_content": _PROBE})
        if text is None or not text.lstrip().startswith(_PROBE):
            return None
        return text.replace(_PROBE, "")

    def _after_header(self, answer: Message) -> str:
        """Where a finished turn begins otherwise than the prompt ends, take the turn from after its header."""
        prompt_end = self._after_context(None)
        before_answer, _, _ = self._after_context(text_message("assistant", _PROBE)).partition(_PROBE)
        tags = list(_TAG.finditer(prompt_end))
        if tags and before_answer.endswith(prompt_end[tags[-1].start() :]):  # they differ only before the header
            header = before_answer
            only_in_prompt = []
        else:
            header = _common_start(prompt_end, before_answer)
            only_in_prompt = _TAG.findall(prompt_end[len(header) :])
        # Tags come in pairs, so an odd one opens a block, unless it is itself a closing tag.
        if len(only_in_prompt) % 2 == 1 and "/" not in only_in_prompt[-1]:
            raise BadRow(_NEVER_CLOSED)
        if reasoning_of(answer) and (only_in_prompt or self._reasoning_tags):
            raise BadRow(_ALREADY_CLOSED)
        whole_end = self._after_context(answer)
        if not whole_end.startswith(header):
            raise BadRow(_DOES_NOT_CONTINUE)
        return whole_end[len(header) :]

    def _has_inline_reasoning(self, answer: Message) -> bool:
        text = text_of(answer)
        if CLOSE_REASONING not in text or reasoning_of(answer):
            return False
        return self._prompt_opens_reasoning or text.lstrip().startswith(OPEN_REASONING)

    def _with_inline_reasoning(self, answer: Message) -> str:
        """Templates read inline reasoning, or want it in a field, or cut it off. Take the way that keeps it, once."""
        text = text_of(answer)
        unopened = text.lstrip().removeprefix(OPEN_REASONING)
        reasoning, _, reply = unopened.partition(CLOSE_REASONING)

        def is_faithful(written: str | None) -> bool:
            if written is None or not (contains(written, reasoning) and contains(written, reply)):
                return False
            seen = self._reasoning_tags + written
            tags_as_given = seen.count(CLOSE_REASONING) == text.count(CLOSE_REASONING)
            return tags_as_given and seen.count(OPEN_REASONING) == unopened.count(OPEN_REASONING) + 1

        in_field = {**with_text(answer, reply.lstrip()), "reasoning_content": reasoning.strip()}
        for candidate in (answer, in_field):
            written = self._as_rendered(candidate)
            if written is not None and is_faithful(written):
                return written
        if self._prompt_opens_reasoning:
            spacing = self._reasoning_tags.rpartition(OPEN_REASONING)[2]  # which the prompt has written already
            return self.verbatim(with_text(answer, unopened.removeprefix(spacing)))
        written = self._after_header(with_text(answer, _PROBE)).replace(_PROBE, text)
        if is_faithful(written):
            return written
        if reasoning.strip():
            raise BadRow(_ALREADY_CLOSED)
        return self.of(with_text(answer, reply.lstrip()))  # an empty block, which the template writes itself


def contains(rendered: str, text: str) -> bool:
    """Say whether a template's output has the text, whatever it did to the white space, and even as a JSON string."""
    if text in rendered:
        return True
    squeezed = "".join(rendered.split())
    spellings = (text, json.dumps(text.strip(), ensure_ascii=False)[1:-1])
    return any("".join(spelling.split()) in squeezed for spelling in spellings)


def _common_start(one: str, other: str) -> str:
    """Return the longest start that the two have in common and that does not end inside a tag."""
    start = ""
    for piece, other_piece in zip(_TAG_OR_CHARACTER.findall(one), _TAG_OR_CHARACTER.findall(other), strict=False):
        if piece != other_piece:
            break
        start += piece
    return start
