"""Answers as earlier releases wrote and read them.

Nothing new is trained this way. It serves the runs and reward models that were, so they are scored as they learned.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from forktune.data.errors import BadRow, first_line
from forktune.data.example import Example, ScoredTurn, text_message, text_of
from forktune.data.rendering.answers import AnswerWriter, answer_writer
from forktune.data.rendering.coverage import Coverage
from forktune.data.rendering.template import TEMPLATE_ERRORS, ChatTemplate, Dialect
from forktune.data.rendering.tokens import Tokens

_PROBE = "Forktune probe"


@dataclass(frozen=True)
class OldWriter:
    """A value for `RenderOptions.writer`. Both releases spelled out every special token in a user's text."""

    ignores_template: bool  # the first release's tokens
    hides_special_tokens: bool  # from rewards, in any run that the first release began

    def __call__(
        self, template: ChatTemplate | None, tokens: Tokens, stop_ids: Collection[int], placeholders: Collection[str]
    ) -> AnswerWriter:
        tokens.set_structural(tokens.special)  # for prompts too
        writer: AnswerWriter
        if self.ignores_template and template is not None:
            writer = _FirstReleaseWriter(template, tokens)
        else:
            writer = answer_writer(template, tokens, stop_ids, placeholders)
        return _Hiding(writer, tokens.special.values() if self.hides_special_tokens else ())


class _Hiding:
    """It leaves some tokens out of sampled answers. A renderer takes no shortcuts with a writer that is not its own."""

    def __init__(self, writer: AnswerWriter, hidden_ids: Collection[int]) -> None:
        self._writer = writer
        self._hidden = set(hidden_ids)

    def text(self, ids: list[int]) -> str:
        return self._writer.text([token for token in ids if token not in self._hidden])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._writer, name)


class _FirstReleaseWriter:
    """An answer is its text and one end-of-turn token, whatever the template would write."""

    def __init__(self, template: ChatTemplate, tokens: Tokens) -> None:
        self._template = template
        self._tokens = tokens
        question = [text_message("user", "?")]
        prompt = template.render(question, None, Dialect(), generation_prompt=True)
        whole = template.render([*question, text_message("assistant", _PROBE)], None, Dialect())
        before, _, after = whole.partition(_PROBE)
        lead = before.removeprefix(prompt)
        self._answer_lead = lead if lead.isspace() else ""
        closing = self._encode(after.strip())
        ends_with_added_token = closing and closing[0] in tokens.tokenizer.added_tokens_decoder
        self.end_of_turn: int = closing[0] if ends_with_added_token else tokens.tokenizer.eos_token_id

    def coverage(self, example: Example) -> Coverage:
        return Coverage(Dialect(), drops_earlier_reasoning=False)

    def ids(self, turn: ScoredTurn, tools: list[Any] | None, dialect: Dialect, is_sampled: bool) -> list[int]:
        if not turn.message.keys() & {"tool_calls", "reasoning_content", "thinking"}:
            text = text_of(turn.message)
            return [*self._tokens.encode_plain(self._answer_lead + text if text else ""), self.end_of_turn]
        try:
            prompt = self._template.render(turn.context, tools, dialect, generation_prompt=True)
            whole = self._template.render([*turn.context, turn.message], tools, dialect)
        except TEMPLATE_ERRORS as error:
            raise BadRow(f"the chat template refuses this answer: {first_line(error)}") from None
        if not whole.startswith(prompt):
            raise BadRow("the chat template does not write this answer after the prompt. Give the answer as text.")
        ids = self._encode(whole[len(prompt) :].rstrip())
        if self.end_of_turn in ids:
            return ids[: ids.index(self.end_of_turn) + 1]
        return ids if ids and ids[-1] in self._tokens.tokenizer.all_special_ids else [*ids, self.end_of_turn]

    def text(self, ids: list[int]) -> str:
        return self._tokens.decode(ids, special=True).removeprefix(self._answer_lead)

    def _encode(self, text: str) -> list[int]:
        with self._tokens.lock:
            return self._tokens.tokenizer.encode(text, add_special_tokens=False)
