"""A few plain sentences on a run: what improved beyond noise, what did not, and what looks wrong."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from forktune.engine.config import Config
from forktune.engine.held_out.changes import Change, is_from_chance
from forktune.engine.held_out.figures import describe, written

_GENERATED = "eval/generated/"
# Of the methods' own figures, those that say whether it has learned what it was shown.
_TRAINED_FOR = ("eval/reward/mean", "eval/rewards/accuracies", "eval/loss")
_NOTABLE_GROWTH = 1.2
_NOTABLE_RELIANCE = 0.1  # nats
_FEW_PROMPTS = 30


class Finding(NamedTuple):
    kind: Literal["better", "worse", "flat", "warning", "note"]
    text: str


def findings(config: Config, changes: dict[str, Change]) -> list[Finding]:
    """The first is the verdict. What the model writes comes before what it was trained for."""
    if not changes:
        return []
    generated = [key for key in changes if key.startswith(_GENERATED)]
    trained_for = [key for key in _TRAINED_FOR if key in changes]
    if not generated and not trained_for:
        return []
    found = [_verdict(config, {changes[key].verdict for key in generated or trained_for}, bool(generated))]
    found += [_on_figure(config, key, changes[key]) for key in generated + trained_for]
    found += [Finding("warning", text) for text in _warnings(config, changes)]

    if not generated and config.spec.samples_responses:
        found.append(Finding("note", "A model can game the reward that it trains on. Check it with eval_rewards."))
    elif not generated and config.spec.head != "reward":
        found.append(Finding("note", "Nothing has scored what the model writes, which may be worse. Set eval_rewards."))
    prompts = max(change.prompts for change in changes.values())
    if prompts < _FEW_PROMPTS:
        found.append(Finding("note", f"With {prompts} held-out prompt(s), only a large change stands out from noise."))
    return found


def _verdict(config: Config, verdicts: set[str], is_of_answers: bool) -> Finding:
    subject = "The answers that it picks" if config.spec.head == "reward" else "The model's answers"
    if not is_of_answers:
        subject = "By the measure that it trained on, the model"
    if {"better", "worse"} <= verdicts:
        return Finding("warning", f"{subject} got better in one way and worse in another.")
    if "worse" in verdicts:
        return Finding("worse", f"{subject} got worse.")
    if "better" in verdicts:
        return Finding("better", f"{subject} got better.")
    return Finding("flat", f"{subject} did not change beyond noise.")


def _on_figure(config: Config, key: str, change: Change) -> Finding:
    figure = describe(key, config)
    low, high = (written(bound, figure, "+") for bound in (change.low, change.high))
    movement = f"The {figure.title} {_from_to(config, key, change)}"
    interval = f"(95% interval of the change: {low} to {high})"
    if change.verdict == "better" or change.verdict == "worse":
        return Finding(change.verdict, f"{movement}, which is {change.verdict} beyond noise {interval}.")
    if change.low == change.high == 0:
        return Finding("flat", f"{movement}.")
    if change.low > 0 or change.high < 0:
        return Finding("flat", f"{movement}, but too few prompts changed to tell that from noise.")
    return Finding("flat", f"{movement}, which could be noise {interval}.")


def _from_to(config: Config, key: str, change: Change) -> str:
    figure = describe(key, config)
    start = "the 50% of chance" if is_from_chance(key, change) else written(change.start, figure)
    tuned = written(change.tuned, figure)
    return f"stayed at {tuned}" if start == tuned else f"went from {start} to {tuned}"


def _warnings(config: Config, changes: dict[str, Change]) -> Iterator[str]:
    def moved(key: str) -> str:
        return f"The {describe(key, config).title} {_from_to(config, key, changes[key])}"

    chosen = changes.get("eval/logps/chosen")
    if chosen is not None and chosen.verdict == "worse":
        yield (
            f"{moved('eval/logps/chosen')}, so the model is less likely to write the good answers too. "
            "loss.sft_weight counters that."
        )

    written_by = "generation" if config.eval_rewards else "response"
    length = changes.get(f"eval/{written_by}/length")
    if length is not None and length.verdict == "higher" and length.tuned > _NOTABLE_GROWTH * length.start:
        yield f"{moved(f'eval/{written_by}/length')} tokens. A model often wins by length alone, so read its answers."
    finished = changes.get(f"eval/{written_by}/finished")
    if finished is not None and (finished.verdict == "worse" or finished.tuned < 0.5):
        limit = "train.eval_max_new_tokens" if written_by == "generation" else "rollout.max_new_tokens"
        yield f"{moved(f'eval/{written_by}/finished')}. The others were cut at {limit}, and scored so."

    reliance = changes.get("eval/media_reliance")
    if reliance is not None and reliance.tuned < _NOTABLE_RELIANCE:
        yield f"{moved('eval/media_reliance')} nats, so the model makes next to no use of the pictures or clips."
    elif reliance is not None and reliance.verdict == "worse":
        yield f"{moved('eval/media_reliance')} nats, so the model uses the pictures or clips less than it did."
