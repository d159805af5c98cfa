"""A few plain sentences on a run: what improved beyond noise, what did not, and what looks wrong."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from forktune.engine.config import Config
from forktune.engine.metrics.changes import Change, interval, is_from_chance
from forktune.engine.metrics.definitions import (
    GENERATED,
    HIGHER,
    MEDIA_GAP,
    OTHER_MEDIA,
    TEXT_LOSS,
    deciding,
    describe,
    format_value,
    generated,
    trained_for,
)

_NOTABLE_GROWTH = 1.2
_NOTABLE_RELIANCE = 0.1  # nats
_FEW_PROMPTS = 30
_NOTABLE_SHARE = 0.5  # of a gain, that is still there with other media


class Finding(NamedTuple):
    kind: Literal["better", "worse", "flat", "warning", "note"]
    text: str


def findings(config: Config, changes: dict[str, Change]) -> list[Finding]:
    """The first is the verdict."""
    of_verdict = {key: changes[key] for key in deciding(changes)}
    if not of_verdict:
        return []
    of_answers = generated(changes)
    verdict = _verdict_on_answers(config, of_verdict) if of_answers else _verdict_on_metrics(config, of_verdict)
    corpus = [key for key in changes if key.startswith("eval/corpus/")]
    found = [_with_media_check(verdict, config, changes)]
    of_text = [TEXT_LOSS] if TEXT_LOSS in changes else []
    found += [_on_metric(config, key, changes[key]) for key in of_answers + corpus + trained_for(changes) + of_text]
    found += [Finding("warning", text) for text in _warnings(config, changes)]

    if TEXT_LOSS in of_verdict:  # there were no prompts
        return found
    if not of_answers and config.eval_rewards:
        found.append(Finding("note", "No prompt got a score from eval_rewards for both models' answers."))
    elif not of_answers and config.spec.needs_rewards:
        found.append(Finding("note", "A model can game the reward that it trains on. Check it with eval_rewards."))
    elif not of_answers and config.spec.head != "reward":
        found.append(Finding("note", "Nothing has scored what the model writes, which may be worse. Set eval_rewards."))
    prompts = max(change.prompts for change in changes.values())
    if prompts < _FEW_PROMPTS:
        found.append(Finding("note", f"With {prompts} held-out prompt(s), only a large change stands out from noise."))
    return found


def _verdict_on_answers(config: Config, changes: dict[str, Change]) -> Finding:
    subject = "The answers that it picks" if config.spec.head == "reward" else "The model's answers"
    verdicts = {change.verdict for change in changes.values()}
    if {"better", "worse"} <= verdicts:
        return Finding("warning", f"{subject} got better in one way and worse in another.")
    if "worse" in verdicts:
        return Finding("worse", f"{subject} got worse.")
    if "better" in verdicts:
        return Finding("better", f"{subject} got better.")
    return Finding("flat", f"{subject} showed no clear change in their scores.")


def _verdict_on_metrics(config: Config, changes: dict[str, Change]) -> Finding:
    """A model can gain in all that it trains on while its answers get worse, so this names only the metrics."""
    movements = []
    for key, change in changes.items():
        direction = "rose" if change.change > 0 else "fell"
        movement = "showed no clear change" if change.verdict == "noise" else direction
        movements.append(f"the {describe(key, config).title} {movement}")
    text = f"On the held-out rows, {' and '.join(movements)}."
    if config.spec.head != "reward" and TEXT_LOSS not in changes:
        text += " That is what it trained for, and no measure of how good its answers are."
    verdicts = {change.verdict for change in changes.values()}
    return Finding("worse" if "worse" in verdicts else "better" if "better" in verdicts else "flat", text)


def _with_media_check(verdict: Finding, config: Config, changes: dict[str, Change]) -> Finding:
    """Other media may happen to have the same answer, so even a model that uses its own gains something with them."""
    for key in deciding(changes):
        other_key, gap_key = (key.replace("eval/", f"eval/{prefix}", 1) for prefix in (OTHER_MEDIA, MEDIA_GAP))
        own, other, gap = changes[key], changes.get(other_key), changes.get(gap_key)
        if own.verdict != "better" or other is None or gap is None:
            continue
        if other.verdict == "noise" or other.change / own.change < _NOTABLE_SHARE:
            continue
        movement = f"the {describe(key, config).title} then {_from_to(config, other_key, other)}"
        if gap.verdict == "better":
            text = f"A part of the gain is still there with another row's media: {movement}. The rest needs its own."
            verdict = verdict._replace(text=f"{verdict.text} {text}")
        else:
            text = f"But the gain is still there with another row's media, so it did not need them: {movement}."
            verdict = Finding("warning", f"{verdict.text} {text}")
    return verdict


def _on_metric(config: Config, key: str, change: Change) -> Finding:
    metric = describe(key, config)
    movement = f"The {metric.title} {_from_to(config, key, change)}"
    bounds = f"(95% interval of the change: {interval(config, key, change)})"
    if change.verdict == "better" or change.verdict == "worse":
        text = f"{movement}, which is {change.verdict} beyond noise {bounds}."
        return Finding(change.verdict, text + _assumed_direction(config, key))
    if change.low == change.high == 0:
        return Finding("flat", f"{movement}.")
    if change.low <= 0 <= change.high:
        return Finding("flat", f"{movement}, which could be noise {bounds}.")
    if change.negligible:
        small = "the rewards behind it moved" if key == "eval/rewards/accuracies" else "it moved"
        return Finding("flat", f"{movement}, but {small} too little to matter.")
    return Finding("flat", f"{movement}, but too few prompts changed that way to tell it from noise.")


def _assumed_direction(config: Config, key: str) -> str:
    if not key.startswith(GENERATED):
        return ""
    metric = describe(key, config)
    if metric.better != HIGHER:
        return " Lower counts as better, by its negative scale."
    return " Higher counts as better" + ("; if lower is, give it scale: -1." if metric.is_users_score else ".")


def _from_to(config: Config, key: str, change: Change) -> str:
    metric = describe(key, config)
    for digits in range(3, 7):  # as many as tell the two apart
        start, tuned = (format_value(value, metric, digits=digits) for value in (change.start, change.tuned))
        if start != tuned:
            return f"went from {'the 50% of chance' if is_from_chance(key, change) else start} to {tuned}"
    return f"stayed at {format_value(change.tuned, metric)}"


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

    if TEXT_LOSS in changes and changes[TEXT_LOSS].verdict == "worse":
        yield "The model predicts plain text less well, as when it forgets. Try a lower learning rate, or fewer steps."

    reliance = changes.get("eval/media_reliance")
    if reliance is not None and reliance.tuned < _NOTABLE_RELIANCE:
        yield f"{moved('eval/media_reliance')} nats, so the model makes next to no use of its media."
    elif reliance is not None and reliance.verdict == "worse":
        yield f"{moved('eval/media_reliance')} nats, so the model uses its media less than it did."
