"""What a run stores of itself, as types: run.json, the state in a checkpoint, and summary.json."""

from typing import Any, NotRequired

import pydantic
from typing_extensions import TypedDict

from forktune.data.loader import Cursor
from forktune.engine.distributed.loss_scale import LossScale

FORMAT = 3


class Origin(TypedDict):
    """The models' names work from any directory, unlike those in the config."""

    start: str
    reference: str
    chat_template: str | None  # the text of one that the run was given, since its file may change


class RunRecord(pydantic.BaseModel):
    """run.json. It marks a folder as a run, and has what a report needs before there is a summary."""

    format: int = FORMAT
    content: dict[str, str | None] = {}  # digests of the data and the models that the run began with
    origin: Origin = Origin(start="", reference="", chat_template=None)
    rendering: dict[str, Any] = {}  # how it tokenises its rows
    dtype: str | None = None  # what `model.dtype` came to at its latest start
    steps: int = 0  # that were asked for
    data: list[str] = []  # what became of each source's rows, in words
    code: dict[str, str] = {}  # a digest of each Python file that the config names
    changed_code: list[str] = []  # those of its rewards or its loss that changed between two of its steps
    eval_before: dict[str, float] = {}
    rows_choosing: int | None = None  # how many held-out rows `train.keep_best` goes by
    not_finite_after_step: int | None = None
    learning_rate_changes: list[dict[str, Any]] = []
    tracker_runs: dict[str, str] = {}  # each tracker's name for this run


class RunState(pydantic.BaseModel):
    """All that a checkpoint holds beside the weights and the optimizer."""

    step: int = 0  # the last that is finished
    cursor: Cursor = Cursor()  # where the next step's rows begin
    method: dict[str, Any] = {}  # the method's own, such as PPO's KL coefficient
    loss_scale: LossScale | None = None  # in float16
    train_seconds: float = 0.0
    eval_before: dict[str, float] = {}
    eval_after: dict[str, float] = {}
    # The step's own. It is saved before it is evaluated and logged, so the run may have ended before they were.
    metrics: dict[str, int | float] = {}


class EarlyEnd(TypedDict):
    by: str  # "on_step" or "train.patience"
    planned_steps: int
    patience: NotRequired[int]


class Summary(TypedDict, total=False):
    """The keys of summary.json that are read again. docs/runs.md has them all."""

    steps: int
    best_step: int
    ended_early: EarlyEnd
    train_seconds: float
    device: str
    eval_before: dict[str, float]
    eval_after: dict[str, float]
    eval_changes: dict[str, dict[str, Any]]
