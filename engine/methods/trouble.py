"""Signs that a run cannot learn, or is learning the wrong thing, at the first step that shows them."""

from forktune.data.log import WarnOnce, log
from forktune.data.row import Row
from forktune.engine.config import Config
from forktune.engine.distributed.accumulator import Metrics
from forktune.engine.errors import RunFailure
from forktune.engine.methods import first_gradient
from forktune.engine.rollouts.trajectory import Response, is_tied

_USUAL_KL = 10  # what counts as the target where there is none
_COLLAPSED_ENTROPY = 0.05  # nats a token. At this, about 99 tokens in 100 are the likeliest one.
_STEPS_BETWEEN_REMINDERS = 10


class TroubleWatch:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._warn_once = WarnOnce()
        self._tied_steps = 0  # in a row
        self._unscored_prompts = 0  # of the steps since the last that had a score

    def require_scores(self, step: int, rows: list[Row], responses: list[Response]) -> None:
        """Stop before a step that has no score is spent, so that it can be taken once the reward works again."""
        has_scores = any(response.is_scored for response in responses)
        self._unscored_prompts = 0 if has_scores else self._unscored_prompts + len(rows)
        # A row that cannot be scored may be alone in its step, and would stop the run there on every resumption.
        if self._unscored_prompts > 1:
            raise RunFailure(
                f"No reward scored any response of step {step}, which starts at {rows[0].place}. Mend the reward, "
                "or what it depends on. A function should return None only where it has no score to give."
            )

    def require_advantages(self, step: int, responses: list[Response]) -> None:
        """Stop before the last step that may bring a first gradient is spent, so that a mended reward can take it."""
        masks_cut = self._config.rollout.mask_truncated
        if any(one.has_advantage and not (masks_cut and one.is_truncated) for one in responses):
            return
        if all(response.is_truncated for response in responses):
            advice = "Every response was cut, so raise rollout.max_new_tokens, or end responses with rollout.stop."
        else:
            advice = "If the rewards are right, the prompts are too hard or too easy for this model."
        way_on = "Only a mended reward can resume this run. Other settings or prompts need a new output_dir."
        first_gradient.stop_if_overdue(step, f"Read the responses and their scores in samples.jsonl. {advice} {way_on}")

    def check(self, step: int, responses: list[Response], metrics: Metrics) -> None:
        if "reward/mean" in metrics:
            self._check_ties(step, responses, metrics)
        self._check_lengths(step, metrics)
        self._check_entropy(step, metrics)
        self._check_kl(step, metrics)

    def _check_ties(self, step: int, responses: list[Response], metrics: Metrics) -> None:
        if self._config.spec.compares_samples:
            all_tie = metrics["reward/tied_groups"] == 1
            what = "Each prompt's samples all got the same reward"
        else:  # a value head also learns from differences between prompts
            all_tie = len(responses) > 1 and is_tied(responses)
            what = "All the responses got the same reward"
        self._tied_steps = self._tied_steps + 1 if all_tie else 0
        if not all_tie:
            return
        advice = (
            f"The mean is {metrics['reward/mean']:.3g}. Read samples.jsonl: if the reward is right, the prompts are "
            "too hard or too easy for this model."
        )
        self._warn_once("ties", f"{what} at step {step}, so the rewards taught nothing. {advice}")
        if self._tied_steps % _STEPS_BETWEEN_REMINDERS == 0:
            log.warning(f"{what} in each of the last {self._tied_steps} steps, so the run is not learning. {advice}")

    def _check_lengths(self, step: int, metrics: Metrics) -> None:
        finished = metrics["response/finished"]
        if finished == 0 and self._config.rollout.mask_truncated:
            self._warn_once(
                "all cut",
                f"Every response at step {step} was cut at rollout.max_new_tokens, and so gave no gradient. Raise it, "
                "end responses with rollout.stop, or set rollout.mask_truncated=false.",
            )
        elif finished < 0.5:
            self._warn_once(
                "length",
                f"Most responses at step {step} were cut at rollout.max_new_tokens. Raise it if they should finish.",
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
        limit = 3 * (self._config.kl.target or _USUAL_KL)
        if abs(metrics.get("kl/mean", 0)) > limit:
            self._warn_once(
                "kl",
                f"KL is {metrics['kl/mean']:.1f} at step {step}, past {limit:g}: the policy is running away from the "
                "reference. Read samples.jsonl; raise kl.coef or lower train.learning_rate.",
            )
