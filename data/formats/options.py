"""What a run wants from its rows."""

from dataclasses import dataclass, field
from typing import Literal

from forktune.data.example import Need
from forktune.data.formats.marks import TrainOn


@dataclass(frozen=True)
class ReadOptions:
    need: Need
    columns: dict[str, str | None] = field(default_factory=dict)
    prefer_by: str | None = None
    media_root: str | None = None
    placeholders: dict[str, str] = field(default_factory=dict)  # the model's own, for each kind of media it takes
    use_corrupted: bool = False
    keep_columns: bool = False  # for rewards
    reward_columns: dict[str, bool] = field(default_factory=dict)  # columns that rewards read: must it be a number?
    held_out_columns: tuple[str, ...] = ()  # those that eval_rewards read, which only held-out rows need
    train_on: TrainOn = "last"
    pairs: Literal["extremes", "all"] = "extremes"
    labels_are_classes: bool = False  # for SFT: a label of 0 is then no thumb down
    last_turn_only: bool = False  # of each side, wherever the sides part: a reward model scores a chat at its end
    first_release: bool = False  # read rows as that release did, for the runs that it made
