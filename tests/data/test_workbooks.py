"""A cell without a usable value makes its row malformed, and a stray cell cannot take the memory."""

import zipfile

import openpyxl
import pytest
import xlwt

from forktune.data.errors import BadRow, InputError
from forktune.data.sources.opening import open_source
from tests.support import prepared, renderer_for

HEADER = ["prompt", "completion"]
ERROR = "holds the error #N/A"
UNCALCULATED = "holds a formula without a saved value"


def answers(path, sheet=None):
    """Return each row's completion, or the first sentence of what is wrong, by its place."""
    return {
        place.rpartition(", ")[2]: str(row).split(".")[0] if isinstance(row, BadRow) else row["completion"]
        for place, row, *_ in open_source(path, sheet).read(HEADER)
    }


def write_xlsx(rows, far_cell=None):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    if far_cell:
        workbook.active[far_cell] = " "
    workbook.create_sheet("Empty")
    workbook.save("a.xlsx")
    return "a.xlsx"


def replace_xml(path, old, new):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    assert any(old in text for text in parts.values())
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in parts.items():
            archive.writestr(name, text.replace(old, new))


def test_errors_and_uncalculated_formulas_stop_the_run_by_row(tiny):
    path = write_xlsx([["=TODAY()"], HEADER, ["q", "=SUM(A1:A3)"], ["q", "#N/A"], ["q", "fine"], ["q", None], ["=A1"]])
    assert answers(path) == {
        "row 3": f"cell B3 {UNCALCULATED}",
        "row 4": f"cell B4 {ERROR}",
        "row 5": "fine",
        "row 6": "",
        "row 7": f"cell A7 {UNCALCULATED}",
    }
    with pytest.raises(InputError, match=rf"a\.xlsx, row 4: cell B4 {ERROR}"):
        prepared(renderer_for(tiny("llama")), path, "completion")
    with pytest.raises(InputError, match=rf"a\.xlsx, row 1: cell C1 {ERROR}"):
        answers(write_xlsx([[*HEADER, "#N/A"], ["q", "a", "b"]]))


@pytest.mark.parametrize(
    ("cell", "is_calculated", "expected"),
    [
        ("><f>X</f><v>7</v>", True, "7"),
        ("><f>X</f><v>0</v>", True, "0"),
        ("><f>X</f><v>0</v>", False, f"cell B2 {UNCALCULATED}"),  # as XlsxWriter saves every formula
        (' t="str"><f>X</f><v></v>', True, ""),
        (' t="e"><f>X</f><v>#N/A</v>', True, f"cell B2 {ERROR}"),
        (' t="inlineStr"><is><t>#N/A</t></is>', True, "#N/A"),  # typed after an apostrophe
    ],
)
def test_a_formula_gives_its_saved_value(cell, is_calculated, expected):
    path = write_xlsx([HEADER, ["q", "=X"]])
    replace_xml(path, "><f>X</f><v />", cell)
    if is_calculated:
        replace_xml(path, 'fullCalcOnLoad="1"', "")
    assert answers(path) == {"row 2": expected}


def test_a_table_need_not_begin_at_a1():
    (row,) = open_source(write_xlsx([[], [None, *HEADER], [None, "q", "a"]])).read(HEADER)
    assert (row.place, row.fields) == ("a.xlsx, row 3", {"column 1": "", "prompt": "q", "completion": "a"})


@pytest.mark.parametrize("cell", ["J1048576", "XFD1048576", "XFD400"])
def test_a_stray_cell_is_named(cell):
    path = write_xlsx([HEADER, ["q", "a"]], cell)
    with pytest.raises(InputError, match=f"sheet Sheet: its 5 filled cells reach as far as {cell}, "):
        answers(path)
    assert answers(path, "Empty") == {}
    assert answers(write_xlsx([HEADER, ["q", "a"]], "J1000")) == {"row 2": "a"}


def test_an_xls_workbooks_errors():
    workbook = xlwt.Workbook()
    sheet = workbook.add_sheet("Data")
    for row, column, text in [(0, 0, "prompt"), (0, 1, "completion"), (1, 0, "q"), (2, 0, "q"), (2, 1, "fine")]:
        sheet.write(row, column, text)
    sheet.row(1).set_cell_error(1, "#N/A!")
    workbook.save("a.xls")
    assert answers("a.xls") == {"row 2": f"cell B2 {ERROR}", "row 3": "fine"}


def write_ods(rows):
    spaces = " ".join(f'xmlns:{name}="urn:{name}"' for name in ("office", "table", "text", "calcext"))
    with zipfile.ZipFile("a.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        table = f'<table:table table:name="Data">{"".join(rows)}</table:table>'
        archive.writestr("content.xml", f"<office:document-content {spaces}>{table}</office:document-content>")
    return "a.ods"


def ods_row(*cells, repeated=1):
    return f'<table:table-row table:number-rows-repeated="{repeated}">{"".join(cells)}</table:table-row>'


def ods_text(text, more=""):
    return f'<table:table-cell office:value-type="string" {more}><text:p>{text}</text:p></table:table-cell>'


def test_an_opendocument_workbooks_errors_and_stray_cells():
    blank = '<table:table-cell table:number-columns-repeated="9"/>'
    rows = [
        ods_row(*map(ods_text, HEADER)),
        ods_row(ods_text("twice", 'table:number-columns-repeated="2"'), repeated=2),
        ods_row(ods_text("q"), ods_text("#N/A", 'office:string-value="" calcext:value-type="error"')),
        ods_row(ods_text("q"), '<table:table-cell table:formula="of:=1+1"/>'),
        ods_row(blank, repeated=1_000_000),
    ]
    expected = {"row 2": "twice", "row 3": "twice", "row 4": f"cell B4 {ERROR}", "row 5": f"cell B5 {UNCALCULATED}"}
    assert answers(write_ods(rows)) == expected
    with pytest.raises(InputError, match="reach as far as J1000006, "):
        answers(write_ods([*rows, ods_row(blank, ods_text("x"))]))


def test_an_error_in_a_column_that_is_not_read_does_no_harm(tiny):
    book = openpyxl.Workbook()
    for row in (["prompt", "completion", "checked by"], ["?", "a", "#N/A"]):
        book.active.append(row)
    book.save("a.xlsx")
    assert len(prepared(renderer_for(tiny("llama")), "a.xlsx", "completion")) == 1
