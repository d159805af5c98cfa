"""The keys of each type of reward."""

import os
import re
import typing
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator
from pydantic_core import PydanticCustomError

from forktune.data.errors import InputError
from forktune.engine.config.plugins import FunctionName
from forktune.engine.config.section import Count, Positive, Section, Text

# As in two metrics under reward/, and a sweep's first objective.
RESERVED_LABELS = ("mean", "tied_groups", "preference")
ENVIRONMENT_LABEL = "environment"

JUDGE_KEY_VARIABLE = "OPENAI_API_KEY"
_OPENAI_URL = re.compile(r"https://([a-z]+\.)?api\.openai\.com(:443)?(/.*)?")  # perhaps with a region, as eu.
# In a judge's prompt, {name} is filled in, and {{name}} is written as {name}. Other braces, as in JSON, are only text.
PLACEHOLDER = re.compile(r"\{(?P<literal>\{[^\W\d][\w.]*\})\}|\{(?P<name>[^\W\d][\w.]*)\}")


class RewardBase(Section):
    extra: ClassVar[tuple[str, str] | None] = None  # the module that it needs, and our extra that installs that
    # The keys that may change when a run resumes. Models and images may move, as they are compared by content.
    movable_keys: ClassVar[tuple[str, ...]] = ("name", "reference", "images")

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
    """The function, as `file.py:name` or `package.module:name`."""
    arguments: dict[str, Any] = {}
    """Further keywords for the function, or those of a class or a factory that makes it."""
    cache: bool = False
    """Keeps MODPO's margins between runs until the file changes. Set it only if they depend on nothing else."""

    @property
    def call(self) -> str:
        """The function with its arguments, which tells it from the same one with others."""
        return f"{self.function}(**{self.arguments})" if self.arguments else self.function


class ClassifierReward(RewardBase):
    type: Literal["classifier"]
    """The score is that of a sequence classifier, or of a `method: reward` run.

    It scores decoded text with its own tokenizer, so its vocabulary need not be the policy's. It sees the prompt too,
    through its chat template if it has one. A `method: reward` run also sees the media, and takes none of `target`,
    `with_prompt` and `template`. Of a text that is too long, such a run sees the start and any other classifier the
    end, with a warning.
    """
    name: Text
    """A hub id, a model folder or a run."""
    target: Text | int | None = None
    """The label whose logit is the score. A model with one output needs none."""
    with_prompt: bool = True
    """When false, the classifier sees the response alone."""
    template: Text | None = None
    """The text that a classifier without a chat template was trained on, with `{prompt}` and `{response}`."""

    def models(self) -> list[str]:
        return [self.name]


class ClipReward(RewardBase):
    type: Literal["clip"]
    """The score says how well the response describes some images, by CLIP, SigLIP or their like.

    It is the mean cosine between the two, times the model's own scale (Esfandiarpoor et al., 2024). The model runs in
    16 bits on CUDA. A source of `{templates, classes}` makes prompts for it.
    """
    name: Text
    """A hub id or a model folder."""
    images: Text | None = None
    """A folder with a subfolder of images for each class. When null, the row's own image is used."""
    class_column: Text = "class"
    """The column that names a row's class."""
    images_per_class: Count = 256
    """How many of each class's images are used, from the first."""

    def columns(self) -> dict[str, bool]:
        return {} if self.images is None else {self.class_column: False}

    def models(self) -> list[str]:
        return [self.name]


class ImplicitReward(RewardBase):
    type: Literal["implicit"]
    """The score is beta × (the log-prob under a DPO-tuned model − that under its reference).

    When the policy trains with LoRA, adapters on its base share its weights.
    """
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
    """The score is 1 when the response ends with the right answer, and otherwise 0.

    Merely containing it would reward a list of guesses. Case, punctuation, tags such as `<answer>` and wrappers such as
    LaTeX's box are ignored. Numbers are compared whole, by value, and the end of a larger expression does not count. In
    a CSV cell, write a list of answers as JSON strings, such as `["Paris", "Lutetia"]`, which works for `math` too.
    """
    column: Text
    """The column that holds the right answer, or a list of them."""

    def columns(self) -> dict[str, bool]:
        return {self.column: False}


class MathReward(RewardBase):
    extra = ("math_verify", "math")

    type: Literal["math"]
    """The score is 1 when the response's final answer equals the right one, as mathematics, and otherwise 0.

    It needs the `math` extra, which installs math-verify. The column may hold a number, LaTeX, or a solution that ends
    in `#### N` or has a box. A row in which it finds no answer gets no score.

    The response's answer is the first of these that it has: what stands in `<answer>` tags or after `####` on the last
    line; what stands in LaTeX's box; what it states last after "Answer:", "the answer is" or "final answer"; or the end
    of its last line of mathematics. Several boxes must all hold the answer, or together be its parts.

    Numbers are compared to six decimal places, and those below 0.001 to five significant digits. On the main thread,
    where the commands run, a response that takes over five seconds to compare is wrong.
    """
    column: Text
    """The column that holds the right answer, a worked solution that ends with it, or a list of right answers."""

    def columns(self) -> dict[str, bool]:
        return {self.column: False}


class ToolCallReward(RewardBase):
    type: Literal["tool_call"]
    """The score is 1 when the response's tool calls are the expected ones, in any order, and otherwise 0.

    The column may be in OpenAI's form, and may be JSON text. Null arguments do not count, and a call that cannot be
    read scores 0. Without `tools` in the config, the rows' own `tools` column is shown to the model, and nothing is
    called. In an episode, the calls of all its turns are compared.
    """
    column: Text
    """The column that lists the expected calls, each with its `name` and `arguments`. It may be empty."""

    def columns(self) -> dict[str, bool]:
        return {self.column: False}


Normalizer = Literal["basic", "english", "none"]


class WerReward(RewardBase):
    type: Literal["wer"]
    """The score is the word error rate, which training caps at 1. Its scale is −1 by default, so less is better.

    The cap keeps one endless response from drowning the differences among the others. Of several transcripts, the
    nearest counts. Papers quote the corpus rate, which is all of jiwer's edits over all the words, without a cap. That
    is `eval/corpus/<label>`.

    Under the `basic` normalizer a hyphen parts two words and an apostrophe does not, and decimal marks, minus signs and
    % stay. For `cer`, Chinese, Japanese and Thai also lose their spaces. `english` drops fillers and what stands in
    brackets, and keeps British spellings. `none` only evens out white space.
    """
    scale: float = -1.0
    """The factor by which this reward's score is multiplied."""
    column: Text
    """The column that holds the transcript, or a list of acceptable ones."""
    normalizer: Normalizer = "basic"
    """`basic` removes case and punctuation. `english` is Whisper's, which also makes one word of 7 and seven."""

    def columns(self) -> dict[str, bool]:
        return {self.column: False}


class CerReward(RewardBase):
    type: Literal["cer"]
    """The score is the character error rate, which training caps at 1. Its scale is −1 by default."""
    scale: float = -1.0
    """The factor by which this reward's score is multiplied."""
    column: Text
    """The column that holds the transcript, or a list of acceptable ones."""
    normalizer: Normalizer = "basic"
    """As for `wer`."""

    def columns(self) -> dict[str, bool]:
        return {self.column: False}


class IouReward(RewardBase):
    type: Literal["iou"]
    """The score is the intersection over union of the response's boxes and the right ones.

    A response may write `[1, 2, 3, 4]`, `(1,2),(3,4)`, `<box>1 2 3 4</box>` or PaliGemma's `<loc…>` tokens. The column
    may hold the same, numbers, or objects with a key such as `bbox`, and an empty list expects no box. Labels are not
    compared. Boxes are paired from the highest overlap down, and the sum is divided by the larger number of boxes, so
    further guesses do not pay.

    Most data sets count `pixels`, of the upright file before `data.max_pixels`. Qwen2.5-VL counts `resized` ones;
    Qwen2-VL, Qwen3-VL and InternVL count 1000 parts; and PaliGemma counts 1024.
    """
    column: Text
    """The column that holds the right boxes, each as left, top, right and bottom."""
    column_units: Literal["pixels", "resized"] | Count | None = None
    """What its numbers count: `pixels` of the file, `resized` pixels as the model saw them, or so many parts of each
    side, such as 1 or 1000. When both units are null, the numbers are compared as they are."""
    response_units: Literal["pixels", "resized"] | Count | None = None
    """The same for the response's numbers."""

    def columns(self) -> dict[str, bool]:
        return {self.column: False}


# The objects' names; or for each name, the other words that mean it.
Vocabulary = Annotated[list[Text], Field(min_length=1)] | Annotated[dict[Text, list[Text]], Field(min_length=1)]


class HallucinationReward(RewardBase):
    type: Literal["hallucination"]
    """The score is 1 when the response names an object that is not there, and otherwise 0. Its scale is −1 by default,
    so less is better.

    Objects are counted as in CHAIR (Rohrbach et al., 2018). Read it beside `coverage`, since a model that says nothing
    makes nothing up. Whole words match, in any case and with a regular English plural, and the longest name wins. An
    object that the vocabulary lacks is not counted. A denial such as "there is no dog" still names the dog, so score
    yes-or-no questions with `match`.
    """
    scale: float = -1.0
    """The factor by which this reward's score is multiplied."""
    column: Text
    """The column that lists what is really in the image, clip or video."""
    vocabulary: Vocabulary
    """The objects to look for: a list of names, or each name with a list of other words for it."""

    def columns(self) -> dict[str, bool]:
        return {self.column: False}


class CoverageReward(RewardBase):
    type: Literal["coverage"]
    """The score is the share of the objects that are there which the response names.

    It gives no score where no object is present.
    """
    column: Text
    """The column that lists what is really in the image, clip or video."""
    vocabulary: Vocabulary
    """The objects to look for: a list of names, or each name with a list of other words for it."""

    def columns(self) -> dict[str, bool]:
        return {self.column: False}


class OverlongReward(RewardBase):
    type: Literal["overlong"]
    """The score is 0, but over the last tokens before `rollout.max_new_tokens` it falls evenly to −1.

    This is DAPO's soft length penalty.
    """
    tokens: Count | None = None
    """Over how many tokens it falls. When null, it is a fifth of the limit."""


class JudgeReward(RewardBase):
    extra = ("openai", "server")
    movable_keys = ("url", "api_key_env", "concurrency", "timeout", "retries")

    type: Literal["judge"]
    """The score is the number that a model behind an OpenAI-style endpoint gives."""
    url: Text
    """The endpoint, such as `http://localhost:8000/v1`."""
    api_key_env: Text | None = None
    """The environment variable that holds its key. When null, OpenAI's own address gets `$OPENAI_API_KEY`, and any
    other gets no key."""
    name: Text
    """The model's name there."""
    prompt: Text
    """What to judge, and on which scale. It may have `{prompt}`, `{response}` and any `{column}`."""
    range: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    """The lowest and the highest score, such as `[0, 10]`. The judge is told them, and any other number is no score."""
    media: list[Literal["image", "audio", "video"]] = ["image", "audio", "video"]
    """Which of a row's media the judge is sent. Give `[]` for one that takes only text."""
    request: dict[str, Any] = {"temperature": 0}
    """Further fields of each request."""
    concurrency: Count = 8
    """The most calls that each process has open at once."""
    timeout: Positive = 120.0
    """The seconds to wait for the whole of one reply."""
    retries: Annotated[int, Field(ge=0)] = 4
    """How often a call is repeated after a time-out, a rate limit or a server's error."""

    @field_validator("api_key_env")
    @classmethod
    def _is_a_name(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Za-z_]\w*", name):
            raise PydanticCustomError("name", "the variable's name, such as JUDGE_KEY, and not the key itself")
        return name

    @field_validator("range")
    @classmethod
    def _rises(cls, bounds: list[float] | None) -> list[float] | None:
        if bounds is not None and bounds[0] >= bounds[1]:
            raise PydanticCustomError("range", "the lowest score and then the highest, such as [0, 10]")
        return bounds

    @property
    def is_openai(self) -> bool:
        return bool(_OPENAI_URL.fullmatch(self.url))

    @property
    def key_variable(self) -> str | None:
        """The environment variable whose value is sent to `url`."""
        return self.api_key_env or (JUDGE_KEY_VARIABLE if self.is_openai else None)

    def api_key(self) -> str:
        """Return the key, which is empty for a judge that is to get none."""
        if self.key_variable is None:
            return ""
        key = os.environ.get(self.key_variable, "").strip()
        if not key:
            raise InputError(f"The judge {self.name} at {self.url} needs its key. Set ${self.key_variable}.")
        return key

    def columns(self) -> dict[str, bool]:
        names = [match["name"] for match in PLACEHOLDER.finditer(self.prompt)]
        return {name: False for name in names if name not in (None, "prompt", "response")}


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
    PythonReward
    | ClassifierReward
    | ClipReward
    | ImplicitReward
    | LengthReward
    | MatchReward
    | MathReward
    | ToolCallReward
    | WerReward
    | CerReward
    | IouReward
    | HallucinationReward
    | CoverageReward
    | OverlongReward
    | JudgeReward
    | ColumnReward,
    Field(discriminator="type"),
]


def reward_types() -> dict[str, type[RewardBase]]:
    """Return each reward's section by the name of its type."""
    return {typing.get_args(kind.model_fields["type"].annotation)[0]: kind for kind in RewardBase.__subclasses__()}


def labels_of(rewards: Sequence[RewardSettings], function_names: Sequence[str] = ()) -> list[str]:
    """Return the rewards' names in the metrics, and after them those of the functions that were passed to `run`."""
    names = [
        reward.label or (FunctionName.parse(reward.function).name if reward.type == "python" else reward.type)
        for reward in rewards
    ]
    labels: list[str] = []
    for number, name in enumerate([*names, *function_names], 1):
        is_taken = name in (*labels, *RESERVED_LABELS)
        labels.append(f"{name}_{number}" if is_taken else name)
    return labels
