"""Examples to rows and forks, through the model's own processor and chat template."""

import dataclasses
from collections import Counter
from typing import Any

from forktune.data.cache import Dependencies
from forktune.data.errors import BadRow, InputError, SkipRow
from forktune.data.example import Branch, Example, text_message
from forktune.data.fork import Fork
from forktune.data.media import decoding
from forktune.data.media.decoding import Decoded
from forktune.data.rendering.answers import answer_writer
from forktune.data.rendering.options import RenderOptions
from forktune.data.rendering.prompts import PromptEncoder
from forktune.data.rendering.structure import structural_tokens
from forktune.data.rendering.template import ChatTemplate
from forktune.data.rendering.tokens import Tokens
from forktune.data.rendering.turns import Turn, first_scored, to_forks, within_length
from forktune.data.row import Row
from forktune.data.storage import bytes_digest, digest


class Renderer:
    """Each scored turn gets the context that it would have at inference, and the tokens that its template writes."""

    def __init__(self, processor: Any, max_length: int, options: RenderOptions | None = None) -> None:
        self.processor = processor
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.max_length = max_length
        self.options = options or RenderOptions()
        self.notes: Counter[str] = Counter()  # things that were handled, but that the user should hear of
        self.template_source = processor.chat_template or self.tokenizer.chat_template

        self._template = ChatTemplate(processor, self.template_source, self.options) if self.template_source else None
        self._tokens = Tokens(self.tokenizer, structural_tokens(processor, self._template, self.options))
        self._prompts = PromptEncoder(processor, self._tokens, self._template, self.options)
        self.placeholders = self._prompts.placeholders
        self.sampling_rate = self._prompts.sampling_rate
        self._media_ids = set(self.tokenizer.convert_tokens_to_ids(list(self.placeholders.values())))
        make_writer = self.options.writer or answer_writer
        self._answers = make_writer(self._template, self._tokens, self.options.stop_ids, self.placeholders.values())
        self.end_of_turn = self._answers.end_of_turn

    @property
    def dependencies(self) -> Dependencies:
        """Everything that decides the ids."""
        template = self._template and self._template.fingerprint_parts  # with the date, if the template prints it
        options = {**vars(self.options), "date": None, "writer": repr(self.options.writer)}
        return processor_dependencies(self.processor).computed_with(
            template=template, options=options, max_length=self.max_length
        )

    @property
    def writes_after_last_turn(self) -> bool:
        """Say whether the template goes on after the token that ends a chat's last answer, as with a line break."""
        if self._template is None:
            return False
        example = Example([text_message("user", "?")], [Branch([text_message("assistant", "!")], [0])])
        chat = self._template.render(example.messages, None, self._answers.coverage(example).dialect)
        return not chat.endswith(self.text([self.end_of_turn], special=True))

    def row(self, place: str, example: Example, reserve: int = 1) -> Row:
        """Check and tokenise an example. One without answers must leave `reserve` tokens for them."""
        media = self.decode(example)
        with self._prompts.for_ids_only():
            if example.corrupted:
                self.first_prompt(example, media | decoding.decode(example.corrupted, self.sampling_rate))
            if example.branches:
                example, forks = self._checked_forks(example, media)
            else:
                prompt = self.first_prompt(example, media).prompt
                if len(prompt) + reserve > self.max_length:
                    raise _no_room(len(prompt), needed=len(prompt) + reserve)
                forks = [Fork(prompt, [])]

        self._check_embedded(forks)
        if self._prompts.has_structural(example.messages, example.tools):
            self.notes["contain a special token, which is read as plain text"] += 1
        if self._answers.coverage(example).drops_earlier_reasoning:
            self.notes["have earlier reasoning, which the template leaves out of later turns as at inference"] += 1
        return Row(place, example, [dataclasses.replace(fork, media={}) for fork in forks])

    def _checked_forks(self, example: Example, media: Decoded) -> tuple[Example, list[Fork]]:
        """Return the example with only those turns scored that fit `max_length`, and its forks."""
        whole = self._turns_by_side(example, media)
        needed = max(turn.length for turns in whole for turn in turns)
        if example.pairs and not _unequal_pairs(example, whole):
            raise SkipRow("the answers are equal")
        kept = self._within_length(whole)
        pairs = _unequal_pairs(example, kept)
        if example.pairs and not pairs:
            raise SkipRow("the answers are equal after cutting", f"the row needs a max_length of {needed}", needed)
        if pairs != example.pairs:
            self.notes["have equal answers of different ranks, which are not compared with each other"] += 1
            example = dataclasses.replace(example, ranked_pairs=pairs)

        if needed > self.max_length:
            self.notes["have an answer that was cut at max_length"] += 1
        branches = [
            Branch(branch.messages, branch.scored[: len(turns)])
            for branch, turns in zip(example.branches, kept, strict=True)
        ]
        return dataclasses.replace(example, branches=branches), self._to_forks(kept)

    def _check_embedded(self, forks: list[Fork]) -> None:
        tokens = {token for fork in forks for ids in (fork.prompt, *(one.ids for one in fork.answers)) for token in ids}
        largest = max(tokens - self._media_ids, default=0)  # some models give their placeholders no row on purpose
        if largest >= self.options.embedding_rows:
            raise BadRow(
                f"the tokenizer gives the token {self.text([largest], special=True)}, for which the model has no "
                "embedding. Use the model's own tokenizer, or save the model after resize_token_embeddings."
            )

    def decode(self, example: Example) -> Decoded:
        return decoding.decode(example.media, self.sampling_rate, self.options.longest_clip)

    def media_of(self, row: Row, corruptions: bool = False) -> Decoded:
        """Decode a prepared row's media, or the user's own corruptions of them. Their files may have gone since."""
        try:
            return decoding.decode(row.example.corrupted if corruptions else row.example.media, self.sampling_rate)
        except BadRow as problem:
            raise InputError(f"{row.place}: {problem}") from None

    def forks(self, row: Row, media: Decoded | None = None) -> list[Fork]:
        """Return the row's forks with their media tensors: of its own media, or of `media` in their place."""
        if not row.example.media:
            return row.forks
        if not row.example.branches:
            return [self.prompt_fork(row)]
        try:
            sides = self._turns_by_side(row.example, media or self.decode(row.example))
        except (BadRow, SkipRow) as problem:
            raise InputError(f"{row.place}: {problem}") from None
        # Other media may take more or fewer tokens, but the same ones must be scored.
        return self._to_forks([first_scored(turns, row.scored_tokens(side)) for side, turns in enumerate(sides)])

    def prompt_fork(self, row: Row) -> Fork:
        """Return what the model is given to answer, with its media and without answers."""
        if not row.example.media:
            return Fork(row.prompt_ids, [])
        try:
            return self.first_prompt(row.example)
        except (BadRow, SkipRow) as problem:
            raise InputError(f"{row.place}: {problem}") from None

    def last_question(self, row: Row) -> Row:
        """Of a chat that is scored on several turns, return the last that fits, as a row for a model to answer.

        The two chats of a pair have no question in common once they part, so their row stays as it is.
        """
        example = row.example
        if len(example.branches) != 1:
            return row
        _, *later_turns = example.scored_turns()
        for turn in reversed(later_turns):
            asked = dataclasses.replace(example, prompt=turn.context, branches=[Branch([turn.message], [0])])
            ids = self.first_prompt(asked, self.media_of(row)).prompt
            if len(ids) < self.max_length:
                return dataclasses.replace(row, example=asked, forks=[Fork(ids, [])])
        return row

    def first_prompt(self, example: Example, media: Decoded | None = None) -> Fork:
        """Return the context of the example's first scored turn, as a fork without answers."""
        dialect = self._answers.coverage(example).dialect
        context = example.with_responses([]).prompt
        ids, tensors = self._prompts.encode(context, example.tools, dialect, media or self.decode(example))
        return Fork(ids, [], tensors)

    def render(self, example: Example, is_sampled: bool) -> tuple[list[Fork], bool]:
        """Return the forks of an example that was not prepared for this model, and whether anything was cut.

        This is how a reward model gets its input. `is_sampled` says that a model wrote the answers.
        """
        whole = self._turns_by_side(example, self.decode(example), is_sampled)
        was_cut = any(turn.length > self.max_length for turns in whole for turn in turns)
        forks = self._to_forks(self._within_length(whole))
        self._check_embedded(forks)
        return forks, was_cut

    def room_after(self, row: Row) -> int:
        """Return how many tokens the row's prompt leaves for an answer."""
        return self.max_length - len(row.prompt_ids)

    def text(self, ids: list[int], special: bool = False) -> str:
        return self._tokens.decode(ids, special)

    def response_text(self, ids: list[int]) -> str:
        """Decode a sampled answer, without the space that the template puts before every answer."""
        return self._answers.text(ids)

    def _turns_by_side(self, example: Example, media: Decoded, is_sampled: bool = False) -> list[list[Turn]]:
        dialect = self._answers.coverage(example).dialect
        sides: list[list[Turn]] = [[] for _ in example.branches]
        first_prompt = None  # all the sides have it, and its media are costly to process
        for turn in example.scored_turns():
            if len(turn.context) == len(example.prompt):
                first_prompt = first_prompt or self._prompts.encode(turn.context, example.tools, dialect, media)
                prompt = first_prompt
            else:
                prompt = self._prompts.encode(turn.context, example.tools, dialect, media)
            ids = self._answers.ids(turn, example.tools, dialect, is_sampled)
            sides[turn.side].append(Turn(turn.side, prompt.ids, ids, prompt.media, turn.message.get("weight", 1.0)))
        return sides

    def _within_length(self, sides: list[list[Turn]]) -> list[list[Turn]]:
        kept = [within_length(turns, self.max_length) for turns in sides]
        if not all(kept):
            prompt_length = max(len(turns[0].context) for turns in sides)
            raise _no_room(prompt_length, needed=max(turn.length for turns in sides for turn in turns))
        return kept

    def _to_forks(self, sides: list[list[Turn]]) -> list[Fork]:
        turns = [turn for turns in sides for turn in turns]
        return to_forks(turns, self._media_ids, self.options.bidirectional_prompt)


def processor_dependencies(processor: Any) -> Dependencies:
    tokenizer = getattr(processor, "tokenizer", processor)
    content: dict[str, str | None] = {
        "vocabulary": digest(tokenizer.get_vocab()),
        "chat template": digest(processor.chat_template or tokenizer.chat_template),
    }
    # The way in which these are written out varies with the libraries' versions.
    rules = tokenizer.backend_tokenizer.to_str() if hasattr(tokenizer, "backend_tokenizer") else ""
    computation = {
        "tokenizer": bytes_digest(rules.encode()),
        "special tokens": tokenizer.special_tokens_map,
        "processor": None if processor is tokenizer else processor.to_dict(),
    }
    return Dependencies(content, computation)


def _unequal_pairs(example: Example, sides: list[list[Turn]]) -> list[tuple[int, int]]:
    tokens = [[(turn.context, turn.ids) for turn in turns] for turns in sides]
    return [(better, worse) for better, worse in example.pairs if tokens[better] != tokens[worse]]


def _no_room(prompt_length: int, needed: int) -> SkipRow:
    detail = f"the prompt has {prompt_length} tokens, and the row needs a max_length of {needed}"
    return SkipRow("the prompt leaves no room for an answer", detail, needed)
