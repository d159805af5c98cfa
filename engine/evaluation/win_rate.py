"""A judge's win rate of one model's answers over another's. Judges favour a place, so each pair is asked both ways."""

from forktune.data import progress
from forktune.data.log import log
from forktune.data.row import Row
from forktune.engine import event_loop
from forktune.engine.metrics.changes import RowRecord
from forktune.engine.metrics.definitions import WIN_RATE
from forktune.engine.rewards import judge_text
from forktune.engine.rewards.judge import Judge
from forktune.engine.rewards.judge_endpoint import Content
from forktune.engine.rollouts.user_thread import result_of

_ROWS_AT_ONCE = 32  # their media are in memory
_TIE = 0.5


def add_win_rate(
    judge: Judge, label: str, rows: dict[str, Row], first: list[RowRecord], other: list[RowRecord]
) -> None:
    """Add it to the records' figures. `rows` are by their places, and the records are in one order."""
    answered = [pair for pair in zip(first, other, strict=True) if all("response" in one for one in pair)]
    differing = [(one, two) for one, two in answered if one["response"] != two["response"]]
    for one, two in answered:
        one["figures"][WIN_RATE + label] = _TIE
        if one["response"] == two["response"]:
            two["figures"][WIN_RATE + label] = _TIE

    with progress.task("asking the judge", len(differing)) as task:
        for start in range(0, len(differing), _ROWS_AT_ONCE):
            batch = differing[start : start + _ROWS_AT_ONCE]
            questions = [content for one, two in batch for content in _both_ways(judge, rows[one["place"]], one, two)]
            replies = result_of(event_loop.start(judge.endpoint.ask_all(questions)))
            shares = [judge_text.share_of_second(reply.text) if reply.is_answer else None for reply in replies]
            for (_, two), as_second, against_it in zip(batch, shares[::2], shares[1::2], strict=True):
                if as_second is not None and against_it is not None:
                    two["figures"][WIN_RATE + label] = (as_second + 1 - against_it) / 2
                    two["figures"][f"eval/both_orders/{label}"] = float(as_second == 1 - against_it)
            task.done += len(batch)

    undecided = sum(WIN_RATE + label not in two["figures"] for _, two in differing)
    if undecided:
        log.warning(f"The {judge.endpoint.title} gave no verdict on {undecided} of {len(differing)} pairs of answers.")
    if differing and undecided == len(differing):  # the equal answers alone would make it 50%
        for _, two in answered:
            two["figures"].pop(WIN_RATE + label, None)


def _both_ways(judge: Judge, row: Row, one: RowRecord, two: RowRecord) -> list[Content]:
    media = judge.media_parts(row)
    texts = [
        judge_text.comparison(judge.settings.prompt, one["prompt"], a["response"], b["response"], row.example.columns)
        for a, b in ((one, two), (two, one))
    ]
    return [[*media, {"type": "text", "text": text}] if media else text for text in texts]
