"""The tokenised turns of an example's candidates: each from its own context, or through windows where that is exact."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from forktune.data.errors import BadRow
from forktune.data.example import Candidate, Example, Message, ScoredTurn, parts_of, text_message
from forktune.data.fork import CHOSEN
from forktune.data.media.decoding import Decoded
from forktune.data.rendering import windows
from forktune.data.rendering.answers import AnswerWriter, RawWriter, TemplateWriter
from forktune.data.rendering.prompts import Prompt, PromptEncoder
from forktune.data.rendering.template import TEMPLATE_ERRORS, ChatTemplate, Dialect
from forktune.data.rendering.tokens import Tokens
from forktune.data.rendering.turns import RenderedTurn

_PROBE_TURNS = 32


@dataclass
class Chat:
    """An example, with all that its turns have in common."""

    example: Example
    dialect: Dialect
    media: Decoded
    is_sampled: bool = False
    rejected_media: Decoded | None = None  # what the candidates after the first are shown, in a media pair
    first_prompt: Prompt | None = None  # kept once it is known, since its media are costly to process

    def shown_to(self, candidate: int) -> Decoded:
        return self.media if self.rejected_media is None or candidate == CHOSEN else self.rejected_media

    def media_of(self, candidate: int) -> Decoded:
        """Return the prompt's and then the candidate's own, without those of the candidates between."""
        example = self.example
        between = [message for earlier in example.candidates[:candidate] for message in earlier.messages]
        own = {}
        for kind, values in self.shown_to(candidate).items():
            start = len(parts_of(example.prompt, kind))
            own[kind] = values[:start] + values[start + len(parts_of(between, kind)) :]
        return own


class _DoesNotAppend(Exception):
    """A turn's context is not the turn before it and then more."""


_NO_WINDOWS = (_DoesNotAppend, BadRow, *TEMPLATE_ERRORS)  # a template may refuse a window, and take the real chat


class CandidateEncoder:
    def __init__(
        self,
        template: ChatTemplate | None,
        tokens: Tokens,
        prompts: PromptEncoder,
        answers: AnswerWriter,
        may_join: bool,
    ) -> None:
        """`may_join` says that the model can score a turn in the same pass as the one before it."""
        self._template = template
        self._tokens = tokens
        self._prompts = prompts
        self._answers = answers
        self._may_join = may_join
        # Nothing is known of another writer, so it is given every turn with its real context.
        self._takes_shortcuts = isinstance(answers, TemplateWriter | RawWriter)

    def encode(self, chat: Chat, max_length: int | None = None) -> list[list[RenderedTurn]]:
        """Return each candidate's turns. Those after the first that is longer than `max_length` may be left out."""
        limit = max_length if self._takes_shortcuts else None
        return [
            self._through_windows(chat, candidate, limit)
            or _through_first_too_long(self._real_turns(chat, candidate), limit)
            for candidate in range(len(chat.example.candidates))
        ]

    def _real_turns(self, chat: Chat, candidate: int) -> Iterator[RenderedTurn]:
        so_far: list[int] = []
        for number in range(len(chat.example.candidates[candidate].scored)):
            turn = self._real_turn(chat, candidate, number)
            yield turn.after(so_far) if so_far and self._may_join else turn
            so_far = turn.context + turn.ids

    def _real_turn(self, chat: Chat, candidate: int, number: int) -> RenderedTurn:
        example = chat.example
        turn = windows.real_turn(example, candidate, number)
        is_first = len(turn.context) == len(example.prompt) and chat.shown_to(candidate) is chat.media
        prompt = chat.first_prompt if is_first else None
        prompt = prompt or self._prompts.encode(turn.context, example.tools, chat.dialect, chat.media_of(candidate))
        if is_first:
            chat.first_prompt = prompt
        return self._answered(chat, turn, prompt)

    def _answered(self, chat: Chat, turn: ScoredTurn, prompt: Prompt, start: int = 0) -> RenderedTurn:
        ids = self._answers.ids(turn, chat.example.tools, chat.dialect, chat.is_sampled)
        return RenderedTurn(turn.candidate, prompt.ids, ids, prompt.media, turn.message.get("weight", 1.0), start)

    def _through_windows(self, chat: Chat, candidate: int, limit: int | None) -> list[RenderedTurn] | None:
        """Return the candidate's turns if, joined, they are the real context and answer of the last of them."""
        example = chat.example
        if len(example.candidates[candidate].scored) < windows.FEWEST_TURNS:
            return None
        if self._template is None or not (self._takes_shortcuts and self._may_join):
            return None
        # Only the processor gives the ids of media, and of a structural token that is to stay text.
        if example.media or self._prompts.has_structural(example.messages, example.tools):
            return None
        if not self._appends_to_a_probe:
            return None
        try:
            turns = _through_first_too_long(self._windowed_turns(self._template, chat, candidate), limit)
            real = self._real_turn(chat, candidate, len(turns) - 1)
        except _NO_WINDOWS:
            return None
        joined = [token for turn in turns for ids in (turn.context, turn.ids) for token in ids]
        return turns if joined == real.context + real.ids and turns[-1].ids == real.ids else None

    @functools.cached_property
    def _appends_to_a_probe(self) -> bool:
        """Compare every turn of one chat. A row's last turn would not show what a template adds to, say, each fifth."""
        assert self._template is not None
        messages = [text_message(role, "Yes.") for role in ("user", "assistant") * _PROBE_TURNS]
        example = Example(messages[:1], [Candidate(messages[1:], [*range(0, len(messages), 2)])])
        try:
            chat = Chat(example, self._answers.coverage(example).dialect, {})
            return list(self._windowed_turns(self._template, chat, 0)) == list(self._real_turns(chat, 0))
        except _NO_WINDOWS:
            return False

    def _windowed_turns(self, template: ChatTemplate, chat: Chat, candidate: int) -> Iterator[RenderedTurn]:
        example = chat.example

        def prompt_for(messages: list[Message]) -> str:
            return template.render(messages, example.tools, chat.dialect, generation_prompt=True)

        previous = self._real_turn(chat, candidate, 0)
        yield previous
        text = prompt_for(
            windows.real_turn(example, candidate, 0).context
        )  # it ends as the previous turn's prompt does
        opening = prompt_for(windows.opening(example, candidate))
        for turn in windows.windowed_turns(example, candidate):
            prompt = prompt_for(turn.context)
            # The opening's prompt ends where an answer begins, so the rest is the previous answer and all after it.
            added = prompt[len(opening) :]
            ids = self._tokens.encode_appended(text, added)
            if not prompt.startswith(opening) or ids is None or ids[: len(previous.ids)] != previous.ids:
                raise _DoesNotAppend
            previous = self._answered(chat, turn, Prompt(ids[len(previous.ids) :], {}), start=previous.length)
            yield previous
            text = self._tokens.boundary(text) + added


def _through_first_too_long(turns: Iterable[RenderedTurn], limit: int | None) -> list[RenderedTurn]:
    taken = []
    for turn in turns:
        taken.append(turn)
        if limit is not None and turn.length > limit:
            break
    return taken
