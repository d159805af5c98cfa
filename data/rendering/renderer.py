"""Examples to rows and forks, through the model's own processor and chat template."""

import dataclasses
import functools
import re
from collections import Counter
from typing import Any

from forktune.data.cache import Dependencies
from forktune.data.errors import BadRow, InputError, SkipRow
from forktune.data.example import Candidate, Example, Message, UnprocessedPrompt, parts_of, text_message
from forktune.data.fork import Fork
from forktune.data.media import modalities
from forktune.data.media.decoding import Decoded
from forktune.data.rendering import documents
from forktune.data.rendering.answers import TemplateWriter, answer_writer
from forktune.data.rendering.backend import tokenizer_of
from forktune.data.rendering.bridges import Bridges
from forktune.data.rendering.candidates import CandidateEncoder, Chat
from forktune.data.rendering.image_sizes import seen_size
from forktune.data.rendering.options import RenderOptions
from forktune.data.rendering.prompts import PromptEncoder
from forktune.data.rendering.structure import structural_tokens
from forktune.data.rendering.template import ChatTemplate
from forktune.data.rendering.tokens import Tokens, any_of
from forktune.data.rendering.transcription import TranscriptionPrompts, TranscriptWriter
from forktune.data.rendering.turns import RenderedTurn, first_scored, to_forks, within_length
from forktune.data.row import Row
from forktune.data.storage import bytes_digest, digest

_DOCUMENT_PROBE_TOKENS = 16


class Renderer:
    """Each scored turn gets the context that it would have at inference, and the tokens that its template writes."""

    def __init__(self, processor: Any, max_length: int, options: RenderOptions | None = None) -> None:
        self.processor = processor
        self.tokenizer = tokenizer_of(processor)
        self.max_length = max_length
        self.options = options or RenderOptions()
        self.notes: Counter[str] = Counter()  # things that were handled, but that the user should hear of
        self.template_source = processor.chat_template or self.tokenizer.chat_template

        self._template = ChatTemplate(processor, self.template_source, self.options) if self.template_source else None
        self._tokens = Tokens(self.tokenizer, structural_tokens(processor, self._template, self.options))
        self.lock = self._tokens.lock  # to be held by whoever uses the tokenizer directly
        self.transcribes = self.options.transcribes is not None
        make_prompts = TranscriptionPrompts if self.transcribes else PromptEncoder
        self._prompts = make_prompts(processor, self._tokens, self._template, self.options)
        self.placeholders = self._prompts.placeholders
        self.sampling_rate = self._prompts.sampling_rate
        self.check_audio_length = self._prompts.check_audio_length
        self._media_tokens = list(self._prompts.media_tokens.values())
        self.media_ids = set(self.tokenizer.convert_tokens_to_ids(self._media_tokens))
        make_writer = self.options.writer or (TranscriptWriter if self.transcribes else answer_writer)
        self._answers = make_writer(self._template, self._tokens, self.options.stop_ids, self._media_tokens)
        self.end_of_turn = self._answers.end_of_turn
        may_join = not self.options.bidirectional_prompt
        self._candidates = CandidateEncoder(self._template, self._tokens, self._prompts, self._answers, may_join)

    @functools.cached_property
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
        example = Example([text_message("user", "?")], [Candidate([text_message("assistant", "!")], [0])])
        chat = self._template.render(example.messages, None, self._answers.coverage(example).dialect)
        return not chat.endswith(self.text([self.end_of_turn], special=True))

    def row(self, place: str, example: Example) -> Row:
        """Check and tokenise an example. One without answers must leave room for a token."""
        media = self.decode(example)
        modalities.decode(example.teacher_media, self.sampling_rate)  # so that a bad file makes a bad row
        with self._prompts.for_ids_only():
            if example.corrupted and not example.is_media_pair:
                self.first_prompt(example, media | modalities.decode(example.corrupted, self.sampling_rate))
            coverage = self._answers.coverage(example)
            if example.candidates:
                example, forks = self._checked_forks(self._chat(example, media))
            else:
                prompt = self.first_prompt(example, media).prompt
                if len(prompt) >= self.max_length:
                    raise _no_room(len(prompt), needed=len(prompt) + 1)
                forks = [Fork(prompt, [])]

        self._check_embedded(forks)
        if self._prompts.has_structural(example.messages, example.tools):
            self.notes["contain a special token, which is read as plain text"] += 1
        # Check again, since truncation may have removed the turns whose reasoning is dropped.
        if coverage.drops_earlier_reasoning and self._answers.coverage(example).drops_earlier_reasoning:
            self.notes["have earlier reasoning, which the template leaves out of later turns as at inference"] += 1
        return Row(place, example, [Fork(fork.prompt, fork.answers) for fork in forks])

    def windows(self, place: str, document: Example, length: int) -> list[Row]:
        """Tokenise a document, as a row for each window of up to `length` tokens."""
        forks = documents.windows(document.candidates[0].text, self._tokens, min(length, self.max_length))
        self._check_embedded(forks)
        if len(forks) == 1:
            return [Row(place, document, forks)]
        self.notes["are documents that are cut into windows"] += 1
        self.notes["windows are made of those"] += len(forks)
        return [
            Row(f"{place}, window {number}", document.with_responses([self.text(fork.answers[0].ids)]), [fork])
            for number, fork in enumerate(forks, 1)
        ]

    def _checked_forks(self, chat: Chat) -> tuple[Example, list[Fork]]:
        """Return the example with only those turns scored that fit `max_length`, and its forks."""
        example = chat.example
        kept, was_cut = self._within_length(chat)
        pairs = _unequal_pairs(example, kept)
        if not all(kept) or (example.pairs and not pairs):
            raise _why_unusable(example, self._candidates.encode(chat), has_room=all(kept))
        if pairs != example.pairs:
            self.notes["have equal answers of different ranks, which are not compared with each other"] += 1
            example = dataclasses.replace(example, ranked_pairs=pairs)

        if was_cut:
            self.notes["have an answer that was cut at max_length"] += 1
            candidates = [
                Candidate(candidate.messages, candidate.scored[: len(turns)])
                for candidate, turns in zip(example.candidates, kept, strict=True)
            ]
            example = dataclasses.replace(example, candidates=candidates)
        return example, self._to_forks(example, kept)

    def _check_embedded(self, forks: list[Fork]) -> None:
        tokens: list[int] = []
        for fork in forks:
            tokens += fork.prompt
            for answer in fork.answers:
                tokens += answer.ids
        # Some models give their placeholders no row on purpose.
        largest = max(set(tokens) - self.media_ids if self.media_ids else tokens, default=0)
        if largest >= self.options.embedding_rows:
            raise BadRow(
                f"the tokenizer gives the token {self.text([largest], special=True)}, for which the model has no "
                "embedding. Use the model's own tokenizer, or save the model after resize_token_embeddings."
            )

    def decode(self, example: Example) -> Decoded:
        return modalities.decode(example.media, self.sampling_rate, self.options.max_audio_samples)

    def media_of(self, row: Row, corruptions: bool = False) -> Decoded:
        """Decode a prepared row's media, or the user's own corruptions of them. Their files may have gone since."""
        try:
            return modalities.decode(row.example.corrupted if corruptions else row.example.media, self.sampling_rate)
        except BadRow as problem:
            raise InputError(f"{row.place}: {problem}") from None

    def seen_sizes(self, row: Row) -> list[tuple[int, int]]:
        """Return the width and height of each of the row's images, as the processor resizes it."""
        images = self.media_of(row.with_example(media={"image": row.example.media.get("image", [])}))["image"]
        with self.lock:
            return [seen_size(self.processor.image_processor, image) for image in images]

    def forks(self, row: Row, media: Decoded | None = None) -> list[Fork]:
        """Return the row's forks with their media tensors: of its own media, or of `media` in their place."""
        if not row.example.media:
            return row.forks
        if not row.example.candidates:
            return [self.prompt_fork(row)]
        try:
            candidates = self._candidates.encode(self._chat(row.example, media or self.decode(row.example)))
        except (BadRow, SkipRow) as problem:
            raise InputError(f"{row.place}: {problem}") from None
        # Other media may take more or fewer tokens, but the same ones must be scored.
        kept = [first_scored(turns, row.scored_tokens(candidate)) for candidate, turns in enumerate(candidates)]
        return self._to_forks(row.example, kept)

    def prompt_fork(self, row: Row) -> Fork:
        """Return what the model is given to answer, with its media and without answers."""
        if row.example.is_document:  # its beginning, since the start-up checks need more than one token
            return Fork(row.prompt_ids + row.answers[0].ids[:_DOCUMENT_PROBE_TOKENS], [])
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
        if len(example.candidates) != 1:
            return row
        _, *later_turns = example.scored_turns()
        for turn in reversed(later_turns):
            asked = dataclasses.replace(example, prompt=turn.context, candidates=[Candidate([turn.message], [0])])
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

    def unprocessed_prompt(self, example: Example) -> UnprocessedPrompt:
        """As `first_prompt`, for a server that processes the media itself."""
        context = example.with_responses([]).prompt
        ids = self._prompts.encode_unprocessed(context, example.tools, self._answers.coverage(example).dialect)
        files = {kind: own[: len(parts_of(context, kind))] for kind, own in example.media.items()}
        return UnprocessedPrompt(ids, files)

    def render(self, example: Example, is_sampled: bool) -> tuple[list[Fork], bool]:
        """Return the forks of an example that was not prepared for this model, and whether anything was cut.

        This is how a reward model gets its input. `is_sampled` says that a model wrote the answers.
        """
        chat = self._chat(example, self.decode(example), is_sampled)
        kept, was_cut = self._within_length(chat)
        if not all(kept):
            raise _no_room_in(self._candidates.encode(chat))
        forks = self._to_forks(example, kept)
        self._check_embedded(forks)
        return forks, was_cut

    def stand_in(self, answer: Message, tools: list[Any] | None = None) -> tuple[Example, list[int]]:
        """Return a made-up exchange with this answer, and the answer's ids, to learn how the model writes it."""
        example = Example([text_message("user", "?")], [], tools).with_responses([answer])
        dialect = self._answers.coverage(example).dialect
        return example, self._answers.ids(next(example.scored_turns()), tools, dialect, False)

    def bridges(self, tools: list[Any] | None, unprocessed: bool = False) -> Bridges:
        """Return what joins the turns of an episode with these tools."""
        if self._template is None or self.options.bidirectional_prompt:
            raise BadRow("the model takes no chat of several turns. Choose a chat model, or set model.chat_template.")
        writer = TemplateWriter(self._template, self._tokens, self.options.stop_ids, self._media_tokens)
        return Bridges(self._template, self._tokens, self._prompts, writer, tools, unprocessed)

    def as_plain_text(self, text: str) -> str:
        """Some processors take no structural token as text, so each gets an invisible word joiner after its start."""
        if not self.placeholders:
            return text
        return self._tokens_and_placeholders.sub(lambda token: f"{token[0][0]}\u2060{token[0][1:]}", text)

    @functools.cached_property
    def _tokens_and_placeholders(self) -> re.Pattern[str]:
        in_data = [f"<{kind}>" for kind in self.placeholders]  # as a file of sampled episodes would read them
        return any_of({*self._tokens.structural, *self.placeholders.values(), *in_data})

    def room_after(self, row: Row) -> int:
        """Return how many tokens the row's prompt leaves for an answer."""
        return self.max_length - len(row.prompt_ids)

    def text(self, ids: list[int], special: bool = False) -> str:
        return self._tokens.decode(ids, special)

    def response_text(self, ids: list[int]) -> str:
        """Decode a sampled answer, without the space that the template puts before every answer."""
        return self._answers.text(ids)

    def _chat(self, example: Example, media: Decoded, is_sampled: bool = False) -> Chat:
        rejected = None
        if example.is_media_pair:
            rejected = media | modalities.decode(example.corrupted, self.sampling_rate, self.options.max_audio_samples)
        return Chat(example, self._answers.coverage(example).dialect, media, is_sampled, rejected)

    def _within_length(self, chat: Chat) -> tuple[list[list[RenderedTurn]], bool]:
        """Return what fits of each candidate's turns, and whether anything was cut."""
        candidates = self._candidates.encode(chat, self.max_length)
        return [within_length(turns, self.max_length) for turns in candidates], _longest(candidates) > self.max_length

    def _to_forks(self, example: Example, candidates: list[list[RenderedTurn]]) -> list[Fork]:
        """The sides of a media pair share nothing, even where their ids are the same."""
        forks = []
        for side in (candidates[:1], candidates[1:]) if example.is_media_pair else (candidates,):
            turns = [turn for turns in side for turn in turns]
            forks += to_forks(turns, self.media_ids, self.options.bidirectional_prompt)
        return forks


def processor_dependencies(processor: Any) -> Dependencies:
    tokenizer = tokenizer_of(processor)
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


def _unequal_pairs(example: Example, candidates: list[list[RenderedTurn]]) -> list[tuple[int, int]]:
    if example.is_media_pair:
        return example.pairs
    tokens = [[(turn.start, turn.context, turn.ids) for turn in turns] for turns in candidates]
    return [(better, worse) for better, worse in example.pairs if tokens[better] != tokens[worse]]


def _why_unusable(example: Example, whole: list[list[RenderedTurn]], has_room: bool) -> SkipRow:
    """`whole` has all the turns, so that the length which is advised keeps them all."""
    if example.pairs and not _unequal_pairs(example, whole):
        return SkipRow("the answers are equal")
    if not has_room:
        return _no_room_in(whole)
    needed = _longest(whole)
    return SkipRow("the answers are equal after cutting", f"the row needs a max_length of {needed}", needed)


def _longest(candidates: list[list[RenderedTurn]]) -> int:
    return max(turn.length for turns in candidates for turn in turns)


def _no_room_in(whole: list[list[RenderedTurn]]) -> SkipRow:
    return _no_room(max(len(turns[0].context) for turns in whole), needed=_longest(whole))


def _no_room(prompt_length: int, needed: int) -> SkipRow:
    detail = f"the prompt has {prompt_length} tokens, and the row needs a max_length of {needed}"
    return SkipRow("the prompt leaves no room for an answer", detail, needed)
