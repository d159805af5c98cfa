"""What happened to the rows of a source."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Report:
    """rows_read = rows_used + rows_skipped."""

    source: str
    rows_used: int = 0
    skipped: dict[str, int] = field(default_factory=dict)  # by reason
    notes: dict[str, int] = field(default_factory=dict)
    needed_length: int = 0  # the max_length at which no row would be skipped for its length
    formats: list[str] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)  # each used column's role
    unused_columns: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # the first few malformed rows
    unmet: dict[str, str] = field(default_factory=dict)  # for each setting that matched no row, the message to give
    content: str = ""  # a hash of the usable rows, wherever they are stored

    @property
    def rows_skipped(self) -> int:
        return sum(self.skipped.values())

    @property
    def rows_read(self) -> int:
        return self.rows_used + self.rows_skipped

    def counts(self) -> dict[str, Any]:
        totals = {"rows_read": self.rows_read, "rows_used": self.rows_used, "rows_skipped": self.rows_skipped}
        return totals | {"skipped_by_reason": self.skipped, "row_notes": self.notes}

    def lines(self) -> list[str]:
        lines = [f"{self.source}: {self.rows_read} rows read, {self.rows_used} used, {self.rows_skipped} skipped"]
        lines += [f"  {count} skipped: {reason}" for reason, count in self.skipped.items()]
        if self.needed_length:
            lines.append(f"  data.max_length={self.needed_length} would keep every row that was too long")
        lines += [f"  {count} {note}" for note, count in self.notes.items()]
        if self.unused_columns:
            lines.append(f"  unused columns: {', '.join(self.unused_columns)}")
        if self.rows_skipped > self.rows_used:
            lines.append(f"  WARNING: most of the rows ({self.rows_skipped / self.rows_read:.0%}) are left out")
        return lines


def total_counts(reports: list[Report]) -> dict[str, Any]:
    """Add up the counts of several sources."""
    total = Report(
        "",
        rows_used=sum(report.rows_used for report in reports),
        skipped=dict(sum((Counter(report.skipped) for report in reports), Counter())),
        notes=dict(sum((Counter(report.notes) for report in reports), Counter())),
    )
    return total.counts()
