"""Answers as the first release wrote them: their text and one end-of-turn token, whatever the template would write.

Nothing new is trained this way. It serves the runs and reward models that were, so they are scored as they learned.
"""

from typing import Any

from forktune.data.errors import BadRow, first_line
from forktune.data.example import Example, ScoredTurn, text_message, text_of
from forktune.data.rendering.coverage import Coverage
from forktune.data.rendering.template import TEMPLATE_ERRORS, ChatTemplate, Dialect
from forktune.data.rendering.tokens import Tokens

_PROBE = "Forktune probe"


class FirstReleaseWriter:
    def __init__(self, template: ChatTemplate, tokens: Tokens) -> None:
        self._template = template
        self._tokens = tokens
        question = [text_message("user", "?")]
        prompt = template.render(question, None, Dialect(), generation_prompt=True)
        whole = template.render([*question, text_message("assistant", _PROBE)], None, Dialect())
        before, _, after = whole.partition(_PROBE)
        lead = before.removeprefix(prompt)
        self.answer_lead = lead if lead.isspace() else ""
        closing = self._encode(after.strip())
        ends_with_added_token = closing and closing[0] in tokens.tokenizer.added_tokens_decoder
        self.end_of_turn: int = closing[0] if ends_with_added_token else tokens.tokenizer.eos_token_id

    def coverage(self, example: Example) -> Coverage:
        return Coverage(Dialect(), drops_earlier_reasoning=False)

    def ids(self, turn: ScoredTurn, tools: list[Any] | None, dialect: Dialect, is_sampled: bool) -> list[int]:
        if not turn.message.keys() & {"tool_calls", "reasoning_content", "thinking"}:
            text = text_of(turn.message)
            return [*self._tokens.encode_plain(self.answer_lead + text if text else ""), self.end_of_turn]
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

    def _encode(self, text: str) -> list[int]:
        with self._tokens.lock:
            return self._tokens.tokenizer.encode(text, add_special_tokens=False)
