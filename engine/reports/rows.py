"""The held-out rows that a report shows: some from all over, and those that changed the most."""

from typing import Any, NamedTuple

from forktune.engine.config import Config
from forktune.engine.metrics.changes import RowRecord
from forktune.engine.metrics.definitions import NEITHER, TEXT_LOSS, describe, format_value
from forktune.engine.reports.samples import Media, Pair, ShownTurn, media_of, turns_of

_MOST_CHANGED = 4
# Without eval_rewards, rows are ranked by the first of these that the method has.
_RANKED_BY = (
    "eval/reward/mean",
    "eval/distill/kl",
    "eval/rewards/margins",
    "eval/loss",
    "eval/rewards/chosen",
    TEXT_LOSS,
)


class Cell(NamedTuple):
    label: str
    turns: list[ShownTurn]


class ShownRow(NamedTuple):
    prompt: str
    media: Media
    cells: list[Cell]  # only those that it has
    note: str = ""


class MostChanged(NamedTuple):
    metric: str
    better: list[ShownRow]
    worse: list[ShownRow]


def from_samples(pairs: list[Pair], start: list[RowRecord]) -> list[ShownRow]:
    expected = {record["place"]: record.get("expected") for record in start}
    return [
        ShownRow(
            pair.prompt,
            pair.media,
            _cells(expected=expected.get(pair.place), start=pair.before, tuned=pair.after),
        )
        for pair in pairs
    ]


def evenly_spaced(start: list[RowRecord], tuned: list[RowRecord], count: int) -> list[ShownRow]:
    answered = [(before, after) for before, after in zip(start, tuned, strict=True) if "response" in after]
    return [_shown(*pair) for pair in answered[:: max(1, len(answered) // count)][:count]]


def of_several_models(names: list[str], rows: list[tuple[RowRecord, ...]], count: int) -> list[ShownRow]:
    """Each row has a record for each model. Rows on which they all agree say less, and come last."""
    answered = [records for records in rows if all("response" in record for record in records)]
    answered = answered[:: max(1, len(answered) // (2 * count))]
    answered.sort(key=lambda records: len({record["response"] for record in records}) == 1)
    shown = []
    for records in answered[:count]:
        first = records[0]
        cells = [*_cells(expected=first.get("expected")), *map(_cell, names, records)]
        shown.append(ShownRow(first["prompt"], media_of(first), cells))
    return shown


def most_changed(config: Config, start: list[RowRecord], tuned: list[RowRecord]) -> MostChanged | None:
    keys = dict.fromkeys(key for record in tuned for key in record["figures"])
    candidates = [key for key in keys if key.startswith("eval/generated/")] + [key for key in _RANKED_BY if key in keys]
    key = next((key for key in candidates if describe(key, config).better != NEITHER), None)
    if key is None:
        return None
    metric = describe(key, config)
    gains = []
    for before, after in zip(start, tuned, strict=True):
        old, new = before["figures"].get(key), after["figures"].get(key)
        if old is not None and new is not None:
            note = f"{format_value(old, metric)} → {format_value(new, metric)}"
            gains.append((metric.better * (new - old), _shown(before, after, note)))
    gains.sort(key=lambda entry: entry[0])
    better = [row for gain, row in reversed(gains) if gain > 0]
    worse = [row for gain, row in gains if gain < 0]
    return MostChanged(metric.title, better[:_MOST_CHANGED], worse[:_MOST_CHANGED])


def disagreements(start: list[RowRecord], tuned: list[RowRecord]) -> list[RowRecord]:
    """Return the rows at which the tuned model is furthest from its teacher, each with its marked answer."""
    marked = [before | after for before, after in zip(start, tuned, strict=True) if "disagreement" in after]
    furthest = sorted(marked, key=lambda row: -row["figures"].get("eval/distill/kl", 0))[:_MOST_CHANGED]
    return [row | {"media": media_of(row)} for row in furthest]


def _shown(before: RowRecord, after: RowRecord, note: str = "") -> ShownRow:
    row = before | after  # the later record has the media's present places
    if "response" in row:
        cells = _cells(expected=row.get("expected"), start=before, tuned=after)
    elif "labels" in row:
        cells = [
            _cell("good" if good else "bad", text) for good, text in zip(row["labels"], row["answers"], strict=True)
        ]
    elif len(row["answers"]) > 1:
        cells = _cells(chosen=row["answers"][0], rejected=row["answers"][-1])
    else:
        cells = _cells(expected=row.get("expected"))
    return ShownRow(row["prompt"], media_of(row), cells, note)


def _cells(**answers: str | RowRecord | None) -> list[Cell]:
    return [_cell(label, answer) for label, answer in answers.items() if answer not in (None, {})]


def _cell(label: str, answer: Any) -> Cell:
    return Cell(label, turns_of({"response": answer} if isinstance(answer, str) else answer))
