"""A turn's scored tokens: what the template writes after its generation prompt, through the first stop token."""

from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

from forktune.data.errors import BadRow, InputError, first_line
from forktune.data.example import Candidate, Example, Message, ScoredTurn, reasoning_of, text_message, text_of
from forktune.data.rendering.continuation import Continuation, contains
from forktune.data.rendering.coverage import Coverage, CoverageCheck
from forktune.data.rendering.template import TEMPLATE_ERRORS, ChatTemplate, Dialect
from forktune.data.rendering.tokens import CLOSE_REASONING, OPEN_REASONING, Tokens, all_text, any_of

_ANSWER = "ForktuneAnswer"
_QUESTION = "ForktuneQuestion"
_NO_END = "The tokenizer has no end-of-text token. Give a model.chat_template that ends each turn."


class AnswerWriter(Protocol):
    end_of_turn: int  # the token that ends an ordinary turn

    def coverage(self, example: Example) -> Coverage:
        """Raise `BadRow` where a part of the example would not reach the model."""

    def ids(self, turn: ScoredTurn, tools: list[Any] | None, dialect: Dialect, is_sampled: bool) -> list[int]:
        """`is_sampled` says that a model wrote the turn, so that it must be scored whatever its form."""

    def text(self, ids: list[int]) -> str:
        """Decode a sampled answer."""


def answer_writer(
    template: ChatTemplate | None, tokens: Tokens, stop_ids: Collection[int], placeholders: Collection[str]
) -> AnswerWriter:
    if template is None:
        return RawWriter(tokens, placeholders)
    return TemplateWriter(template, tokens, stop_ids, placeholders)


class RawWriter:
    """For a model without a template, an answer is its text and the end-of-text token."""

    def __init__(self, tokens: Tokens, placeholders: Collection[str]) -> None:
        if tokens.tokenizer.eos_token_id is None:
            raise InputError(_NO_END)
        self._tokens = tokens
        self.end_of_turn: int = tokens.tokenizer.eos_token_id
        self._control_ids = {self.end_of_turn, *tokens.tokenizer.convert_tokens_to_ids(list(placeholders))}

    def coverage(self, example: Example) -> Coverage:
        return Coverage(Dialect(), drops_earlier_reasoning=False)

    def ids(self, turn: ScoredTurn, tools: list[Any] | None, dialect: Dialect, is_sampled: bool) -> list[int]:
        if "tool_calls" in turn.message or reasoning_of(turn.message):
            raise BadRow("an answer with tool calls or reasoning needs a chat template. Set model.chat_template.")
        ids = self._tokens.encode_plain(text_of(turn.message))
        control = list(self._control_ids.intersection(ids))
        if control:
            raise BadRow(f"an answer contains the control token {self._tokens.decode(control, True)}. Remove it.")
        return [*ids, self.end_of_turn]

    def text(self, ids: list[int]) -> str:
        return self._tokens.decode(ids, special=True)


class _Probe(NamedTuple):
    """What a template writes around a plain answer."""

    lead: str  # between the generation prompt and the answer, if that is only white space
    at_chat_end: str  # after the answer, where it is the last turn
    before_next_turn: str  # after the answer, up to the text of a user's turn that follows


class TemplateWriter:
    def __init__(
        self, template: ChatTemplate, tokens: Tokens, stop_ids: Collection[int], placeholders: Collection[str]
    ) -> None:
        self._template = template
        self._tokens = tokens
        self._check_coverage = CoverageCheck(template)
        # A generation config may also list plain tokens, which end a sample but say nothing of the format.
        declared_ids = {*stop_ids, tokens.tokenizer.eos_token_id}
        self._declared_stops = {text for text, token_id in tokens.added.items() if token_id in declared_ids}
        self._added_pattern = any_of(tokens.added)

        probe = self._probe()
        self._answer_lead = probe.lead
        self._spacing_after_turn = probe.at_chat_end[len(probe.at_chat_end.rstrip()) :]
        own_end = self._end_within_turn(probe)
        self._ends_its_turns = own_end is not None
        end = own_end or self._leading_stop(probe.before_next_turn) or tokens.tokenizer.eos_token
        if end is None:
            raise InputError(_NO_END)
        self._end = str(end)
        self.end_of_turn: int = tokens.tokenizer.convert_tokens_to_ids(self._end)
        stops = {*self._declared_stops, self._end}
        self._stop_pattern = any_of(stops)
        self._control_pattern = any_of({*stops, *placeholders})

    def coverage(self, example: Example) -> Coverage:
        return self._check_coverage(example)

    def ids(self, turn: ScoredTurn, tools: list[Any] | None, dialect: Dialect, is_sampled: bool) -> list[int]:
        return self._tokens.encode_after(*self.written(turn, tools, dialect, is_sampled))

    def written(
        self, turn: ScoredTurn, tools: list[Any] | None, dialect: Dialect, is_sampled: bool = False
    ) -> tuple[str, str]:
        """Return the text of the turn's prompt, and its own."""
        answer = turn.message
        written = all_text(answer)
        if self._tokens.has_structural(written, is_assistant=True):
            answer = self._tokens.escape(answer)
            written = all_text(answer)
        # Structural tokens are text by now. These are added tokens that the tokenizer cannot be made to split.
        control = self._control_pattern.search(written)
        if control:
            raise BadRow(f"an answer contains the control token {control[0]}. Remove it.")

        def render(messages: list[Message], generation_prompt: bool) -> str:
            return self._template.render(messages, tools, dialect, generation_prompt)

        try:
            continuation = Continuation(render, turn.context)
            try:
                text = self._through_first_stop(continuation.of(answer), continuation, answer)
                _check_nothing_was_cut(answer, text)
            except BadRow:
                if not is_sampled:
                    raise
                text = self._through_first_stop(continuation.verbatim(answer), continuation, answer)
        except TEMPLATE_ERRORS as error:
            raise BadRow(f"the chat template refuses this answer: {first_line(error)}") from None
        return continuation.prompt, text

    def text(self, ids: list[int]) -> str:
        return self._tokens.decode(ids, special=True).removeprefix(self._answer_lead)

    def _through_first_stop(self, text: str, continuation: Continuation, answer: Message) -> str:
        stop = self._stop_pattern.search(text)
        if stop:
            return text[: stop.end()]
        if self._ends_its_turns and text.rstrip().endswith(self._tokens.structural):
            return text.rstrip()  # a tool call with an ending of its own
        # The template has not ended the turn, so the model ends it by beginning the next one, or with end-of-text.
        end = self._end
        if "tool_calls" in answer:
            result = {**text_message("tool", "?"), "tool_call_id": answer["tool_calls"][0].get("id")}
            end = self._leading_stop(continuation.written_after(answer, result)) or end
        return text.removesuffix(self._spacing_after_turn) + end

    def _probe(self) -> _Probe:
        question = text_message("user", "?")
        answer = text_message("assistant", _ANSWER)
        try:
            dialect = self.coverage(Example([question], [Candidate([answer], [0])])).dialect
            prompt = self._template.render([question], None, dialect, generation_prompt=True)
            whole = self._template.render([question, answer], None, dialect)
        except BadRow as problem:
            raise InputError(f"A question and its answer cannot be rendered: {problem}") from None
        before, _, at_chat_end = whole.partition(_ANSWER)
        lead = before.removeprefix(prompt)
        try:
            longer = self._template.render([question, answer, text_message("user", _QUESTION)], None, dialect, True)
        except TEMPLATE_ERRORS:  # it takes only one exchange
            longer = ""
        before_next_turn = longer.partition(_ANSWER)[2].partition(_QUESTION)[0]
        return _Probe(lead if lead.isspace() else "", at_chat_end, before_next_turn)

    def _end_within_turn(self, probe: _Probe) -> str | None:
        """Return the token with which the template ends a turn, if it writes one."""
        closing = self._added_pattern.findall(probe.at_chat_end)
        # Some add an end-of-text token at the end of a chat, after the token that ends each turn.
        in_every_turn = []
        for token, mid_chat in zip(closing, self._added_pattern.findall(probe.before_next_turn), strict=False):
            if token != mid_chat:
                break
            in_every_turn.append(token)
        candidates = in_every_turn or closing
        declared = [token for token in candidates if token in self._declared_stops]
        if declared:
            return declared[0]
        if not candidates or not probe.at_chat_end.lstrip().startswith(candidates[0]):
            return None
        # Plain text among the tokens is the next turn's header, which some templates always write.
        has_plain_text = bool(self._added_pattern.sub("", probe.at_chat_end).strip())
        return candidates[0] if has_plain_text else candidates[-1]

    def _leading_stop(self, text: str) -> str | None:
        first = self._added_pattern.match(text.lstrip())
        return first[0] if first and first[0] in self._declared_stops else None


def _check_nothing_was_cut(answer: Message, written: str) -> None:
    """A template may also cut an answer by what it says, or write a part of it after the stop token."""
    text = text_of(answer)
    if answer.keys() == {"role", "content"} and text in written:
        return
    text = text.replace(OPEN_REASONING, CLOSE_REASONING)
    parts = [("a part of the answer's text", piece) for piece in text.split(CLOSE_REASONING)]
    parts.append(("a part of the answer's reasoning", reasoning_of(answer)))
    for number, call in enumerate(answer.get("tool_calls", []), 1):
        parts.append((f"the answer's tool call {number}", str(call["function"]["name"])))
    for name, part in parts:
        if not contains(written, part):
            raise BadRow(
                f"the chat template leaves out {name}, or writes it after the turn has ended. "
                "Remove that part, or give a model.chat_template that writes it."
            )
