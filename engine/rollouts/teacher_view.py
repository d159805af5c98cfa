"""What a teacher reads: its own prompt and media in its own template, and then the student's very tokens."""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

import torch

from forktune.data.column_names import is_empty, lookup
from forktune.data.errors import BadRow, InputError, SkipRow
from forktune.data.example import Candidate, Example, MediaFile, Message, parts_of, text_of
from forktune.data.formats import prompt_template
from forktune.data.media import modalities
from forktune.data.rendering.bridges import Bridges
from forktune.data.rendering.renderer import Renderer
from forktune.data.row import Row
from forktune.data.shared_vocabulary import UNSHARED, SharedVocabulary
from forktune.data.storage import digest
from forktune.engine.config import schema
from forktune.engine.rollouts.trajectory import Group, Prompt, Trajectory, Turn

Files = dict[str, list[MediaFile]]
_SLOT = re.compile(rf"<({'|'.join(modalities.MODALITIES)})>\n?")  # the media go before the text in any case


class TeacherView:
    """It gives the teacher's side of a trajectory as another trajectory, with as many sampled tokens."""

    def __init__(self, settings: schema.Teacher, student: Renderer, teacher: Renderer, name: str) -> None:
        self.settings = settings
        self.student = student
        self.renderer = teacher
        self.vocabulary = SharedVocabulary.of(student, teacher, name)
        self._bridges: dict[str, Bridges] = {}

    def of_samples(self, group: Group) -> Group:
        """The group's trajectories have one prompt."""
        prompt = self.prompt(group.prompt.row)
        views = Group()
        for one in group:
            messages, files = (one.episode.messages, one.episode.files) if one.episode else ([], {})
            places = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
            views.append(self._replayed(prompt, [turn.ids for turn in one.turns], messages, places, files))
        return views

    def of_given(self, row: Row) -> Group:
        """For a row's own answer, which may be the rest of a chat."""
        prompt = self.prompt(row)
        example = prompt.row.example
        (candidate,) = example.candidates
        turns = [
            [token for token, _ in run]
            for answer in row.answers
            for is_scored, run in itertools.groupby(
                zip(answer.ids, answer.loss_mask or itertools.repeat(True), strict=False), lambda pair: pair[1]
            )
            if is_scored
        ]
        later = {kind: files[len(parts_of(example.prompt, kind)) :] for kind, files in example.media.items()}
        return Group([self._replayed(prompt, turns, candidate.messages, candidate.scored, later)])

    def prompt(self, row: Row) -> Prompt:
        try:
            example = self.example(row.example)
            fork = self.renderer.first_prompt(example)
        except (BadRow, SkipRow) as problem:
            raise InputError(f"{row.place}: the teacher cannot read this row: {problem}") from None
        return Prompt.rewritten(row, example, fork, self.renderer)

    def example(self, example: Example) -> Example:
        """Return the example as the teacher reads it. It has at most one candidate. Raises `BadRow`."""
        kept = [kind for kind in example.media if self.settings.media and kind not in example.teacher_media]
        messages = _with_only(kept, example.messages)
        media = {kind: example.media[kind] for kind in kept if example.media[kind]}

        place = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=-1)
        turn = messages[place]
        text = self._text(text_of(turn), example.columns)
        if example.media_digests and not self.settings.media and text in text_of(turn):
            raise BadRow(
                "it would get neither the row's media nor any text that the student lacks. Give it their content, as "
                'in teacher.prompt="{transcript} {prompt}". If the student reads that column as its prompt, set '
                "data.columns.prompt=null."
            )
        parts = turn["content"]
        if text != text_of(turn):
            parts = [*(part for part in parts if part["type"] != "text"), {"type": "text", "text": text}]
        if self.settings.media:
            parts = [{"type": kind} for kind, files in example.teacher_media.items() for _ in files] + parts
            media |= example.teacher_media
        messages[place] = turn | {"content": parts}
        self._check_takes(media)
        end = len(example.prompt)
        candidates = [Candidate(messages[end:], one.scored) for one in example.candidates]
        return Example(messages[:end], candidates, example.tools, media)

    def _text(self, own: str, columns: dict[str, Any]) -> str:
        if self.settings.prompt is not None:
            fields = {name: value for name, value in columns.items() if name != prompt_template.OWN_TURN}
            return prompt_template.fill(self.settings.prompt, fields | {prompt_template.OWN_TURN: own}, "teacher")[0]
        replacement, hint = (lookup(columns, name) for name in schema.TEACHER_COLUMNS)
        if isinstance(replacement, list | dict) and replacement:
            raise BadRow("teacher_prompt must be the text of one user turn, and not messages. Give just that text.")
        text = own if is_empty(replacement) else _SLOT.sub("", str(replacement))
        return text if is_empty(hint) else f"{text}\n\n{hint}"

    def _check_takes(self, media: Files) -> None:
        for kind in media:
            if kind not in self.renderer.placeholders or self.settings.server is not None:
                raise BadRow(
                    f"it takes no {kind}{' through a server' if self.settings.server else ''}. Set "
                    'teacher.media=false, and give it the content, as in teacher.prompt="{transcript} {prompt}".'
                )

    def _replayed(
        self, prompt: Prompt, turns: list[list[int]], messages: list[Message], places: Sequence[int], files: Files
    ) -> Trajectory:
        """`messages` follow the prompt and have `files`, and each of `turns` has the ids of the one at its place."""
        example = prompt.row.example
        opening = {kind: own[: len(parts_of(example.prompt, kind))] for kind, own in example.media.items()}
        if not self.settings.media:
            messages, files = _with_only([], messages), {}
        replayed = [Turn(self._mapped(turns[0], prompt.row), [], "stop")]
        context = prompt.fork.prompt
        try:
            self._check_takes({kind: own for kind, own in files.items() if own})
            for ids, (last, place) in zip(turns[1:], itertools.pairwise(places), strict=False):
                so_far = {kind: own[: len(parts_of(messages[:place], kind))] for kind, own in files.items()}
                new = {kind: own[len(parts_of(messages[:last], kind)) :] for kind, own in so_far.items()}
                everything = {kind: opening.get(kind, []) + so_far.get(kind, []) for kind in opening | so_far}
                bridges = self._bridges_for(example.tools)
                observation = bridges.observation(messages[last], messages[last + 1 : place], self._decoded(new))

                before = context + replayed[-1].ids
                has_stop_token = before[-1] in (self.renderer.end_of_turn, *self.renderer.options.stop_ids)
                context = bridges.next_context(
                    before[:-1] if has_stop_token else before,
                    example.prompt + messages[:last],
                    messages[last],
                    observation,
                    functools.partial(self._decoded, everything),
                )
                replayed.append(
                    Turn(self._mapped(ids, prompt.row), [], "stop").after(before, context, observation.media)
                )
        except (BadRow, SkipRow) as problem:
            raise InputError(f"{prompt.row.place}: the teacher cannot read this chat: {problem}") from None
        if len(context) + len(turns[-1]) > self.renderer.max_length:
            raise InputError(too_long(prompt.row, len(context) + len(turns[-1]), self.renderer))
        return Trajectory(prompt, replayed, "", rewards=torch.zeros(0))

    def _mapped(self, ids: list[int], row: Row) -> list[int]:
        mapped = [self.vocabulary.teacher_ids[token] for token in ids]
        mapped[:1] = [self.vocabulary.opening_ids[token] for token in ids[:1]]
        if UNSHARED in mapped:  # none is ever sampled
            token = self.student.text([ids[mapped.index(UNSHARED)]], special=True)
            raise InputError(f"{row.place}: the answer has the token {token}, which the teacher lacks. Remove it.")
        return mapped

    def _decoded(self, files: Files) -> dict[str, list[Any]]:
        return modalities.decode({kind: own for kind, own in files.items() if own}, self.renderer.sampling_rate)

    def _bridges_for(self, tools: list[Any] | None) -> Bridges:
        if digest(tools) not in self._bridges:
            self._bridges[digest(tools)] = self.renderer.bridges(tools)
        return self._bridges[digest(tools)]


def too_long(row: Row, tokens: int, teacher: Renderer) -> str:
    return (
        f"{row.place}: the teacher's prompt and the answer may take {tokens} tokens, and its context is "
        f"{teacher.max_length}. Lower data.max_length or rollout.max_new_tokens, or shorten teacher.prompt."
    )


def _with_only(kinds: list[str], messages: list[Message]) -> list[Message]:
    def parts(message: Message) -> list[dict[str, Any]]:
        return [part for part in message["content"] if part["type"] in ("text", *kinds)] or [
            {"type": "text", "text": ""}
        ]

    return [message | {"content": parts(message)} for message in messages]
