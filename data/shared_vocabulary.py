"""Which of a teacher's tokens each of its student's stands for. The tokens are compared, and not the two sizes."""

from dataclasses import dataclass
from typing import Self

from forktune.data.errors import InputError
from forktune.data.example import text_message
from forktune.data.rendering.renderer import Renderer

UNSHARED = -1
_SPACES = "Ġ▁"  # as byte-level BPE and SentencePiece spell one


@dataclass(frozen=True)
class SharedVocabulary:
    """Both distributions are taken over the tokens that the two have in common, less any media placeholders."""

    teacher_ids: list[int]  # by the student's id
    teacher_size: int
    opening_ids: list[int]  # the same, for a turn's first token

    @classmethod
    def of(cls, student: Renderer, teacher: Renderer, teacher_name: str) -> Self:
        own, theirs = student.tokenizer.get_vocab(), teacher.tokenizer.get_vocab()
        added = student.tokenizer.get_added_vocab().keys() | teacher.tokenizer.get_added_vocab().keys()
        if (own.keys() ^ theirs.keys()) - added:
            raise InputError(
                f"teacher.name: {teacher_name} has another tokenizer than the student, so their tokens cannot be "
                "compared. Choose a teacher of the student's family. Or have it write answers with `forktune sample`, "
                "and train on those with method: sft."
            )
        teacher_size = teacher.options.embedding_rows
        token_of, is_named = {token_id: token for token, token_id in own.items()}, set(theirs.values())

        def teacher_id(token_id: int) -> int:
            if token_id in token_of:
                return theirs.get(token_of[token_id], UNSHARED)
            return UNSHARED if token_id in is_named else token_id  # a row that only pads both heads

        ids = [teacher_id(token_id) for token_id in range(student.options.embedding_rows)]
        # The two may end a turn with different tokens, and the teacher would otherwise punish every stop.
        if teacher.end_of_turn in ids:
            ids[ids.index(teacher.end_of_turn)] = ids[student.end_of_turn]
        ids[student.end_of_turn] = teacher.end_of_turn

        for own_id, their_id in enumerate(ids):
            if their_id >= teacher_size or own_id in student.media_ids or their_id in teacher.media_ids:
                ids[own_id] = UNSHARED
        return cls(ids, teacher_size, _opening_ids(ids, student, teacher))

    @property
    def only_students(self) -> tuple[int, ...]:
        return tuple(own_id for own_id, their_id in enumerate(self.teacher_ids) if their_id == UNSHARED)

    @property
    def only_teachers(self) -> tuple[int, ...]:
        return tuple(sorted(set(range(self.teacher_size)) - set(self.teacher_ids)))


def _opening_ids(ids: list[int], student: Renderer, teacher: Renderer) -> list[int]:
    """After "Assistant:" a word has a space before it, and after a newline it has none. Swap the two if need be."""
    opening_ids = ids.copy()
    if _opens_with_space(student) == _opens_with_space(teacher):
        return opening_ids
    own = student.tokenizer.get_vocab()
    added = student.tokenizer.get_added_vocab().keys() | teacher.tokenizer.get_added_vocab().keys()
    for token, spaced in own.items():
        bare = own.get(token[1:]) if token[0] in _SPACES and token[1:2] not in _SPACES else None
        if bare is not None and token[1:] not in added and max(spaced, bare) < len(ids):
            opening_ids[spaced], opening_ids[bare] = ids[bare], ids[spaced]
    return opening_ids


def _opens_with_space(renderer: Renderer) -> bool:
    """Say whether its template leaves the space before an answer for the model to write."""
    _, ids = renderer.stand_in(text_message("assistant", "Yes"))
    return renderer.tokenizer.convert_ids_to_tokens(ids[0])[0] in _SPACES
