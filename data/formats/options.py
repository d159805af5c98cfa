"""What a run wants from its rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from forktune.data.column_names import TRANSCRIPTS, known_names, normalise
from forktune.data.example import FrameSampling, Need
from forktune.data.formats import prompt_template

DOCUMENT_TOKENS = 2048  # without data.max_length. A whole context may be too long for the memory.

TrainOn = Literal["last", "all"]


class Markers(NamedTuple):
    """What a chat template writes around the turns. The examples are ChatML's."""

    first_user: str  # <|im_start|>user\n, after any default system prompt
    system: tuple[str, str] | None  # <|im_start|>system\n and <|im_end|>\n<|im_start|>user\n
    assistant: tuple[str, ...]  # <|im_end|>\n<|im_start|>assistant\n, in history and as the generation prompt
    next_user: str | None  # <|im_end|>\n<|im_start|>user\n
    end: str  # <|im_end|>
    writes_them_once: bool  # it leaves a prompt that has them already as it is


class TemplateFacts(NamedTuple):
    words: tuple[str, ...] = ()  # the keys that the chat template may read from a message
    markers: Markers | None = None  # None where it adds none


@dataclass(frozen=True)
class ReadOptions:
    need: Need
    columns: dict[str, str | None] = field(default_factory=dict)
    prompt: str | None = None
    system: str | None = None
    ignore: Sequence[str] = ()
    group_by: str | None = None
    prefer_by: str | None = None
    media_root: str | None = None
    max_pixels: int | None = None
    video: FrameSampling = field(default_factory=FrameSampling)
    placeholders: dict[str, str] = field(default_factory=dict)  # the model's own, for each kind of media it takes
    template: TemplateFacts = field(default_factory=TemplateFacts)
    use_corrupted: bool = False
    takes_media_pairs: bool = False  # whose two answers are shown different media
    transcribes: bool = False  # as Whisper does, whose rows have a clip and no prompt
    keep_columns: bool = False  # for rewards
    teacher_columns: tuple[str, ...] | None = None  # with a teacher, those that its prompt reads
    has_teacher_prompt: bool = False  # which needs a value in each of those
    has_environment: bool = False  # which is given every column, and may write the prompt itself
    reward_columns: dict[str, bool] = field(default_factory=dict)  # columns that rewards read: must it be a number?
    eval_reward_columns: tuple[str, ...] = ()  # those that eval_rewards read, which only held-out rows need
    train_on: TrainOn = "last"
    pairs: Literal["extremes", "all"] = "all"
    learns_unranked: bool = True  # under `prefer_by`, SFT keeps a prompt that has no better and worse answer
    last_turn_only: bool = False  # of each candidate, wherever they diverge: a reward model scores a chat at its end
    document_tokens: int | None = None  # of a document's window; None where documents are refused

    @property
    def keeps_whole_rankings(self) -> bool:
        """Otherwise a ranking gives its best and its worst answer, as KTO always takes it."""
        return self.need in ("pair", "answers") and self.pairs == "all"

    @property
    def known_columns(self) -> set[str]:
        """The names of the columns that may be read, which also mark the header of a CSV file or a sheet."""
        named = (*prompt_template.columns_in(self.prompt or ""), *self.reward_columns, *self.eval_reward_columns)
        named += self.teacher_columns or ()
        named += TRANSCRIPTS if self.transcribes else ()
        return known_names(self.columns) | set(map(normalise, named))
