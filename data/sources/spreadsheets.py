"""Rows from CSV and TSV text and from workbooks: finding the header, and naming each row's cells by it."""

import csv
import datetime
import errno
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import python_calamine

from forktune.data import limits
from forktune.data.column_names import normalise
from forktune.data.errors import BadRow, InputError, first_line, nearest
from forktune.data.log import log
from forktune.data.sources import workbook_survey

# A line's or a row's number, and the row there or what is wrong with it. Rows that share a line have "1, row 7".
Numbered = tuple[int | str, Any]

FAULTY_CELL = "#ERROR"  # in place of an error or an uncalculated formula, in a column that may be only metadata
_TITLE_LINES = 20
_HEADER_CHARACTERS = 100_000  # only so much of a line is searched for column names


def reading_advice(error: Exception) -> str:
    if getattr(error, "errno", None) == errno.EMFILE:
        return "Each source keeps a file open. Give files of one format as one folder or glob, or raise `ulimit -n`."
    return "Check that the file is whole."


def csv_rows(lines: Iterator[str], path: Path, known_columns: Collection[str]) -> Iterator[Numbered]:
    csv.field_size_limit(limits.CELL_CHARACTERS)
    head = list(itertools.islice(lines, _TITLE_LINES))
    if not any(map(str.strip, head)):
        return
    above, separator = _find_csv_header(head, known_columns)
    if "".join(head[:above]).strip():
        log.info(f"{path}: the header is on line {above + 1}; the lines above it are not data.")
    separators = head[above].count(separator)
    spaced = separators > 0 and head[above].count(f"{separator} ") == separators
    if spaced:
        log.info(f"{path}: the header has a space after each {separator!r}, so cells' leading spaces are not text.")
    reader = csv.reader(itertools.chain(head[above:], lines), delimiter=separator, strict=True, skipinitialspace=spaced)
    advice = f"Quote each cell that contains {separator!r}."
    number = above + 1
    try:
        header = _checked_header(next(reader), f"{path}, line {number}")
        number = above + reader.line_num + 1
        for cells in reader:
            if separator == "\t":
                _refuse_swallowed_rows(cells, separators, f"{path}, line {number}")
            if any(cell.strip() for cell in cells):
                yield number, _named_cells(header, cells, advice)
            number = above + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise InputError(
                f"{path}, line {number}: a cell is longer than the limit of {limits.CELL_CHARACTERS:,} characters. "
                "Close any open quote, and put large media in files of their own."
            ) from None
        raise InputError(
            f'{path}, line {number}: broken quoting ({error}). Close the quote, and write a quote in a cell as "".'
        ) from None


def _refuse_swallowed_rows(cells: list[str], tabs_in_a_row: int, place: str) -> None:
    """Some programs quote a TSV's cells and some never do, so a quote that begins a cell may be only text."""
    lines = [line for line in "\t".join(cells).split("\n") if line]
    if len(lines) > 1 and all(line.count("\t") == tabs_in_a_row for line in lines):
        raise InputError(
            f"{place}: a quote opens a cell here that runs over {len(lines)} lines, each of which looks like a row. "
            'If the quote is text, put the cell in quotes and double its own, as in """It was". Otherwise save the '
            "data as JSONL."
        )


def _find_csv_header(head: list[str], known_columns: Collection[str]) -> tuple[int, str]:
    """Return the index of the header's line, and its separator."""

    def cells(line: str, separator: str) -> list[str]:
        return next(csv.reader([line[:_HEADER_CHARACTERS]], delimiter=separator), [])

    def likeliest_separator(line: str) -> str:
        return max(",;\t|", key=lambda one: (_known_count(cells(line, one), known_columns), len(cells(line, one))))

    separators = [likeliest_separator(line) for line in head]
    rows = [cells(line, separator) if line.strip() else [] for line, separator in zip(head, separators, strict=True)]
    first = next((index for index, row in enumerate(rows) if _known_count(row, known_columns)), len(head))
    for index in range(first, len(head)):
        if sum(line.count('"') for line in head[first:index]) % 2:  # a line within a quoted cell is no header
            rows[index] = []
    index = _header_index(rows, known_columns)
    return index, separators[index]


def _header_index(rows: list[list[str]], known_columns: Collection[str]) -> int:
    """Take the first row that names two columns that we know, or else one, or else the first that is not blank."""
    return max(
        range(len(rows)), key=lambda index: (min(2, _known_count(rows[index], known_columns)), any(rows[index]), -index)
    )


def _known_count(cells: list[str], known_columns: Collection[str]) -> int:
    return len({normalise(cell) for cell in cells} & set(known_columns))


def _checked_header(header: list[str], place: str) -> list[str]:
    names = [normalise(name) for name in header if name.strip()]
    if len(set(names)) < len(names):
        raise InputError(f'{place}: two columns are named "{max(names, key=names.count)}". Rename one.')
    return header


def _named_cells(header: list[str], cells: list[str], advice: str) -> dict[str, str] | BadRow:
    # Spreadsheets add empty columns on the right, so count only up to the last one that has a name.
    named = max(index for index, name in enumerate(header) if name.strip() or index == 0) + 1
    if len(cells) < named or any(cell.strip() for cell in cells[named:]):
        return BadRow(f"{len(cells)} cells under {named} column names. {advice}")
    if _is_header(cells, header):
        return BadRow("the header is repeated here. Delete this line.")
    names = [name if name.strip() else f"column {position}" for position, name in enumerate(header[:named], 1)]
    return dict(zip(names, cells, strict=False))


def _is_header(cells: list[str], header: list[str]) -> bool:
    pairs = itertools.zip_longest(cells, header, fillvalue="")
    return all(normalise(cell[:_HEADER_CHARACTERS]) == normalise(name) for cell, name in pairs)


def read_workbook(path: Path, known_columns: Collection[str], sheet: str | None) -> Iterator[Numbered]:
    """Cells become text, as in a CSV file. A formula gives the value that was saved with it."""
    try:
        surveys = workbook_survey.of_sheets(path)
        sheet = _chosen_sheet(path, surveys, sheet)
        if sheet is None:
            return
        # Calamine lays out only the sheet that it is asked for, except of an OpenDocument file.
        for name in surveys if path.suffix.lower() == ".ods" else [sheet]:
            surveys[name].check_area(f"{path}, sheet {name}")
        with python_calamine.CalamineWorkbook.from_path(path) as workbook:
            grid = workbook.get_sheet_by_name(sheet)
    except InputError:
        raise
    except (python_calamine.CalamineError, *workbook_survey.ERRORS) as error:
        raise InputError(
            f"{path} cannot be read as a workbook ({first_line(error)}). {reading_advice(error)}"
        ) from None

    faults = surveys[sheet].faults
    margin = [""] * (grid.start[1] if grid.start else 0)  # calamine leaves out the empty columns on the left
    rows = (margin + [_as_text(cell) for cell in row] for row in grid.iter_rows())
    head = list(itertools.islice(rows, _TITLE_LINES)) or [[]]
    above = _header_index(head, known_columns)
    if any(map(any, head[:above])):
        log.info(f"{path}: the header is in row {above + 1}; the rows above it are not data.")
    if above + 1 in faults:
        raise InputError(f"{path}, row {above + 1}: {_first(faults[above + 1])}")
    header = _checked_header(head[above], f"{path}, row {above + 1}")
    other_columns = {column for column, name in enumerate(header, 1) if name and normalise(name) not in known_columns}
    number = above + 1
    for number, cells in enumerate(itertools.chain(head[above + 1 :], rows), above + 2):
        of_row = faults.get(number, {})
        fatal = {column: fault for column, fault in of_row.items() if column not in other_columns}
        cells = [FAULTY_CELL if column in of_row else cell for column, cell in enumerate(cells, 1)]
        if fatal:
            yield number, BadRow(_first(fatal))
        elif any(cell.strip() for cell in cells):
            yield number, _named_cells(header, cells, "Give each filled column a name.")
    # Calamine's rows may end before those that hold nothing but such cells.
    yield from ((later, BadRow(_first(of_row))) for later, of_row in faults.items() if later > number)


def _first(faults: dict[int, str]) -> str:
    return faults[min(faults)]


def _chosen_sheet(path: Path, surveys: dict[str, workbook_survey.Survey], sheet: str | None) -> str | None:
    """Return None if it is empty."""
    filled = [name for name, survey in surveys.items() if survey.filled]
    if sheet is not None and sheet not in surveys:
        raise InputError(f"{path} has no sheet {sheet}. {nearest(sheet, surveys)}")
    if sheet is None and len(filled) > 1:
        raise InputError(f"{path} has the sheets {', '.join(filled)}. Pick one: {{path: {path}, name: {filled[0]}}}.")
    return next((name for name in filled if sheet in (None, name)), None)


def _as_text(cell: Any) -> str:
    if isinstance(cell, bool):
        return str(cell).upper()  # as the sheet shows it
    if isinstance(cell, float):
        return f"{cell:.15g}"  # a sheet's own precision, so that 7 is not 7.0, nor 0.3 0.30000000000000004
    return cell.isoformat() if isinstance(cell, datetime.date | datetime.time) else str(cell)
