"""The metrics that an evaluation will give, known without a model, so that `check` can look for `train.keep_best`."""

from forktune.data.rows import Rows
from forktune.engine.config import Config
from forktune.engine.config.reward_schema import ENVIRONMENT_LABEL, labels_of
from forktune.engine.methods.base import sources_of
from forktune.engine.methods.loss_binding import BoundLoss, needs_reference
from forktune.engine.metrics.definitions import MEDIA_GAP, OTHER_MEDIA
from forktune.engine.rollouts.environments import Harness

_OF_PAIRS = ("loss", "rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies")
_OF_SAMPLES = ("entropy", "response/length", "response/finished")
_OF_CORRUPTED = ("logps/corrupted", "rewards/corrupted", "rewards/corrupted_margins", "rewards/corrupted_accuracies")


def metric_names(config: Config, loss: BoundLoss | None, rows: Rows, harness: Harness | None = None) -> list[str]:
    """A reward is taken to score some answer, and a row with media to have another row to swap them with."""

    def names_for(part: Rows) -> list[str]:
        of_prompts = _names(config, loss, part.with_prompts) + _of_episodes(harness) if part.with_prompts else []
        return of_prompts + (["text/loss"] if part.documents else [])

    names = names_for(rows) + _with_other_media(config, rows)
    for label, of_source in sources_of(rows).items() if len(rows.files) > 1 else ():
        names += [f"sources/{label}/{name}" for name in names_for(of_source)]
    # Which named parts a reward has shows only in the first evaluation, after which this is checked again.
    kept_by = (config.train.keep_best or "").lstrip("+-").removeprefix("eval/")
    names += [kept_by] if kept_by.startswith(("generated/", "reward/")) and kept_by.count("/") == 2 else []
    return [f"eval/{name}" for name in names]


def _names(config: Config, loss: BoundLoss | None, rows: Rows) -> list[str]:
    names = []
    if config.method == "distill":
        names += ["loss", "distill/kl"]
        if config.spec.samples_responses:  # nothing scores a server's samples for their entropy
            names += [name for name in _OF_SAMPLES if name != "entropy" or config.rollout.server is None]
    elif config.spec.samples_responses:
        names += _of_rollouts(config, loss)
    elif rows.have_answers:
        names += _of_given_answers(config, rows)
    if config.eval_rewards:
        names += [f"generated/{label}" for label in labels_of(config.eval_rewards)]
        names += ["generation/length", "generation/finished"]
    for rewards in (config.rewards if config.spec.needs_rewards else [], config.eval_rewards):
        labelled = zip(labels_of(rewards), rewards, strict=True)
        names += [f"corpus/{label}" for label, reward in labelled if reward.type in ("wer", "cer")]
    return list(dict.fromkeys(names))


def _with_other_media(config: Config, rows: Rows) -> list[str]:
    if config.spec.head == "reward" or not rows.index["has_media"].any():
        return []
    names = [f"generated/{label}" for label in labels_of(config.eval_rewards)]
    names += ["reward/mean"] if config.spec.needs_rewards else []
    return [prefix + name for name in names for prefix in (OTHER_MEDIA, MEDIA_GAP)]


def _of_rollouts(config: Config, loss: BoundLoss | None) -> list[str]:
    names = ["reward/mean", *_OF_SAMPLES, *(["distill/kl"] if config.teacher else [])]
    names += [f"reward/{label}" for label in labels_of(config.rewards)]
    if config.rollout.samples_per_prompt > 1:
        names.append("reward/tied_groups")
    if needs_reference(config, loss):
        names.append("kl/mean")
    return names


def _of_episodes(harness: Harness | None) -> list[str]:
    if harness is None:
        return []
    names = ["episode/turns", "episode/failed", *([f"reward/{ENVIRONMENT_LABEL}"] if harness.gives_rewards else [])]
    return names + (["tools/calls", "tools/errors"] if any(kind.schemas for kind in harness.kinds.values()) else [])


def _of_given_answers(config: Config, rows: Rows) -> list[str]:
    spec = config.spec
    if spec.head == "reward":
        return list(_OF_PAIRS)
    has_media = rows.index["has_media"].any()
    names = ["loss"]
    if spec.rows == "pair":
        names = [*_OF_PAIRS, "logps/chosen", "logps/rejected", "logps/accuracies"]
    elif spec.rows == "labelled":
        names += ["rewards/accuracies", "kto/baseline"]
        for candidate, count in (("chosen", "good_answers"), ("rejected", "bad_answers")):
            names += [f"rewards/{candidate}", f"logps/{candidate}"] if rows.index[count].any() else []
    if spec.corrupts_media:
        names += ["loss/preference", "loss/media", "loss/anchor", *(_OF_CORRUPTED if has_media else ())]
    if config.loss.sft_weight:
        names.append("loss/sft")
    if has_media:
        names.append("media_reliance")
    return names
