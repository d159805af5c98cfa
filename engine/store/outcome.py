"""What a run's own evaluations say of one of its steps."""

from typing import NamedTuple

from forktune.engine.config import Config
from forktune.engine.metrics.changes import CHOOSES, Change, RowRecord, paired_changes
from forktune.engine.metrics.findings import Finding, findings
from forktune.engine.store.folder import RunFolder
from forktune.migration import best_step as migrated


class Outcome(NamedTuple):
    start: list[RowRecord]
    tuned: list[RowRecord]
    changes: dict[str, Change]
    findings: list[Finding]


def records(folder: RunFolder, step: int, choosing: bool = False) -> list[RowRecord]:
    """Return those of the rows that give the run's metrics, or of those that choose its best step."""
    return [record for record in folder.held_out_rows(step) if record.get(CHOOSES, False) == choosing]


def of_step(folder: RunFolder, config: Config, step: int) -> Outcome:
    start = records(folder, 0)
    tuned = records(folder, step) if step else []
    objection = _why_not_comparable(folder) if tuned else None
    if objection:
        return Outcome(start, tuned, {}, [Finding("note", f"There is no verdict, as {objection}")])
    changes = paired_changes(config, start, tuned)
    found = findings(config, changes)
    choosing = folder.record.rows_choosing
    if found and choosing and config.train.keep_best:
        halves = f"These metrics are of {len(tuned)} held-out row(s). {choosing} other(s) chose the step."
        found.append(Finding("note", halves))
    return Outcome(start, tuned, changes, found)


def _why_not_comparable(folder: RunFolder) -> str | None:
    if migrated.chooses_on_all_rows(folder):
        return "the held-out rows chose the best step. For one, run `forktune evaluate` with data.eval=OTHER_ROWS."
    changed = folder.record.changed_code
    if changed:
        return (
            f"{', '.join(changed)} changed during the run. `forktune evaluate` scores both models with the same code."
        )
    return None
