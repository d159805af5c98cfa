"""The keys of each type of reward."""

import typing
from typing import Annotated, Literal

from pydantic import Field

from forktune.engine.config.section import Count, Positive, Section, Text

RESERVED_LABELS = (
    "mean",
    "tied_groups",
    "preference",
)  # as in two metrics under reward/, and a sweep's first objective


class RewardBase(Section):
    scale: float = 1.0
    """The factor by which this reward's score is multiplied."""
    label: Text | None = None
    """Its name in the metrics. When null, it is the type, or a Python function's name."""

    def columns(self) -> dict[str, bool]:
        """Return the columns that every row must have for this reward, each with whether it must hold a number."""
        return {}

    def models(self) -> list[str]:
        """Return the names of the models that this reward loads, so that `check` can look for them."""
        return []


class PythonReward(RewardBase):
    type: Literal["python"]
    """The score is what your own function returns."""
    function: Text
    """The function, as `file.py:name`."""
    cache: bool = False
    """Keeps MODPO's margins between runs until the file changes. Set it only if they depend on nothing else."""


class ClassifierReward(RewardBase):
    type: Literal["classifier"]
    """The score is that of a sequence classifier, or of a `method: reward` run."""
    name: Text
    """A hub id, a model folder or a run."""
    target: Text | int | None = None
    """The label whose logit is the score. A model with one output needs none."""
    with_prompt: bool = True
    """When false, the classifier sees the response alone."""

    def models(self) -> list[str]:
        return [self.name]


class ClipReward(RewardBase):
    type: Literal["clip"]
    """The score says how well the response describes some pictures, by CLIP, SigLIP or their like."""
    name: Text
    """A hub id or a model folder."""
    images: Text | None = None
    """A folder with a subfolder of pictures for each class. When null, the row's own picture is used."""
    class_column: Text = "class"
    """The column that names a row's class."""
    images_per_class: Count = 256
    """How many of each class's pictures are used, from the first."""

    def columns(self) -> dict[str, bool]:
        return {} if self.images is None else {self.class_column: False}

    def models(self) -> list[str]:
        return [self.name]


class ImplicitReward(RewardBase):
    type: Literal["implicit"]
    """The score is beta × (the log-prob under a DPO-tuned model − that under its reference)."""
    name: Text
    """The DPO-tuned adapter, model or run."""
    beta: Positive = 0.1
    """The beta that it was tuned with."""
    reference: Text | None = None
    """Its reference. When null, it is the one that its run used, or else an adapter's base."""

    def models(self) -> list[str]:
        return [self.name] if self.reference is None else [self.name, self.reference]


class LengthReward(RewardBase):
    type: Literal["length"]
    """The score is minus the number of the response's tokens, its end-of-turn included."""


class MatchReward(RewardBase):
    type: Literal["match"]
    """The score is 1 when the response ends with the right answer, and otherwise 0."""
    column: Text
    """The column that holds the right answer, or a list of them."""

    def columns(self) -> dict[str, bool]:
        return {self.column: False}


class ColumnReward(RewardBase):
    type: Literal["column"]
    """The scores are in the data already. It cannot score new samples, so it is for MODPO only."""
    chosen: Text
    """The column that holds the chosen answer's score."""
    rejected: Text
    """The column that holds the rejected answer's score."""

    def columns(self) -> dict[str, bool]:
        return {self.chosen: True, self.rejected: True}


RewardSettings = Annotated[
    PythonReward | ClassifierReward | ClipReward | ImplicitReward | LengthReward | MatchReward | ColumnReward,
    Field(discriminator="type"),
]


def reward_types() -> dict[str, type[RewardBase]]:
    """Return each reward's section by the name of its type."""
    return {typing.get_args(kind.model_fields["type"].annotation)[0]: kind for kind in RewardBase.__subclasses__()}
