"""Signs that a run cannot learn, or is learning the wrong thing, at the first step that shows them."""

from forktune.data.log import WarnOnce, log
from forktune.engine.config import schema
from forktune.engine.distributed.updater import Updater
from forktune.engine.errors import RunFailure
from forktune.engine.metrics.definitions import Metrics
from forktune.engine.rollouts.trajectory import Group, Trajectory, trajectories_of
from forktune.engine.store.folder import RunFolder
from forktune.engine.store.state import RunState

_USUAL_KL = 10  # what counts as the target where there is none
_COLLAPSED_ENTROPY = 0.05  # nats a token. At this, about 99 tokens in 100 are the likeliest one.
_STEPS_BETWEEN_REMINDERS = 10
_STEPS_ALLOWED = 10
_CUT = "cut at rollout.max_new_tokens or data.max_length"


class TroubleWatch:
    def __init__(
        self, rollout: schema.Rollout, kl: schema.Kl, compares_samples: bool, has_teacher: bool = False
    ) -> None:
        self._has_teacher = has_teacher  # from which a run learns even when its rewards teach nothing
        self._rollout = rollout
        self._kl = kl
        self._compares_samples = compares_samples
        self._warn_once = WarnOnce()
        self._tied_steps = 0  # in a row
        self._unscored_prompts = 0  # of the steps since the last that had a score

    def require_rewards(self, step: int, groups: list[Group]) -> None:
        """Stop before a step that has no score is spent, so that it can be taken once the reward works again."""
        has_scores = any(one.has_reward for one in trajectories_of(groups))
        self._unscored_prompts = 0 if has_scores else self._unscored_prompts + len(groups)
        # A row that cannot be scored may be alone in its step, and would stop the run there on every resumption.
        if self._unscored_prompts > 1:
            raise RunFailure(
                f"No reward scored any response of step {step}, which starts at {groups[0].prompt.row.place}. Fix "
                "the reward, or what it depends on. A function should return None only where it has no score to give."
            )

    def require_advantages(self, step: int, trajectories: list[Trajectory]) -> None:
        """Stop before the last step that may bring a first gradient is spent, so a corrected reward can take it."""
        masks_cut = self._rollout.mask_truncated
        if any(
            (one.has_advantage or self._has_teacher) and not (masks_cut and one.is_truncated) for one in trajectories
        ):
            return
        if all(one.is_truncated for one in trajectories):
            advice = f"Every response was {_CUT}, so raise that limit, or end responses with rollout.stop."
        else:
            advice = "If the rewards are right, the prompts are too hard or too easy for this model."
        way_on = "Only a corrected reward can resume this run. Other settings or prompts need a new output_dir."
        stop_if_no_gradient(step, f"Read the responses and their scores in samples.jsonl. {advice} {way_on}")

    def check(self, step: int, trajectories: list[Trajectory], metrics: Metrics) -> None:
        if "reward/mean" in metrics:
            self._check_ties(step, trajectories, metrics)
        self._check_lengths(step, metrics)
        self._check_entropy(step, metrics)
        self._check_kl(step, metrics)
        self._check_tools(step, trajectories, metrics)

    def _check_tools(self, step: int, trajectories: list[Trajectory], metrics: Metrics) -> None:
        if metrics.get("tools/calls") == 0:
            self._warn_once(
                "no calls",
                f"No episode of step {step} called a tool, so none can learn to. Show a call in the prompt, or "
                "teach the format by SFT first.",
            )
        elif metrics.get("tools/errors", 0) == metrics.get("tools/calls"):
            error = next(error for one in trajectories if one.episode for error in one.episode.tool_errors)
            self._warn_once("errors", f"Every tool call of step {step} failed. The first gave: {error:.300}")

    def _check_ties(self, step: int, trajectories: list[Trajectory], metrics: Metrics) -> None:
        if self._compares_samples:
            all_tie = metrics.get("reward/tied_groups") == 1  # it is missing where failures left groups of one
            what = "Each prompt's samples all got the same reward"
        else:  # a value head also learns from differences between prompts
            all_tie = len(trajectories) > 1 and len({one.total_reward for one in trajectories}) == 1
            what = "All the responses got the same reward"
        self._tied_steps = self._tied_steps + 1 if all_tie else 0
        if not all_tie:
            return
        advice = (
            f"The mean is {metrics['reward/mean']:.3g}. Read samples.jsonl: if the reward is right, the prompts are "
            "too hard or too easy for this model."
        )
        self._warn_once("ties", f"{what} at step {step}, so the rewards taught nothing. {advice}")
        if self._tied_steps % _STEPS_BETWEEN_REMINDERS == 0 and not self._has_teacher:
            log.warning(f"{what} in each of the last {self._tied_steps} steps, so the run is not learning. {advice}")

    def _check_lengths(self, step: int, metrics: Metrics) -> None:
        finished = metrics["response/finished"]
        if finished == 0 and self._rollout.mask_truncated:
            self._warn_once(
                "all cut",
                f"Every response at step {step} was {_CUT}, and so gave no gradient. Raise that limit, "
                "end responses with rollout.stop, or set rollout.mask_truncated=false.",
            )
        elif finished < 0.5:
            self._warn_once(
                "length", f"Most responses at step {step} were {_CUT}. Raise that limit if they should finish."
            )

    def _check_entropy(self, step: int, metrics: Metrics) -> None:
        if metrics["entropy"] < _COLLAPSED_ENTROPY:
            self._warn_once(
                "entropy",
                f"The entropy has collapsed to {metrics['entropy']:.2g} nats a token at step {step}, so the policy "
                "hardly tries other answers. If it has more to learn, lower train.learning_rate, or raise "
                "rollout.temperature or kl.coef.",
            )

    def _check_kl(self, step: int, metrics: Metrics) -> None:
        limit = 3 * (self._kl.target or _USUAL_KL)
        if abs(metrics.get("kl/mean", 0)) > limit:
            self._warn_once(
                "kl",
                f"KL is {metrics['kl/mean']:.1f} at step {step}, past {limit:g}: the policy is running away from the "
                "reference. Read samples.jsonl; raise kl.coef or lower train.learning_rate.",
            )


def has_had_gradient(folder: RunFolder, state: RunState) -> bool:
    """Say whether any of a resumed run's steps had one. The last may be saved, and not yet logged."""
    logged = (record for record in folder.records("metrics.jsonl") if record["step"] <= state.step)
    return any(metrics.get("grad_norm") for metrics in (state.metrics, *logged))


def note_gradient(updater: Updater, step: int, grad_norm: float) -> None:
    updater.has_had_gradient |= bool(grad_norm)
    if not updater.has_had_gradient:
        stop_if_no_gradient(step, "Check that the loss depends on the policy's log-probs.")


def stop_if_no_gradient(step: int, advice: str) -> None:
    """Call this at a step that has no gradient, where none before it had one."""
    if step >= _STEPS_ALLOWED:
        raise RunFailure(f"None of the first {step} steps had a gradient, so the model has learned nothing. {advice}")
