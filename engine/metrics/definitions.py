"""What each held-out metric means, and whether more of it is better."""

import statistics
from collections.abc import Collection
from typing import Any, NamedTuple

from forktune.engine.config import Config, RewardSettings
from forktune.engine.config.plugins import FunctionName
from forktune.engine.config.reward_schema import ENVIRONMENT_LABEL, labels_of, reward_types

Metrics = dict[str, float]

HIGHER = 1
LOWER = -1
NEITHER = 0

GENERATED = "eval/generated/"
TEXT_LOSS = "eval/text/loss"
WIN_RATE = "eval/win_rate/"
OTHER_MEDIA = "other_media/"  # after eval/, for a score of the answers that were given another row's media
MEDIA_GAP = "media_gap/"  # for the score with a row's own media, less that one
CHOICE = "choice/"  # in place of eval/, for a metric of the held-out rows that choose the best step
# Of the methods' own metrics, those that say whether it has learned what it was shown.
_TRAINED_FOR = ("eval/reward/mean", "eval/distill/kl", "eval/rewards/accuracies", "eval/loss")


class Definition(NamedTuple):
    title: str  # it can follow "The"
    meaning: str
    better: int = NEITHER
    is_share: bool = False
    is_users_score: bool = False  # so only its scale says which way is better


_DEFINITIONS = {
    "loss": Definition("loss", "What training minimises.", LOWER),
    "text/loss": Definition(
        "loss on plain text", "The nats for a token of the documents. Forgetting raises it.", LOWER
    ),
    "loss/sft": Definition("SFT term", "The chosen answers' mean negative log-likelihood of a token.", LOWER),
    "loss/preference": Definition("preference term", "mDPO's term for the chosen answer over the rejected.", LOWER),
    "loss/media": Definition("media term", "mDPO's term for the real media over the corrupted.", LOWER),
    "loss/anchor": Definition("anchor term", "mDPO's term that keeps the chosen answer likely.", LOWER),
    "grad_norm": Definition(
        "gradient norm", "The size of a step's gradient, before clipping. At 0, nothing is learned."
    ),
    "reward": Definition("reward", "The mean score that the reward model gives the file's answers."),
    "rewards/accuracies": Definition(
        "reward accuracy", "How often the reward sides with the data. Chance is 50%, and a tie is a miss.", HIGHER, True
    ),
    "rewards/margins": Definition("reward margin", "The chosen answer's reward minus the rejected one's.", HIGHER),
    "rewards/chosen": Definition(
        "chosen reward", "The chosen answers' score, or their gain over the reference.", HIGHER
    ),
    "rewards/rejected": Definition("rejected reward", "The rejected answers' score, or their gain over it.", LOWER),
    "rewards/corrupted": Definition("corrupted reward", "The chosen answers' reward with corrupted media.", LOWER),
    "rewards/corrupted_margins": Definition("media margin", "The reward with real media minus with corrupted.", HIGHER),
    "rewards/corrupted_accuracies": Definition("media accuracy", "How often that margin is above 0.", HIGHER, True),
    "logps/chosen": Definition("chosen log-prob", "How likely the model finds the chosen answers, in nats.", HIGHER),
    "logps/rejected": Definition("rejected log-prob", "How likely it finds the rejected answers, in nats.", LOWER),
    "logps/margins": Definition("log-prob margin", "The chosen answer's log-prob minus the rejected one's.", HIGHER),
    "logps/corrupted": Definition("corrupted log-prob", "How likely it finds the chosen answers with corrupted media."),
    "logps/accuracies": Definition(
        "share of pairs whose chosen answer is the likelier", "A longer answer is at a disadvantage here.", HIGHER, True
    ),
    "kto/baseline": Definition("baseline", "How far the model has moved on answers to other prompts."),
    "media_reliance": Definition(
        "media reliance", "The nats by which an answer is likelier with its own media than with another's.", HIGHER
    ),
    "reward/mean": Definition("training reward", "The total that training raises, on sampled responses.", HIGHER),
    "reward/tied_groups": Definition(
        "share of tied prompts", "A prompt whose samples all score alike teaches nothing.", NEITHER, True
    ),
    "kl/mean": Definition("KL", "How far a response has moved from the reference, in nats.", LOWER),
    "distill/kl": Definition(
        "KL from the teacher", "The reverse KL at a token, in nats. At 0 the student agrees with its teacher.", LOWER
    ),
    "entropy": Definition("entropy", "The model's uncertainty at a token, in nats. Near 0, it has stopped exploring."),
    "response/length": Definition("sampled length", "The mean tokens of a sampled response."),
    "response/finished": Definition("share of finished samples", "The others were cut at the limit.", HIGHER, True),
    "generation/length": Definition("answer length", "The mean tokens of the answers that eval_rewards score."),
    "generation/finished": Definition("share of finished answers", "The others were cut at the limit.", HIGHER, True),
    "episode/turns": Definition("number of turns", "The mean turns that the model takes in an episode."),
    "episode/failed": Definition(
        "share of failed episodes", "Their environment broke, and they count in no other metric.", LOWER, True
    ),
    "tools/calls": Definition("number of tool calls", "The mean calls in an episode, the failed ones too."),
    "tools/errors": Definition(
        "number of tool errors", "The mean calls in an episode that were malformed, raised or timed out.", LOWER
    ),
    "rollout/sampler_gap": Definition("sampler gap", "How far the sampler's log-probs are from the trainer's.", LOWER),
    "rollout/stale_gap": Definition("stale gap", "The sampler gap of samples from the step before.", LOWER),
    "ppo/clip_fraction": Definition("share of clipped tokens", "A clipped token gives no gradient.", NEITHER, True),
    "ppo/value_loss": Definition("value loss", "How far the value head is from the returns.", LOWER),
}
_SHARES = ("match", "math", "tool_call", "hallucination", "coverage")
_USERS_SCORES = ("python", "classifier", "judge")


def describe(key: str, config: Config) -> Definition:
    """`key` is a metric's, held out or not, of all sources or of one."""
    name = key.removeprefix("eval/")
    if name.startswith("sources/"):
        name = name.split("/", 2)[-1]
    if name in _DEFINITIONS:
        return _DEFINITIONS[name]
    if name.startswith(OTHER_MEDIA):
        own = describe(name.removeprefix(OTHER_MEDIA), config)
        meaning = "The same score when each row is shown another's media. What it gains did not need the right ones."
        return Definition(f"{own.title} with another row's media", meaning, NEITHER, own.is_share)
    if name.startswith(MEDIA_GAP):
        own = describe(name.removeprefix(MEDIA_GAP), config)
        meaning = "The score with each row's own media, less that with another's. Near 0, the media go unused."
        return Definition(f"media gap in the {own.title}", meaning, own.better, own.is_share)
    kind, _, label = name.partition("/")
    if kind == "corpus":
        return Definition(f"corpus {label}", "All the edits over the length of all the transcripts.", LOWER, True)
    if kind == "win_rate":
        meaning = "How often the judge prefers its answer to the first model's, in both orders. A tie counts half."
        return Definition(f"{label} win rate", meaning, HIGHER, True)
    if kind == "both_orders":
        meaning = "How often the judge's verdict stays when the two answers change places."
        return Definition(f"{label}'s agreement with itself", meaning, NEITHER, True)
    if kind == "unscored":
        return Definition("share without a score", "The answers to which this reward gave no score.", LOWER, True)

    rewards = config.eval_rewards if kind == "generated" else config.rewards
    title = f"{label} score" + (" of its answers" if kind == "generated" else " of its samples")
    for reward, own_label in zip(rewards, labels_of(rewards), strict=True):
        if own_label == label:
            meaning = " ".join(str(reward_types()[reward.type].model_fields["type"].description).split())
            scale = scale_of(reward, config) if kind == "generated" else reward.scale
            better = HIGHER if scale >= 0 else LOWER
            return Definition(title, meaning, better, reward.type in _SHARES, reward.type in _USERS_SCORES)
    if kind in ("reward", "generated") and "/" in label:
        return Definition(f"{label} part", "A named part of that reward's score, which is only logged.")
    if kind in ("reward", "generated") and label == ENVIRONMENT_LABEL:
        return Definition(title, "The sum of the rewards that the environment gave in an episode.", HIGHER)
    if kind == "reward":
        return Definition(title, "The score of a function that was passed to run.", HIGHER)
    return Definition(name, "")


def scale_of(eval_reward: RewardSettings, config: Config) -> float:
    """An entry of `eval_rewards` that leaves its scale at the default takes the sign that it is trained with."""
    if eval_reward.scale == type(eval_reward).model_fields["scale"].default:
        for trained in config.rewards:
            if _what_is_scored(trained) == _what_is_scored(eval_reward) and trained.scale * eval_reward.scale < 0:
                return -eval_reward.scale
    return eval_reward.scale


def _what_is_scored(reward: RewardSettings) -> Any:
    if reward.type == "python":
        function = FunctionName.parse(reward.function)
        return function.file if function.is_module else function.path.resolve(), function.name, reward.arguments
    if reward.type == "judge":  # another model may be asked the same question
        return reward.prompt
    return reward.model_dump(exclude={"scale", "label"})


def mean_by_name(many: Collection[Metrics]) -> Metrics:
    """Return each metric's mean over those that have it."""
    names = dict.fromkeys(name for metrics in many for name in metrics)
    return {name: statistics.fmean(metrics[name] for metrics in many if name in metrics) for name in names}


def as_choice(key: str) -> str:
    return CHOICE + key.removeprefix("eval/")


def trained_for(keys: Collection[str]) -> list[str]:
    """A distillation's loss says what its KL does."""
    return [key for key in _TRAINED_FOR if key in keys and not (key == "eval/loss" and "eval/distill/kl" in keys)]


def deciding(keys: Collection[str]) -> list[str]:
    """Return those that the verdict goes by. What the model writes comes before what it was trained for."""
    return generated(keys) or trained_for(keys) or [key for key in keys if key == TEXT_LOSS]


def generated(keys: Collection[str]) -> list[str]:
    """Return the scores of `eval_rewards`, without their named parts."""
    return [key for key in keys if key.startswith(GENERATED) and key.rpartition("/")[0] not in keys]


def format_value(value: float, metric: Definition, sign: str = "", digits: int = 3) -> str:
    """`sign` is "+" to show it always."""
    text = f"{value:{sign}.1%}".replace(".0%", "%") if metric.is_share else f"{float(f'{value:.{digits}g}'):{sign}g}"
    return text.replace("-", "−")
