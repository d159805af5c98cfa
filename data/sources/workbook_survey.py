"""A pass over a workbook's cells for what calamine, which reads their values, does not tell.

It gives an error cell, and a formula that was never calculated, as an empty one. And it allocates the whole rectangle
around a sheet's cells, so that one stray cell can take all the memory.
"""

import io
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO
from xml.etree import ElementTree

import xlrd

from forktune.data import limits
from forktune.data.errors import InputError

# What a damaged workbook raises.
ERRORS = (
    OSError, EOFError, LookupError, ValueError, zipfile.BadZipFile, zlib.error, ElementTree.ParseError, xlrd.XLRDError,
    xlrd.compdoc.CompDocError, struct.error, AssertionError, RuntimeError,
)  # fmt: skip
_AS_TEXT = "If it is meant as text, type an apostrophe before it, or write the data as CSV or JSONL."
_UNCALCULATED = "a formula without a saved value. Recalculate and save the workbook in a spreadsheet program."
_REFERENCE = re.compile(r"[A-Z]+")


@dataclass
class Survey:
    """Of one sheet. Rows and columns count from 1."""

    filled: int = 0
    lowest: tuple[int, int] = (0, 0)  # the row and column of a cell in the last row
    rightmost: tuple[int, int] = (0, 0)
    faults: dict[int, dict[int, str]] = field(default_factory=dict)  # by row and column

    def add(self, row: int, column: int, fault: str | None) -> None:
        self.filled += 1
        if row > self.lowest[0]:
            self.lowest = (row, column)
        if column > self.rightmost[1]:
            self.rightmost = (row, column)
        if fault is not None:
            self.faults.setdefault(row, {})[column] = f"cell {_cell_name(row, column)} holds {fault} {_AS_TEXT}"

    def check_area(self, place: str) -> None:
        area = self.lowest[0] * self.rightmost[1]
        if area > max(limits.SHEET_AREA, limits.SHEET_AREA_PER_FILLED_CELL * self.filled):
            outermost = " and ".join(dict.fromkeys(_cell_name(*cell) for cell in (self.lowest, self.rightmost)))
            raise InputError(
                f"{place}: its {self.filled:,} filled cells reach as far as {outermost}, and so span {area:,}, over "
                f"the limit of {limits.SHEET_AREA:,}. Delete the stray cells, which may hold only a space."
            )


def of_sheets(path: Path) -> dict[str, Survey]:
    if path.suffix.lower() == ".xls":
        return _xls_sheets(path)
    with zipfile.ZipFile(path) as archive:
        return _ods_sheets(archive) if path.suffix.lower() == ".ods" else _xlsx_sheets(archive)


def _xlsx_sheets(archive: zipfile.ZipFile) -> dict[str, Survey]:
    parts = {name.lower().replace("\\", "/"): name for name in archive.namelist()}  # as programs spell them
    workbook = ElementTree.fromstring(archive.read(parts["xl/workbook.xml"]))
    relations = ElementTree.fromstring(archive.read(parts["xl/_rels/workbook.xml.rels"]))
    targets = {relation.get("Id"): relation.attrib["Target"].lower() for relation in relations}
    # XlsxWriter, which pandas uses, saves 0 for each formula and asks to have them all calculated on opening.
    is_uncalculated = any(one.get("fullCalcOnLoad") in ("1", "true") for one in workbook.iterfind("{*}calcPr"))
    placeholders = ("", "0") if is_uncalculated else ("",)
    surveys = {}
    for sheet in workbook.iterfind("{*}sheets/{*}sheet"):
        target = targets[_attributes(sheet)["id"]].removeprefix("/").removeprefix("xl/")
        with archive.open(parts[f"xl/{target}"]) as xml:
            surveys[sheet.attrib["name"]] = _xlsx_sheet(xml, placeholders)
    return surveys


def _xlsx_sheet(xml: IO[bytes], placeholders: tuple[str, ...]) -> Survey:
    """A cell is as <c r="B2" t="e"><f>1/0</f><v>#DIV/0!</v></c>. One without `r` follows the one before it."""
    survey = Survey()
    row = 0
    for element in _elements(xml, "row"):
        row = int(element.get("r", row + 1))
        column = 0
        for cell in element:
            letters = _REFERENCE.match(cell.get("r", ""))
            column = _column_number(letters.group()) if letters else column + 1
            content = {_name(child.tag): child.text or "" for child in cell}
            saved = content.get("v", "")
            has_text = "is" in content or (cell.get("t") == "str" and "v" in content)  # a formula may give ""
            if cell.get("t") == "e":
                survey.add(row, column, _error(saved))
            elif "f" in content and saved in placeholders and not has_text:
                survey.add(row, column, _UNCALCULATED)
            elif saved or has_text:
                survey.add(row, column, None)
    return survey


def _ods_sheets(archive: zipfile.ZipFile) -> dict[str, Survey]:
    """Equal cells and rows are stored once, with a count. Such a block is surveyed by its first and last cell."""
    surveys = {}
    survey, row = Survey(), 1
    with archive.open("content.xml") as xml:
        for element in _elements(xml, "table-row", "table"):
            if _name(element.tag) == "table":  # it ends after its rows
                surveys[_attributes(element).get("name", "")] = survey
                survey, row = Survey(), 1
                continue
            rows = int(_attributes(element).get("number-rows-repeated", 1))
            column = 1
            for cell in element:
                attributes = _attributes(cell)
                columns = int(attributes.get("number-columns-repeated", 1))
                if "value-type" in attributes or "formula" in attributes:
                    for corner in dict.fromkeys([(row, column), (row + rows - 1, column + columns - 1)]):
                        survey.add(*corner, _ods_fault(cell))
                column += columns
            row += rows
    return surveys


def _ods_fault(cell: ElementTree.Element) -> str | None:
    types = [value for key, value in cell.items() if _name(key) == "value-type"]  # LibreOffice adds one of its own
    if "error" in types:
        return _error("".join(cell.itertext()))
    return None if types or len(cell) else _UNCALCULATED


def _xls_sheets(path: Path) -> dict[str, Survey]:
    surveys: dict[str, Survey] = {}
    with xlrd.open_workbook(path, logfile=io.StringIO(), ragged_rows=True, ignore_workbook_corruption=True) as workbook:
        for sheet in workbook.sheets():
            survey = surveys[sheet.name] = Survey()
            for row, cells in enumerate(sheet.get_rows(), 1):
                for column, cell in enumerate(cells, 1):
                    if cell.ctype == xlrd.XL_CELL_ERROR:
                        survey.add(row, column, _error(xlrd.error_text_from_code[cell.value]))
                    elif cell.ctype != xlrd.XL_CELL_EMPTY:
                        survey.add(row, column, None)
    return surveys


def _error(text: str) -> str:
    return f"the error {text.strip():.20}. Correct the cell."


def _elements(xml: IO[bytes], *names: str) -> Iterator[ElementTree.Element]:
    """Stream the elements with these names, each when it ends."""
    for _, element in ElementTree.iterparse(xml):
        if _name(element.tag) in names:
            yield element
            element.clear()


def _name(tag: str) -> str:
    """Drop the namespace, which differs between versions of a format."""
    return tag.rpartition("}")[2]


def _attributes(element: ElementTree.Element) -> dict[str, str]:
    return {_name(key): value for key, value in element.items()}


def _column_number(letters: str) -> int:
    number = 0
    for letter in letters:
        number = 26 * number + ord(letter) - ord("A") + 1
    return number


def _cell_name(row: int, column: int) -> str:
    letters = ""
    while column:
        column, letter = divmod(column - 1, 26)
        letters = chr(ord("A") + letter) + letters
    return f"{letters}{row}"
