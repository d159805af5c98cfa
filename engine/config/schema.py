"""Every config key, with its type, default and description. Editors' help and docs/config.md both come from here."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Discriminator, Field, Tag, TypeAdapter

from forktune.data.example import FrameSampling
from forktune.data.formats import prompt_template
from forktune.engine.config.method_specs import DISTILL_ON_GIVEN_ANSWERS, METHODS, MethodSpec
from forktune.engine.config.reward_schema import RewardSettings
from forktune.engine.config.section import Count, NonNegative, Positive, Section, Text, UnitInterval
from forktune.loss_keywords import KEYWORDS

Role = Literal[
    "prompt", "messages", "chosen", "rejected", "completion", "text", "label", "system", "tools",
    "images", "audios", "videos", "corrupted_images", "corrupted_audios", "corrupted_videos",
]  # fmt: skip


class Lora(Section):
    r: Count = 16
    """The rank of the update."""
    alpha: Annotated[int, Field(gt=0)] | Positive = 32
    """The update is scaled by alpha / r."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Dropout on the adapter's input. It is the only dropout there is; a model's own is always off."""
    target_modules: Literal["all-linear"] | Annotated[list[Text], Field(min_length=1)] = "all-linear"
    """The language model's layers to adapt: `all-linear`, or a list of names such as `q_proj`."""
    use_rslora: bool = False
    """Rank-stabilised LoRA (rsLoRA), whose update is scaled by alpha / √r."""
    use_dora: bool = False
    """DoRA, which also trains the length of each row of a weight. A step takes longer."""
    experts: bool = False
    """Also adapts the experts of a mixture of experts, each with an update of its own."""
    encoder: bool = False
    """Also adapts the linear layers of the vision and audio towers."""
    tokens: list[Text] = []
    """Tokens, such as `<|im_end|>`, whose rows of the embeddings and the head also train."""


class Model(Section):
    name: Text
    """The starting model: a hub id, a model or adapter folder, an earlier run, or one of its checkpoints."""
    reference: Text | None = None
    """Another reference model. When null, the reference is the model as it was at step 0, adapter included."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The precision of the arithmetic. `auto` is `float32` on a CPU, and `bfloat16` on a GPU from Ampere on. On an
    earlier one, such as the T4, it is `float16` with loss scaling if the model passes a check in that, and otherwise
    `float32`. Trained weights stay float32."""
    quantize: Literal["8bit", "4bit"] | None = None
    """Holds the frozen weights in `8bit` or `4bit` (NF4). It needs LoRA and the `quantize` extra."""
    lora: Lora | None = None
    """`{}` turns LoRA on, for the language model's linear layers. When null, all of its weights train."""
    train_language_model: bool = True
    """When false, only the projector, the encoder or a reward head trains."""
    train_encoder: bool = False
    """Trains the vision or audio tower."""
    train_projector: bool = False
    """Trains what lies between the tower and the language model."""
    chat_template: Text | None = None
    """Jinja text, or a file of it, in place of the model's own template. It is saved with the model. `with_tools` adds
    tools and their calls to a template that has none."""
    response_template: dict[str, Any] | None = None
    """How tool calls are read, as transformers' `parse_response` takes it. When null, it is the tokenizer's, or else
    the built-in format that fits the chat template."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as `{enable_thinking: false}`. Training, sampling, `generate` and the
    rewards all use them, and they are saved with the run."""
    processor: dict[str, Any] = {}
    """Settings for the processor, such as `{do_image_splitting: false}`."""
    revision: Text | None = None
    """The branch, tag or commit of a hub model."""
    trust_remote_code: bool = False
    """Lets transformers run the Python code that comes with a model."""

    def dtype_or(self, automatic: str) -> str:
        return automatic if self.dtype == "auto" else self.dtype

    @property
    def trains_whole_language_model(self) -> bool:
        return self.train_language_model and self.lora is None


class Video(Section):
    fps: Positive = 2.0
    """The frames taken for each second of a video, but at least four if it has them. A list of frames is taken to
    have this rate."""
    max_frames: Annotated[int, Field(ge=2)] = 32
    """The most frames of one video. They are spread evenly over a longer one."""

    @property
    def sampling(self) -> FrameSampling:
        return FrameSampling(self.fps, self.max_frames)


class DataSource(Section):
    path: Text
    """A file, a folder, a glob, a hub id or `demo:<name>`."""
    name: Text | None = None
    """The subset of a hub data set, or the sheet of a workbook."""
    split: Text | None = None
    """The split of a hub data set or of a folder."""
    limit: Count | None = None
    """Reads only so many rows, from the first."""
    repeat: Count = 1
    """How often each row is trained on in an epoch. Held-out rows are set aside first, and never repeated."""
    columns: dict[Role, Text | None] | None = None
    """Takes the place of `data.columns` for this source."""
    prefer_by: Text | None = None
    """Takes the place of `data.prefer_by` for this source."""
    media_root: Text | None = None
    """Takes the place of `data.media_root` for this source."""
    prompt: Text | None = None
    """Takes the place of `data.prompt` for this source."""
    system: Text | None = None
    """Takes the place of `data.system` for this source."""
    map: Text | None = None
    """Takes the place of `data.map` for this source."""
    ignore: list[Text] | None = None
    """Takes the place of `data.ignore` for this source."""
    group_by: Text | None = None
    """Takes the place of `data.group_by` for this source."""
    max_pixels: Count | None = None
    """Takes the place of `data.max_pixels` for this source."""
    video: Video | None = None
    """Takes the place of `data.video` for this source."""


class Templates(Section):
    templates: Annotated[list[Text], Field(min_length=1)]
    """Prompts that each contain `{class}`."""
    classes: Text | Annotated[list[Text], Field(min_length=1)]
    """The names that take its place: a list, or a folder with a subfolder for each class."""


def _source_form(value: Any) -> str:
    if isinstance(value, list):
        return "(list)"
    if isinstance(value, Templates) or (isinstance(value, dict) and value.keys() & {"templates", "classes"}):
        return "(templates)"
    if isinstance(value, dict | DataSource):
        return "(location)"
    return "(fraction)" if isinstance(value, int | float) else "(path)"


_Path = Annotated[Text, Tag("(path)")]
_Location = Annotated[DataSource, Tag("(location)")]
_Templates = Annotated[Templates, Tag("(templates)")]
_Fraction = Annotated[float, Field(gt=0, lt=1), Tag("(fraction)")]
_Source = Annotated[_Path | _Location | _Templates, Discriminator(_source_form)]
_List = Annotated[list[_Source], Field(min_length=1), Tag("(list)")]


class Data(Section):
    train: Annotated[_Path | _Location | _Templates | _List, Discriminator(_source_form)] | None = None
    """The training data: a file, a folder, a glob, a hub id, `demo:<name>`, `{path, …}`, `{templates, classes}`, or a
    list of those."""
    eval: Annotated[_Path | _Location | _Templates | _List | _Fraction, Discriminator(_source_form)] | None = None
    """The held-out data, in any form that `data.train` takes, or as a fraction of the training prompts."""
    columns: dict[Role, Text | None] = {}
    """Names the column that plays a role, as in `{prompt: instruction}`. `{images: null}` leaves a column out."""
    prompt: Text | None = None
    """The user's turn, with columns in braces, as in `"{question} Answer in one word."`. It may be constant."""
    system: Text | None = None
    """The system prompt of the rows that have none."""
    map: Text | None = None
    """Your function, as `file.py:name`, from a raw row to a row, a list of rows, or None to leave it out."""
    ignore: list[Text] = []
    """Columns and message keys to leave out, which would otherwise be read or stop the run."""
    group_by: Text | None = None
    """A column whose values are never both held out and trained on. When null, that holds for each prompt, image,
    clip and video."""
    prefer_by: Text | None = None
    """The label or score column that ranks responses, where the data has several. The highest score is the best, and
    the lowest rank. A `+` or `-` before the name says that the highest or the lowest is best."""
    train_on: Literal["last", "all"] = "last"
    """Which assistant turns of a chat are scored: the `last`, or `all`. Two chats are scored from where they part."""
    pairs: Literal["extremes", "all"] = "all"
    """Of a row with more than two ranked answers, `all` averages over every pair that is not tied, and `extremes`
    compares the best with the worst. With a `column` reward the default is `extremes`."""
    max_pixels: Count | None = None
    """A larger image or frame is scaled down to so many pixels, before the model's processor sees it. When null, only
    a frame is, to as many as 1920 × 1080."""
    video: Video = Video()
    """Which of a video's frames the model sees."""
    media_root: Text | None = None
    """The folder that media paths are relative to. When null, it is the data file's folder."""
    max_length: Annotated[int, Field(ge=2)] | None = None
    """The most tokens in a prompt and its answer, media included. When null, it is the model's context. A document
    is cut into windows of this length, or when null of at most 2,048 tokens."""
    on_bad_row: Literal["error", "skip"] = "error"
    """A malformed row stops the run under `error`, and is counted and left out under `skip`."""
    shuffle: bool = True
    """Puts the rows in a new order for each epoch."""

    def sources(self, split: Literal["train", "eval"]) -> dict[str, DataSource | Templates]:
        """Return each source as a section, by its dotted key. A held-out fraction is none."""
        given = getattr(self, split)
        if given is None or isinstance(given, float):
            return {}
        key = f"data.{split}"
        listed = {f"{key}.{at}": one for at, one in enumerate(given)} if isinstance(given, list) else {key: given}
        return {key: DataSource(path=one) if isinstance(one, str) else one for key, one in listed.items()}


def _describe_loss_keywords(json_schema: dict[str, Any]) -> None:
    for name, keyword in KEYWORDS.items():
        json_schema["properties"][name] = TypeAdapter(keyword.type).json_schema() | {"description": keyword.meaning}


class Loss(Section):
    """Other keys are the keywords of the named function."""

    model_config = ConfigDict(extra="allow", json_schema_extra=_describe_loss_keywords)

    name: Text | None = None
    """A registered loss, or your own as `file.py:name`. When null, it is the method's own. The online methods take
    `clipped`, `gspo` or `cispo`, whose clips are in the `ppo` section, and `distill` takes `reverse_kl`, `forward_kl`
    or `jsd`."""
    sft_weight: NonNegative = 0.0
    """Adds this multiple of the mean negative log-likelihood of the chosen, or good, answers' tokens. With `orpo`
    it is 1 by default, as in the paper."""

    @property
    def keywords(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class Corruption(Section):
    image: Literal["crop", "blank", "noise", "other"] = "crop"
    """How an image is corrupted: `crop`, `blank`, `noise`, or `other` for another row's."""
    audio: Literal["crop", "silence", "noise", "other"] = "crop"
    """How a clip is corrupted: `crop`, `silence`, `noise`, or `other` for another row's."""
    video: Literal["crop", "reverse", "blank", "noise", "other"] = "crop"
    """How a video is corrupted: `reverse` plays it backwards, and the others are as for an image."""
    crop_range: Annotated[list[Annotated[float, Field(gt=0, le=1)]], Field(min_length=2, max_length=2)] = [0.01, 0.2]
    """The least and the most that a crop keeps, as a fraction of the area or of the time."""


TEACHER_COLUMNS = ("teacher_prompt", "privileged_context")  # ms-swift's for its turn, and TRL's for a hint
EPISODE_LIMITS = ("max_turns", "tool_timeout", "max_observation_chars")  # keys of `rollout`
NUMBERED_ROWS = "demo:episodes"  # the data of an environment that makes up its own tasks
SERVER_SETTINGS = ("server", "max_sampler_gap")  # the keys of `rollout` that any command which samples may take
SERVER_KEY_VARIABLE = "VLLM_API_KEY"  # the one that the server itself reads


class Rollout(Section):
    max_new_tokens: Count = 512
    """The most tokens in a response, or in one turn of an episode. Either also ends at `data.max_length`."""
    temperature: Positive = 1.0
    """The temperature of sampling and of scoring alike. It must be above 0."""
    samples_per_prompt: Count = 8
    """The responses that are sampled for each prompt."""
    stop: list[Text] = []
    """Strings that end a response, beside the model's stop tokens. The string is a part of the response."""
    mask_truncated: bool = False
    """A response that is cut at `max_new_tokens` gives no gradient. Its score still counts in the advantages."""
    refill: Annotated[int, Field(ge=0)] = 0
    """The rounds in which a step samples further prompts, in place of those that `ppo.drop_tied_groups` drops."""
    max_turns: Count = 10
    """The most turns that the model takes in an episode."""
    tool_timeout: Positive = 60.0
    """The seconds that a tool, or a method of the environment, may take."""
    max_observation_chars: Count = 8000
    """Of a longer result or observation, the model is shown only so many characters, from its two ends."""
    server: Text | None = None
    """The address of a `vllm serve` that samples in place of this process. It needs the `server` extra."""
    lag: Literal[0, 1] = 0
    """With 1, the server samples the next step while this one trains, and so from weights that are one step old."""
    max_sampler_gap: Positive = 0.15
    """The run stops when the server's log-probs differ from its own by more than this, in nats a token."""
    compile: bool = False
    """Compiles the decoding step with `torch.compile`, which is meant for CUDA. The first step takes minutes longer."""


class Teacher(Section):
    name: Text | None = None
    """A hub id, a model or adapter folder, or a run, with the student's tokenizer. When null, it is the starting
    model."""
    prompt: Text | None = None
    """The teacher's own user turn, with columns in braces, where `{prompt}` is the student's. When null, it is a row's
    `teacher_prompt`, or else the student's, followed by any `privileged_context`."""
    media: bool = True
    """When false, the teacher gets no image, clip or video."""
    answers: Literal["sampled", "given"] = "sampled"
    """`distill` learns on answers that are `sampled` by the student, or `given` in the data."""
    quantize: Literal["8bit", "4bit"] | None = None
    """Holds its weights in `8bit` or `4bit`. When null, it is `model.quantize`."""
    server: Text | None = None
    """The address of a `vllm serve` that has the teacher, whose weights are then not loaded. It needs the `server`
    extra."""
    weight: Positive = 1.0
    """With an online method, the factor of the teacher's term beside the rewards' advantage."""

    @property
    def columns(self) -> tuple[str, ...]:
        """Those that it reads, where a row has them."""
        return TEACHER_COLUMNS if self.prompt is None else prompt_template.columns_in(self.prompt)


class Kl(Section):
    coef: NonNegative = 0.0
    """The starting coefficient of the KL penalty. At 0 there is no penalty, and no reference model."""
    target: Positive | None = None
    """The KL of a response that the coefficient steers toward. Null keeps the coefficient fixed."""
    horizon: Count = 10000
    """Over this many responses, the coefficient moves by up to about a fifth."""
    estimator: Literal["kl", "abs", "mse"] = "kl"
    """A token's penalty: its log-ratio under `kl`, the absolute value under `abs`, half the square under `mse`."""


class Ppo(Section):
    epochs: Count = 1
    """The passes over each step's responses."""
    minibatch_size: Count | None = None
    """The responses in one update. When null, or where a step has fewer, it is the whole step."""
    clip: Positive = 0.2
    """The probability ratio is clipped below at 1 − this."""
    clip_high: Positive | None = None
    """It is clipped above at 1 + this. When null, it is `clip`."""
    average: Literal["tokens", "responses", "constant"] = "tokens"
    """`tokens` is the mean over a minibatch's tokens, `responses` the mean of its responses' means, and `constant` the
    tokens' sum divided by responses × `rollout.max_new_tokens`."""
    advantage: Literal["standardized", "centered", "leave_one_out"] = "standardized"
    """How a score is compared with the others of its prompt: `standardized`, `centered` or `leave_one_out`."""
    drop_tied_groups: bool = False
    """A prompt whose samples all score alike leaves the step, and so the counts that the loss is divided by."""
    value_clip: Positive = 0.2
    """A value is clipped to within this of the old one."""
    value_coef: NonNegative = 0.1
    """The weight of the value loss."""
    gamma: UnitInterval = 1.0
    """The discount for each token."""
    lam: UnitInterval = 0.95
    """The lambda of generalised advantage estimation."""
    stop_kl: Positive | None = None
    """Ends a step's epochs when mean(old − new log-prob) passes 1.5 times this."""
    scale_scores: bool = False
    """Divides the scores by their running standard deviation."""
    center_scores: bool = False
    """Subtracts their running mean from the scores."""
    clip_scores: Positive | None = None
    """Clamps the scores to plus or minus this."""
    whiten_rewards: bool = False
    """Scales the per-token rewards to variance 1."""


LEARNING_RATES = ("train.learning_rate", "train.projector_learning_rate", "train.encoder_learning_rate")


class Train(Section):
    batch_size: Count = 8
    """The rows in a step, over all devices."""
    micro_batch_tokens: Count | Literal["auto"] = "auto"
    """A device's tokens in a forward pass, which trades memory for speed. A longer row goes alone. `auto` is 512 on a
    CPU, and fits a GPU's memory."""
    epochs: Count = 1
    """The passes over the training data."""
    steps: Count | None = None
    """The length of the run in steps, in place of `epochs`."""
    optimizer: Literal["adamw", "adamw_8bit", "sgd"] = "adamw"
    """`adamw`, `sgd`, or bitsandbytes' `adamw_8bit`, whose state takes 2 bytes for a weight in place of 8. That needs
    the `quantize` extra, and cannot be sharded."""
    adam_betas: Annotated[list[Annotated[float, Field(ge=0, lt=1)]], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    """The decay of AdamW's means of the gradient and of its square."""
    learning_rate: NonNegative | Literal["auto"] = "auto"
    """The peak learning rate. `auto` depends on the method, and on whether full weights train."""
    projector_learning_rate: Positive | None = None
    """The projector's own peak rate, on the same schedule. When null, it is `learning_rate`, or for an untrained
    projector 0.01."""
    encoder_learning_rate: Positive | None = None
    """The same for the vision and audio towers, whole or by `model.lora.encoder`. When null, it is `learning_rate`."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the rate falls after warm-up: `cosine`, `linear` or `constant`."""
    warmup_steps: Annotated[int, Field(ge=0)] | Annotated[float, Field(ge=0, lt=1)] = 0
    """The length of the linear warm-up, in steps or as a fraction of the run."""
    weight_decay: NonNegative = 0.0
    """The optimizer's weight decay. It is not applied to biases and norms."""
    max_grad_norm: Positive | None = 1.0
    """The gradient is clipped to this norm. Null turns clipping off."""
    gradient_checkpointing: bool = False
    """Recomputes each block's activations in the backward pass, to save memory."""
    offload_activations: bool = False
    """Moves what `gradient_checkpointing` still keeps, which is each block's input, from the GPU to main memory."""
    compile: bool = False
    """Compiles the language model's blocks with `torch.compile`, for the passes that take gradients. It is meant for
    CUDA, and the first step takes longer."""
    layout: Literal["auto", "shared", "padded"] = "auto"
    """`shared` computes a prompt once for all its answers, and `padded` once for each. `auto` shares where the
    model allows it."""
    shard: bool | Literal["node"] = False
    """Shards the weights and the optimizer over the processes with FSDP2, in place of DDP. `node` shards them within
    each machine, and replicates that across the machines."""
    sequence_parallel: Count = 1
    """The processes that share each packed row, so that each keeps only its slice's activations."""
    save_every: Count | Literal["auto"] = "auto"
    """The steps between checkpoints. `auto` saves every ten minutes. The last step is always saved."""
    keep_checkpoints: Count = 2
    """How many of the newest checkpoints are kept."""
    eval_every: Count | None = None
    """The steps between evaluations. Held-out data is always scored before and after training."""
    keep_best: Text | None = None
    """A held-out metric, such as `eval/loss`. `final/` is then the step at which it was best. A `+` or `-` before it
    says that the highest or the lowest is best. Without `eval_every`, it is measured up to ten times."""
    patience: Count | None = None
    """Ends the run after so many evaluations in a row that do not beat the best `keep_best`."""
    eval_samples: Annotated[int, Field(ge=0)] = 4
    """How many held-out prompts are answered for the report. The online methods answer all."""
    eval_max_new_tokens: Count | None = None
    """The most tokens in an answer that `eval_rewards` score. When null, it is `rollout.max_new_tokens` for an online
    method, and otherwise 512."""
    eval_temperature: Positive | None = None
    """The temperature at which those answers are sampled. When null, they take the likeliest tokens."""
    encoder_cache_gb: NonNegative = 10.0
    """The disk space for a frozen tower's outputs, within the cache's own limit. 0 keeps them for one step only."""
    log_with: list[Literal["tensorboard", "wandb", "trackio", "mlflow"]] = []
    """Any of `tensorboard`, `wandb`, `trackio` and `mlflow`, which you install."""

    @property
    def learning_rates(self) -> dict[str, float]:
        """Those that are set, by their dotted keys."""
        rates = {key: getattr(self, key.removeprefix("train.")) for key in LEARNING_RATES}
        return {key: float(rate) for key, rate in rates.items() if rate is not None}


_EVAL_ANSWER_TOKENS = 512


def _in_lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


class Config(Section):
    """A Forktune run."""

    method: Annotated[Literal[tuple(METHODS)], BeforeValidator(_in_lower_case)] = "dpo"  # type: ignore[valid-type]
    """The training method."""
    output_dir: Text | None = None
    """The run's folder. When null, it is `runs/<config name>`."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """All randomness is drawn from this, the step and the row."""
    model: Model
    """The starting model, and which of its weights train."""
    data: Data = Data()
    """The rows to train on and to hold out."""
    loss: Loss = Loss()
    """The loss. Its other keys are the keywords of the named function."""
    corruption: Corruption = Corruption()
    """How mDPO corrupts a row's media."""
    rewards: list[RewardSettings] = []
    """A list of rewards. The online methods sum them, and for MODPO they are the margins. `forktune sample`
    reads them for any method."""
    eval_rewards: list[RewardSettings] = []
    """Rewards that are never trained on. They score the answers that the model writes for the held-out prompts."""
    tools: list[Text] = []
    """Functions that the model may call, each as `file.py:name`. A name may also be that of a list of functions."""
    environment: Text | None = None
    """What the model acts in, as `file.py:name`: a class, a factory, or a dict of those by the rows' `environment`
    column. Without `data.train`, its `reset` gives the prompts."""
    rollout: Rollout = Rollout()
    """How responses are sampled. `forktune sample` reads it for any method."""
    teacher: Teacher | None = None
    """The model that `distill` learns from. An online method learns from it beside its rewards."""
    kl: Kl = Kl()
    """The penalty for moving away from the reference."""
    ppo: Ppo = Ppo()
    """How a step's responses become updates."""
    train: Train = Train()
    """The optimizer, the length of the run, memory, saving and logging."""

    @property
    def spec(self) -> MethodSpec:
        has_given_answers = self.method == "distill" and self.teacher is not None and self.teacher.answers == "given"
        return DISTILL_ON_GIVEN_ANSWERS if has_given_answers else METHODS[self.method]

    @property
    def has_episodes(self) -> bool:
        """`run` may be given tools or an environment too."""
        return bool(self.tools or self.environment)

    @property
    def has_kl_term(self) -> bool:
        return self.spec.samples_responses and self.kl.coef > 0

    @property
    def all_rewards(self) -> dict[str, RewardSettings]:
        """The entries of both lists of rewards, by their dotted keys."""
        lists = {"rewards": self.rewards, "eval_rewards": self.eval_rewards}
        return {f"{name}.{number}": reward for name, listed in lists.items() for number, reward in enumerate(listed)}

    @property
    def eval_answer_tokens(self) -> int:
        default = self.rollout.max_new_tokens if self.spec.samples_responses else _EVAL_ANSWER_TOKENS
        return self.train.eval_max_new_tokens or default

    def default_of(self, key: str) -> Any:
        """Return this method's default for a `section.name`."""
        section, name = key.split(".")
        return self.spec.defaults.get(key, type(getattr(self, section)).model_fields[name].default)

    def is_changed(self, key: str) -> bool:
        """A run's saved config has every key, so only a value can show that the user chose it."""
        section, name = key.split(".")
        return getattr(getattr(self, section), name) != self.default_of(key)

    def updated(self, section: str, **values: Any) -> "Config":
        """Return a copy with other values for some keys of one section. They are not validated."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})


class SampleConfig(Section):
    """What `sample` takes from a config. It has no method, since nothing trains."""

    seed: int
    model: Model
    data: Data
    rewards: list[RewardSettings]
    tools: list[str]
    environment: str | None
    rollout: Rollout
    train: Train

    @property
    def all_rewards(self) -> dict[str, RewardSettings]:
        return {f"rewards.{number}": reward for number, reward in enumerate(self.rewards)}
