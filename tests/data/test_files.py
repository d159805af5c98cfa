"""Files as people save them give the clean file's rows, or a message that names the cause."""

import csv
import errno
import gzip
import io
import json
import tracemalloc
from pathlib import Path
from unittest.mock import patch

import datasets
import openpyxl
import pytest

from forktune.data import limits
from forktune.data.errors import InputError
from forktune.data.formats.options import ReadOptions
from forktune.data.prepared import prepare
from forktune.data.sources import opening
from forktune.data.sources.files import zstd
from forktune.data.sources.opening import open_source
from tests.support import answer_ids, picture, prepared, renderer_for, write_jsonl, write_text

ROWS = [
    {"prompt": 'Say "hi", then; stop\nnow', "chosen": "None", "rejected": "N/A"},
    {"prompt": "Café 漢?", "chosen": "007", "rejected": "2024-01-01"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator=",", header=tuple(ROWS[0])):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue()


TEXT_FILES = {
    "clean.jsonl": JSONL,
    "bom crlf.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n"),
    "blank rows.jsonl": "\n" + JSONL.replace("\n", "\n \n").rstrip(),
    "my data [v2] (final)/PAIRS.JSONL": JSONL,
    "mixed extras.jsonl": "".join(
        json.dumps(row | {"id": extra}) + "\n" for row, extra in zip(ROWS, (1, {"a": []}), strict=True)
    ),
    "array.json": json.dumps(ROWS, indent=2),
    "lines.json": JSONL,
    "clean.csv": table(),
    "bom crlf.csv": "\ufeff" + table().replace("\n", "\r\n"),
    "semicolons.csv": table(";"),
    "tabs.tsv": table("\t"),
    "headers.csv": table(header=(" Prompt", "CHOSEN ", "Rejected")),
    "spaced.csv": 'prompt, chosen, rejected\n"Say ""hi"", then; stop\nnow", None, "N/A"\nCafé 漢?, 007, 2024-01-01',
    "title.csv": "Our pairs, May\n\n" + table() + ",,\n\n",
}


@pytest.fixture
def renderer(tiny):
    return renderer_for(tiny("llama"))


def assert_clean(renderer, path):
    found = [[renderer.text(ids) for ids in (row.prompt_ids, *answer_ids(row))] for row in prepared(renderer, path)]
    assert found == [[row["prompt"] + "\n", row["chosen"], row["rejected"]] for row in ROWS]


@pytest.mark.parametrize("name", TEXT_FILES)
def test_text_files(renderer, name):
    assert_clean(renderer, write_text(name, TEXT_FILES[name]))


def test_gzip_parquet_shards_and_saved_datasets(renderer):
    Path("rows.jsonl.gz").write_bytes(gzip.compress(JSONL.encode()))
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.to_parquet("plain.parquet")
    Path("plain.parquet").rename("rows [1].parquet")
    dataset.save_to_disk("saved")
    datasets.DatasetDict(train=dataset, test=dataset.select([0])).save_to_disk("splits")
    for number, row in enumerate(ROWS):
        write_jsonl(f"shards [a]/part-{number}.jsonl", [row])
    for path in ("rows.jsonl.gz", "rows [1].parquet", "saved", "splits", "shards [a]"):
        assert_clean(renderer, path)


def test_a_hub_id_goes_to_datasets_with_its_split_named_if_unclear(renderer, monkeypatch):
    splits = {"org/one": ["train", "test"], "org/two": ["train_prefs", "test_prefs"]}
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda path, name, split: dict.fromkeys(splits[path], datasets.Dataset.from_list(ROWS)),
    )
    assert_clean(renderer, "org/one")
    with pytest.raises(InputError, match="has the splits train_prefs, test_prefs"):
        prepared(renderer, "org/two")


def test_media_paths_are_relative_to_the_file_and_may_use_backslashes(tiny):
    renderer = renderer_for(tiny("llava"))
    Path("set/my img").mkdir(parents=True)
    target = Path(picture(0)).rename("set/my img/a [1].png").absolute()
    rows = [ROWS[0] | {"image": "my img\\a [1].png"}]
    for found in (
        prepared(renderer, write_jsonl("set/a.jsonl", rows)),
        prepared(renderer, write_jsonl("b.jsonl", rows), media_root="set"),
    ):
        assert found[0].example.media["image"][0].path == str(target)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", table().encode("utf-16"), "not UTF-8 text"),
        ("a.csv", "prompt,chosen,rejected\nCafé,a,b\n".encode("cp1252"), "not UTF-8 text"),
        ("a.csv", b"prompt,chosen,rejected\na,b,c\nOh, no,b,c\n", "a.csv, line 3: 4 cells under 3 column names"),
        ("a.csv", b'prompt,chosen,rejected\n"a,b,c\nd,e,f\n', "line 2: broken quoting"),
        ("a.csv", b"prompt,chosen,Chosen\na,b,c\n", 'two columns are named "chosen"'),
        ("a.jsonl", JSONL.encode() + b'{"prompt": \n', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", b'\n{"prompt": "a", "chosen": null, "rejected": "b"}', 'a.jsonl, line 2: "chosen" is null'),
        ("a.jsonl", b'{"prompt": "a", "chosen": "a", "chosen": "b"}', '"chosen" appears twice'),
        ("a.jsonl", b'{"prompt": " ", "chosen": "a", "rejected": "b"}', "the prompt is empty"),
        ("a.jsonl", b'{"prompt": ' + b"[" * 40 + b"]" * 40 + b"}", "nested more than 32 levels"),
        ("a.jsonl", b"[" * 100_000, "nested more than 32 levels"),
        ("a.jsonl", b"", "No usable row is left"),
        ("a.json", json.dumps(ROWS).encode()[:-20], "does not end with ]"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "Check that the file is whole"),
        ("a.parquet", b"PAR1", "cannot be read as Parquet"),
        ("a.xlsx", b"PK", "cannot be read as a workbook"),
        ("a.jsonl.zst", zstd.compress(JSONL.encode())[:-9], "Check that the file is whole"),
        ("a.pdf", b"Hi", "this kind of file is not read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_files(renderer, name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        prepared(renderer, name)


def test_a_folder_with_several_splits_is_not_mixed(renderer):
    write_jsonl("set/train.jsonl", ROWS)
    write_jsonl("set/test.jsonl", ROWS)
    with pytest.raises(InputError, match="holds the splits train, test"):
        prepared(renderer, "set")


@pytest.mark.parametrize("name", ["test1", "testset", "holdout", "Held-out 2", "evaluation", "train_val"])
def test_a_file_named_as_held_out_is_not_trained_on(name):
    for file in ("train", name):
        write_jsonl(f"set/{file}.jsonl", ROWS)
    with pytest.raises(InputError, match="is named like held-out data"):
        open_source("set", split="train" if name == "train_val" else None, use="train")


def test_a_huge_row_is_refused(renderer):
    with pytest.raises(InputError, match="over the limit of 4,000,000"):
        prepared(renderer, [ROWS[0] | {"prompt": "a" * limits.TEXT_CHARACTERS}])


def test_zstd_of_several_frames_and_a_glob(renderer):
    Path("rows.jsonl.zst").write_bytes(b"".join(zstd.compress(line.encode()) for line in JSONL.splitlines(True)))
    assert_clean(renderer, "rows.jsonl.zst")
    for number, row in enumerate(ROWS):
        write_jsonl(f"set/{number}/part.jsonl", [row])
    write_jsonl("set/other.jsonl", ROWS)
    assert_clean(renderer, "set/**/part.jsonl")
    with pytest.raises(InputError, match=r"No file matches set/\*\.csv"):
        prepared(renderer, "set/*.csv")


def write_workbook(name, **sheets):
    workbook = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(name)  # with an empty first sheet
    return name


def test_a_workbook(renderer):
    cells = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]
    assert_clean(renderer, write_workbook("a.xlsx", Pairs=[["Our pairs"], [], *cells, [None, None]]))
    typed = write_workbook(
        "b.xlsx", Thumbs=[["prompt", "completion", "label"], ["3 + 4?", 7, True], ["?", 0.1 + 0.2, False]]
    )
    found = [
        (row.place, row.example.candidates[0].text, row.example.labels) for row in prepared(renderer, typed, "labelled")
    ]
    assert found == [("b.xlsx, row 2", "7", [True]), ("b.xlsx, row 3", "0.3", [False])]

    write_workbook("c.xlsx", Train=cells, Notes=[["Made in May"]])
    with pytest.raises(InputError, match=r"has the sheets Train, Notes\. Pick one: \{path: c\.xlsx, name: Train\}"):
        prepared(renderer, "c.xlsx")
    assert len(prepare(opening.open_source("c.xlsx", name="Train"), ReadOptions("pair"), renderer)) == 2


def test_a_folders_linked_and_compressed_shards_are_read_and_what_is_not_is_named(renderer, capsys):
    write_jsonl("elsewhere/1.jsonl", ROWS[1:])
    write_text("set/2.jsonl.bz2", "")
    write_text("set/README.md", "")
    write_workbook("set/notes.xlsx", Notes=[["Made in May"]])
    Path("set/0.jsonl.zst").write_bytes(zstd.compress(JSONL.splitlines()[0].encode()))
    Path("set/linked").symlink_to("../elsewhere")
    Path("set/loop").symlink_to(".")
    assert_clean(renderer, "set")
    assert "are not read as data: 2.jsonl.bz2, notes.xlsx." in capsys.readouterr().err
    Path("set/3.jsonl").symlink_to("/unmounted/3.jsonl")
    with pytest.raises(InputError, match=r"set/3\.jsonl is a link to /unmounted/3\.jsonl, which is not there"):
        prepared(renderer, "set")


@pytest.mark.parametrize("header", ["prompt,completion", "prompt,gold"])
def test_a_table_in_a_cell_is_not_taken_for_the_header(renderer, header):
    text = f'{header}\nHi,Ho\nA table?,"Here:\n| Question | Input | Output |\n|---|---|---|\nDone"\nBye,Bye\n'
    assert len(prepared(renderer, write_text("a.csv", text), "prompt")) == 3


def test_a_tsv_whose_quote_swallows_rows_is_refused_and_its_advice_works(renderer):
    text = 'prompt\tcompletion\nBegin\t"It was night\nq2\ta2\nHow tall?\t5 ft 11"\nq4\ta4\n'
    with pytest.raises(InputError, match=r"a\.tsv, line 2: a quote opens a cell here that runs over 3 lines"):
        prepared(renderer, write_text("a.tsv", text), "completion")
    mended = prepared(renderer, write_text("a.tsv", text.replace('"It was night', '"""It was night"')), "completion")
    assert [row.example.candidates[0].text for row in mended] == ['"It was night', "a2", '5 ft 11"', "a4"]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_named_jsonl_is_told_to_be_renamed(renderer, indent):
    with pytest.raises(InputError, match=r"a\.jsonl holds one JSON array.*Rename it to end in \.json"):
        prepared(renderer, write_text("a.jsonl", json.dumps(ROWS, indent=indent)), skip_bad=True)


def raw_rows(path):
    return opening.open_source(path).read({"prompt", "completion"})


@pytest.mark.parametrize("chunk", [1, 7, 2**20])
@pytest.mark.parametrize("indent", [None, 1])
def test_json_is_the_same_wherever_its_chunks_end(monkeypatch, chunk, indent):
    monkeypatch.setattr("forktune.data.sources.json_text._CHUNK_CHARACTERS", chunk)
    rows = [{"a": 'é😀\\"],' * n, "b": [True, None, -1.5e-10, float("-inf")] * (n % 3)} for n in range(40)]
    rows += [12345.678e90] * 9
    text = json.dumps(rows, indent=indent)
    assert [row.fields for row in raw_rows(write_text("a.json", text))] == rows
    broken = "nul".join(text.rsplit("null", 1))
    with pytest.raises(json.JSONDecodeError) as plain:
        json.loads(broken)
    with pytest.raises(InputError, match=rf"line {plain.value.lineno}: not valid .*column {plain.value.colno}\)"):
        list(raw_rows(write_text("a.json", broken)))


def test_rows_that_share_a_line_of_json_have_places_of_their_own():
    places = [row.place for row in raw_rows(write_text("a.json", "[{}, {}, {},\n{},\n\n{\n}]"))]
    assert places == [f"a.json, line {n}" for n in ("1, row 1", "1, row 2", "1, row 3", 2, 4)]
    with pytest.raises(InputError, match="line 2: the file goes on after its JSON array"):
        list(raw_rows(write_text("a.json", "[{}]\n[{}]")))


def test_a_json_array_streams(monkeypatch):
    monkeypatch.setattr("forktune.data.sources.json_text._CHUNK_CHARACTERS", 10_000)
    rows = raw_rows(write_text("a.json", json.dumps([{"prompt": "a" * 1000}] * 5000)))
    tracemalloc.start()
    count = sum(1 for _ in rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 5000 and peak < 500_000  # a tenth of the file


def test_a_row_of_a_json_array_has_the_limit_of_a_line(monkeypatch):
    monkeypatch.setattr(limits, "LINE_CHARACTERS", 1000)
    rows = raw_rows(write_text("a.json", json.dumps(["a" * 998, "b" * 1100], indent=0)))
    assert next(rows).fields == "a" * 998
    with pytest.raises(InputError, match="line 3: a row is longer than the limit of 1,000 characters"):
        next(rows)


def test_a_huge_cell_is_refused_by_its_line(monkeypatch):
    monkeypatch.setattr(limits, "CELL_CHARACTERS", 200_000)
    rows = raw_rows(write_text("a.csv", f"prompt,completion\nq,{'a' * 200_000}\nq,{'a' * 200_001}\n"))
    assert next(rows).fields == {"prompt": "q", "completion": "a" * 200_000}
    with pytest.raises(InputError, match=r"a\.csv, line 3: a cell is longer than the limit of 200,000 characters"):
        next(rows)


def test_too_many_open_files_is_not_blamed_on_the_file():
    rows = raw_rows(write_text("a.jsonl", JSONL))
    with (
        pytest.raises(InputError, match=r"Too many open files.* as one folder or glob, or raise `ulimit -n`"),
        patch("builtins.open", side_effect=OSError(errno.EMFILE, "Too many open files")),
    ):
        next(rows)
