"""Every config key, with its type and default. docs/config.md describes them, and a test keeps the two in step."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag

Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
Text = Annotated[str, Field(min_length=1)]

Method = Literal["sft", "reward", "dpo", "mdpo", "modpo", "ppo", "grpo"]
Role = Literal[
    "prompt", "messages", "chosen", "rejected", "completion", "system", "tools",
    "images", "audios", "corrupted_images", "corrupted_audios",
]  # fmt: skip


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class Lora(Section):
    r: Count = 16
    alpha: Annotated[int, Field(gt=0)] | Positive = 32
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    target_modules: Literal["all-linear"] | Annotated[list[Text], Field(min_length=1)] = "all-linear"


class Model(Section):
    name: Text
    reference: Text | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    quantize: Literal["8bit", "4bit"] | None = None
    lora: Lora | None = None
    train_language_model: bool = True
    train_encoder: bool = False
    train_projector: bool = False
    chat_template: Text | None = None
    processor: dict[str, Any] = {}
    revision: Text | None = None
    trust_remote_code: bool = False

    def computes_in_bfloat16(self, on_gpu: bool) -> bool:
        return self.dtype == "bfloat16" or (self.dtype == "auto" and on_gpu)


class Location(Section):
    path: Text
    name: Text | None = None
    split: Text | None = None


class Templates(Section):
    templates: Annotated[list[Text], Field(min_length=1)]
    classes: Text | Annotated[list[Text], Field(min_length=1)]


def _source_form(value: Any) -> str:
    if isinstance(value, Templates) or (isinstance(value, dict) and value.keys() & {"templates", "classes"}):
        return "(templates)"
    if isinstance(value, dict | Location):
        return "(location)"
    return "(fraction)" if isinstance(value, int | float) else "(path)"


_Path = Annotated[Text, Tag("(path)")]
_Location = Annotated[Location, Tag("(location)")]
_Templates = Annotated[Templates, Tag("(templates)")]
_Fraction = Annotated[float, Field(gt=0, lt=1), Tag("(fraction)")]


class Data(Section):
    train: Annotated[_Path | _Location | _Templates, Discriminator(_source_form)] | None = None
    eval: Annotated[_Path | _Location | _Templates | _Fraction, Discriminator(_source_form)] | None = None
    columns: dict[Role, Text | None] = {}
    prefer_by: Text | None = None
    media_root: Text | None = None
    max_length: Annotated[int, Field(ge=2)] | None = None
    on_bad_row: Literal["error", "skip"] = "error"
    shuffle: bool = True


class Loss(Section):
    """Other keys are the keywords of the named function."""

    model_config = ConfigDict(extra="allow")
    name: Text | None = None
    sft_weight: NonNegative = 0.0

    @property
    def keywords(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class LossKeywords(Section):
    """The values that the built-in losses accept. Their defaults are in the functions' signatures."""

    beta: Positive = 1.0
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    reference_free: bool = False
    simpo_gamma: float = 0.0
    discopop_tau: Positive = 1.0
    loss_type: Literal["sigmoid", "hinge"] = "sigmoid"
    weights: Annotated[list[float], Field(min_length=1)] = [1.0]


class Corruption(Section):
    image: Literal["crop", "blank", "noise"] = "crop"
    audio: Literal["crop", "silence", "noise"] = "crop"


class RewardBase(Section):
    scale: float = 1.0
    label: Text | None = None


class PythonReward(RewardBase):
    type: Literal["python"]
    function: Text
    cache: bool = False


class ClassifierReward(RewardBase):
    type: Literal["classifier"]
    name: Text
    target: Text | int | None = None
    with_prompt: bool = True


class ClipReward(RewardBase):
    type: Literal["clip"]
    name: Text
    images: Text | None = None
    class_column: Text = "class"
    images_per_class: Count = 256


class ImplicitReward(RewardBase):
    type: Literal["implicit"]
    name: Text
    beta: Positive = 0.1
    reference: Text | None = None


class LengthReward(RewardBase):
    type: Literal["length"]


class MatchReward(RewardBase):
    type: Literal["match"]
    column: Text


class ColumnReward(RewardBase):
    type: Literal["column"]
    chosen: Text
    rejected: Text


Reward = Annotated[
    PythonReward | ClassifierReward | ClipReward | ImplicitReward | LengthReward | MatchReward | ColumnReward,
    Field(discriminator="type"),
]


class Rollout(Section):
    max_new_tokens: Count = 32
    temperature: Positive = 1.0
    samples_per_prompt: Count = 1


class Kl(Section):
    coef: NonNegative = 0.2
    target: Positive | None = 6.0
    horizon: Count = 10000
    estimator: Literal["kl", "abs", "mse"] = "kl"


class Ppo(Section):
    epochs: Count = 4
    minibatch_size: Count = 8
    clip: Positive = 0.2
    value_clip: Positive = 0.2
    value_coef: NonNegative = 0.1
    gamma: Share = 1.0
    lam: Share = 0.95
    stop_kl: Positive | None = None
    scale_scores: bool = False
    center_scores: bool = False
    clip_scores: Positive | None = None
    whiten_rewards: bool = False


class Train(Section):
    batch_size: Count = 8
    micro_batch_tokens: Count | Literal["auto"] = "auto"
    epochs: Count = 1
    steps: Count | None = None
    optimizer: Literal["adamw", "sgd"] = "adamw"
    learning_rate: NonNegative | Literal["auto"] = "auto"
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    warmup_steps: Annotated[int, Field(ge=0)] | Annotated[float, Field(ge=0, lt=1)] = 0
    weight_decay: NonNegative = 0.0
    max_grad_norm: Positive | None = 1.0
    gradient_checkpointing: bool = False
    layout: Literal["auto", "shared", "padded"] = "auto"
    shard: bool = False
    save_every: Count | Literal["auto"] = "auto"
    keep_checkpoints: Count = 2
    eval_every: Count | None = None
    eval_samples: Annotated[int, Field(ge=0)] = 4
    encoder_cache_gb: NonNegative = 10.0
    log_with: list[Literal["tensorboard", "wandb", "trackio", "mlflow"]] = []


class Config(Section):
    """A Forktune run."""

    method: Method = "dpo"
    output_dir: Text | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    model: Model
    data: Data = Data()
    loss: Loss = Loss()
    corruption: Corruption = Corruption()
    rewards: list[Reward] = []
    rollout: Rollout = Rollout()
    kl: Kl = Kl()
    ppo: Ppo = Ppo()
    train: Train = Train()

    @property
    def samples_responses(self) -> bool:
        return self.method in ("ppo", "grpo")

    def updated(self, section: str, **values: Any) -> "Config":
        """Return a copy with other values for some keys of one section. They are not validated."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})
