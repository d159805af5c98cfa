"""What each method needs, in one table. The schema, the rules, the data, the models and the report all read it."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from forktune.data.example import Need


class LearningRates(NamedTuple):
    """What `train.learning_rate: auto` gives."""

    lora: float  # also for a projector or a reward head alone
    full: float


@dataclass(frozen=True)
class MethodSpec:
    implementation: str  # "module:Class", in engine/methods/
    rows: Need  # what it takes from a row: a "pair" of answers, one "completion", "labelled" ones, or the "prompt"
    learning_rates: LearningRates
    # The keys and sections that it reads, among those that not every method does. The others are refused.
    # A method that reads "model.reference" may get a reference, and one that reads "corruption" needs media.
    reads: tuple[str, ...]
    curves: tuple[str, ...]  # the metrics that its report draws
    head: Literal["value", "reward"] | None = None
    loss: str | None = None  # the default of `loss.name`, which a method that reads "loss" must have
    loss_kind: str = "pair"  # as the registry has it
    loss_inputs: tuple[str, ...] = ()  # what it gives its loss, beside the log-probs and lengths that a pair loss gets
    defaults: dict[str, Any] = field(default_factory=dict)  # by dotted key, where they are not the schema's
    compares_samples: bool = False  # so it needs at least two for each prompt

    @property
    def samples_responses(self) -> bool:
        return self.rows == "prompt"

    @property
    def needs_rewards(self) -> bool:
        return self.loss_kind == "policy"

    @property
    def accepts_reference(self) -> bool:
        return "model.reference" in self.reads

    @property
    def corrupts_media(self) -> bool:
        return "corruption" in self.reads

    @property
    def takes_media_pairs(self) -> bool:
        return "data.columns.corrupted_images" in self.reads

    @property
    def has_margins(self) -> bool:
        """Its rewards score the answers in the data, and not new samples."""
        return "margin_chosen" in self.loss_inputs


_OFFLINE_KEYS = ("data.prefer_by", "data.train_on", "train.eval_samples")
_PAIR_KEYS = (*_OFFLINE_KEYS, "data.pairs")
_OFFLINE_LOSS_KEYS = ("loss", "loss.sft_weight", "model.reference")
_PREFERENCE_KEYS = (*_PAIR_KEYS, *_OFFLINE_LOSS_KEYS)
_MEDIA_PAIR_KEYS = tuple(f"data.columns.corrupted_{kind}" for kind in ("images", "audios", "videos"))
_ONLINE_KEYS = ("rewards", "tools", "environment", "rollout", "teacher", "kl", "ppo", "loss", "model.reference")
_GROUP_KEYS = ("ppo.advantage", "ppo.drop_tied_groups")
_VALUE_HEAD_KEYS = (
    "ppo.value_clip", "ppo.value_coef", "ppo.gamma", "ppo.lam",
    "ppo.scale_scores", "ppo.center_scores", "ppo.whiten_rewards",
)  # fmt: skip

_PAIR_CURVES = ("loss", "rewards/accuracies", "rewards/margins")
_PREFERENCE_CURVES = (*_PAIR_CURVES, "logps/chosen", "logps/rejected", "media_reliance")
_ONLINE_CURVES = (
    "reward/tied_groups",
    "kl/mean",
    "distill/kl",
    "response/length",
    "episode/turns",
    "tools/calls",
    "tools/errors",
    "entropy",
    "ppo/clip_fraction",
    "rollout/sampler_gap",
)

_PREFERENCE_RATES = LearningRates(lora=5e-5, full=1e-6)
_ONLINE_RATES = LearningRates(lora=5e-5, full=3e-6)

_POLICY_INPUTS = ("logprobs", "old_logprobs", "ref_logprobs", "advantages", "mask")

_GRPO = MethodSpec(
    implementation="policy_gradient:GrpoMethod",
    rows="prompt",
    learning_rates=_ONLINE_RATES,
    reads=(*_ONLINE_KEYS, *_GROUP_KEYS),
    curves=_ONLINE_CURVES,
    loss="clipped",
    loss_kind="policy",
    loss_inputs=_POLICY_INPUTS,
    compares_samples=True,
)


def _successor_of_grpo(loss: str, defaults: dict[str, Any]) -> MethodSpec:
    return dataclasses.replace(_GRPO, loss=loss, defaults=defaults)


METHODS = {
    "sft": MethodSpec(
        implementation="sft:Sft",
        rows="completion",
        learning_rates=LearningRates(lora=2e-4, full=2e-5),
        reads=(*_OFFLINE_KEYS, "data.columns.label"),
        curves=("loss", "media_reliance"),
        defaults={"data.train_on": "all"},
    ),
    "reward": MethodSpec(
        implementation="reward_model:RewardModelling",
        rows="pair",
        learning_rates=LearningRates(lora=1e-4, full=1e-5),
        reads=(*_PAIR_KEYS, *_MEDIA_PAIR_KEYS),
        curves=_PAIR_CURVES,
        head="reward",
    ),
    "dpo": MethodSpec(
        implementation="preference:Preference",
        rows="pair",
        learning_rates=_PREFERENCE_RATES,
        reads=(*_PREFERENCE_KEYS, *_MEDIA_PAIR_KEYS),
        curves=_PREFERENCE_CURVES,
        loss="dpo",
    ),
    "mdpo": MethodSpec(
        implementation="preference:Preference",
        rows="pair",
        learning_rates=_PREFERENCE_RATES,
        reads=(*_PREFERENCE_KEYS, *_MEDIA_PAIR_KEYS, "corruption"),
        curves=(*_PREFERENCE_CURVES, "rewards/corrupted_margins", "loss/media", "loss/anchor"),
        loss="mdpo",
        loss_inputs=("policy_corrupted", "ref_corrupted"),
    ),
    "modpo": MethodSpec(
        implementation="preference:Preference",
        rows="pair",
        learning_rates=_PREFERENCE_RATES,
        reads=(*_PREFERENCE_KEYS, "rewards"),
        curves=_PREFERENCE_CURVES,
        loss="modpo",
        loss_inputs=("margin_chosen", "margin_rejected"),
    ),
    "kto": MethodSpec(
        implementation="unpaired:Unpaired",
        rows="labelled",
        learning_rates=_PREFERENCE_RATES,
        reads=(*_OFFLINE_KEYS, "data.columns.label", *_OFFLINE_LOSS_KEYS),
        curves=("loss", "rewards/accuracies", "rewards/chosen", "rewards/rejected", "kto/baseline", "media_reliance"),
        loss="kto",
        loss_kind="unpaired",
        loss_inputs=("policy", "ref", "desirable", "baseline"),
    ),
    "ppo": MethodSpec(
        implementation="policy_gradient:PpoMethod",
        rows="prompt",
        learning_rates=_ONLINE_RATES,
        reads=(*_ONLINE_KEYS, *_VALUE_HEAD_KEYS),
        curves=(*_ONLINE_CURVES, "ppo/value_loss"),
        head="value",
        loss="clipped",
        loss_kind="policy",
        loss_inputs=_POLICY_INPUTS,
        defaults={
            "rollout.samples_per_prompt": 1,
            "kl.coef": 0.2,
            "kl.target": 6.0,
            "ppo.epochs": 4,
            "ppo.minibatch_size": 8,
        },
    ),
    "grpo": _GRPO,
    "dapo": _successor_of_grpo(
        "clipped",
        {"ppo.clip_high": 0.28, "ppo.drop_tied_groups": True, "rollout.mask_truncated": True, "rollout.refill": 3},
    ),
    "dr_grpo": _successor_of_grpo("clipped", {"ppo.advantage": "centered", "ppo.average": "constant"}),
    "gspo": _successor_of_grpo("gspo", {"ppo.clip": 3e-4, "ppo.clip_high": 4e-4, "ppo.average": "responses"}),
    "cispo": _successor_of_grpo("cispo", {"ppo.clip_high": 4.0}),
    "rloo": _successor_of_grpo("clipped", {"ppo.advantage": "leave_one_out"}),
    "distill": MethodSpec(
        implementation="distillation:OnSamples",
        rows="prompt",
        learning_rates=LearningRates(lora=2e-4, full=2e-5),  # SFT's, since each token has a target
        reads=("teacher", "tools", "environment", "rollout", "loss", "data.train_on"),
        curves=("loss", "distill/kl", "response/length", "entropy", "episode/turns", "rollout/sampler_gap"),
        loss="reverse_kl",
        loss_kind="divergence",
        loss_inputs=("student_logits", "teacher_logits"),
        defaults={"data.train_on": "all", "rollout.samples_per_prompt": 1},
    ),
}
DISTILL_ON_GIVEN_ANSWERS = dataclasses.replace(
    METHODS["distill"], implementation="distillation:OnGivenAnswers", rows="completion"
)


def methods_that_read(key: str) -> list[str]:
    return [name for name, spec in METHODS.items() if key in spec.reads]


def unread_keys(method: str) -> list[str]:
    """Return the keys that another method reads and this one does not, each section before the keys in it."""
    method_specific = {key for spec in METHODS.values() for key in spec.reads}
    return sorted(method_specific - set(METHODS[method].reads))
