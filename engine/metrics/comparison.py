"""Several models on the same held-out rows, each against the first."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from forktune.engine.config import Config
from forktune.engine.metrics import changes
from forktune.engine.metrics.changes import Change, RowRecord
from forktune.engine.metrics.definitions import (
    TEXT_LOSS,
    WIN_RATE,
    Metrics,
    describe,
    format_value,
    generated,
    mean_by_name,
    trained_for,
)
from forktune.engine.metrics.findings import Finding

_FEW_PROMPTS = 30


class Entry(NamedTuple):
    name: str
    records: list[RowRecord]


class ModelResult(NamedTuple):
    name: str
    metrics: Metrics
    changes: dict[str, Change]  # from the first, which has none


class Comparison(NamedTuple):
    rows: list[tuple[RowRecord, ...]]  # of each row that all have, a record for each model
    standings: list[ModelResult]
    findings: list[Finding]

    def to_json(self) -> dict[str, Any]:
        models = [one._asdict() | {"changes": changes.to_json(one.changes)} for one in self.standings]
        return {"rows": len(self.rows), "models": models, "findings": [one._asdict() for one in self.findings]}


def compare(config: Config, entries: Sequence[Entry], is_comparable: Callable[[str], bool]) -> Comparison:
    by_place = [{_identity(record): record for record in entry.records} for entry in entries]
    places = [place for place in by_place[0] if all(place in own for own in by_place)]
    first, *_ = columns = [[own[place] for place in places] for own in by_place]
    standings = []
    for entry, records in zip(entries, columns, strict=True):
        means = {
            key: mean for key, mean in mean_by_name([one["figures"] for one in records]).items() if is_comparable(key)
        }
        paired = {} if records is first else changes.paired_changes(config, first, records, is_from_start=False)
        standings.append(ModelResult(entry.name, means, {key: paired[key] for key in means if key in paired}))
    return Comparison(list(zip(*columns, strict=True)), standings, _findings(config, standings))


def _identity(record: RowRecord) -> tuple[str, str | None]:
    """Return what matches a row across models. A document's window must also hold the same text."""
    return record["place"], record["prompt_id"] if TEXT_LOSS in record["figures"] else None


def _findings(config: Config, standings: list[ModelResult]) -> list[Finding]:
    first, *others = standings
    found = []
    for name, _, paired in others:
        of_answers = [key for key in paired if key.startswith(WIN_RATE)] + generated(paired)
        of_given = ["eval/logps/margins"] if "eval/logps/margins" in paired else trained_for(paired)[:1]
        for key in (of_answers or of_given) + [TEXT_LOSS] * (TEXT_LOSS in paired):
            change, metric = paired[key], describe(key, config)
            is_clear = change.verdict in ("better", "worse")
            relation = f"is {change.verdict} than" if is_clear else "does not clearly differ from"
            values = f"{format_value(change.tuned, metric)} against {format_value(change.start, metric)}"
            text = (
                f"{name} {relation} {first.name} in the {metric.title}: {values} (95% interval of the difference: "
                f"{changes.interval(config, key, change)})."
            )
            if not is_clear and not change.low <= 0 <= change.high:
                text += " It is too small to matter." if change.negligible else " Too few prompts differ to tell."
            kind: Any = change.verdict if is_clear else "flat"
            found.append(Finding(kind, text))
    prompts = max((change.prompts for one in others for change in one.changes.values()), default=0)
    if others and not prompts:
        found.append(Finding("note", "They have no held-out row and metric in common, so there are no intervals."))
    elif others and prompts < _FEW_PROMPTS:
        found.append(Finding("note", f"With {prompts} held-out prompt(s), only a large difference stands out."))
    return found
