"""Every row is accounted for before the first step."""

import itertools
import multiprocessing
import os
import shutil
import signal
import time
from pathlib import Path
from unittest.mock import patch

import datasets
import pytest
import transformers
from PIL import Image

from forktune.data import workers
from forktune.data.errors import InputError
from forktune.data.rendering.renderer import Renderer
from tests import support
from tests.support import (
    before_each_call,
    cached_bytes,
    close,
    counted,
    pairs,
    picture,
    prepared,
    read_jsonl,
    renderer_for,
    write_jsonl,
    write_text,
)


def test_the_first_ten_malformed_rows_are_shown_together(tiny):
    path = write_jsonl(
        "a.jsonl", [*pairs(count=1), *({"prompt": "a", "chosen": n / 2, "rejected": "b"} for n in range(12))]
    )
    with pytest.raises(InputError) as refusal:
        prepared(renderer_for(tiny("llama")), path)
    lines = str(refusal.value).splitlines()
    assert [line.partition(":")[0] for line in lines[:10]] == [f"a.jsonl, line {n}" for n in range(2, 12)]
    assert lines[10] == "... and 2 more." and "data.on_bad_row=skip" in lines[11]


def test_a_problem_that_every_row_has_is_not_repeated_ten_times(tiny):
    with pytest.raises(InputError) as refusal:
        prepared(renderer_for(tiny("llama")), [{"messages": [support.user("?"), support.bot("!")]}] * 12)
    assert str(refusal.value).count("set method=sft") == 3 and "... and 9 more." in str(refusal.value)


def test_a_run_counts_and_lists_what_it_leaves_out(train, capsys):
    rows = [
        {"prompt": "a", "chosen": "same", "rejected": "same"},
        {"prompt": "a", "chosen": "x" * 30 + "1", "rejected": "x" * 30 + "2"},
        {"prompt": "a" * 50, "chosen": "b", "rejected": "c"},
        {"prompt": "a", "chosen": None, "rejected": "c"},
        {"prompt": "a", "chosen": "b" * 30, "rejected": ""},
    ]
    run = train("llama", "data.max_length=20", "data.on_bad_row=skip", rows=rows)
    assert [run.summary[f"rows_{kind}"] for kind in ("read", "used", "skipped")] == [5, 1, 4]
    assert [(skip["place"][-6:], skip["reason"]) for skip in read_jsonl(run.path / "skipped.jsonl")] == [
        ("line 1", "the answers are equal"),
        ("line 2", "the answers are equal after cutting"),
        ("line 3", "the prompt leaves no room for an answer"),
        ("line 4", "malformed"),
    ]
    said = capsys.readouterr().err
    assert "WARNING: most of the rows (80%)" in said and "data.max_length=55 would keep" in said
    assert "1 have an empty answer" in said and "1 have an answer that was cut" in said


def test_media_tokens_are_never_cut(tiny):
    row = {"prompt": "a", "chosen": "b", "rejected": "c", "images": [picture(0)]}
    whole = prepared(renderer_for(tiny("llava")), [row])[0]
    with pytest.raises(InputError, match=f"max_length={len(whole.prompt_ids) + 2} would keep(.|\n)*No usable row"):
        prepared(renderer_for(tiny("llava"), max_length=10), [row])


def contents(rows):
    """Where in its file an image lies depends on how far the reader was ahead of the workers."""
    examples = [row.example.with_each_file(lambda file: file._replace(offset=None)) for row in rows]
    return [row.to_json() | {"example": example} for row, example in zip(rows, examples, strict=True)]


def test_a_second_reading_comes_from_the_cache_until_that_is_damaged(tiny, capsys):
    renderer, path = renderer_for(tiny("llama")), write_jsonl("a.jsonl", pairs())
    first = prepared(renderer, path)
    expected = contents(first)
    with patch.object(Renderer, "row", side_effect=AssertionError):
        assert contents(prepared(renderer, path)) == expected
    next(Path(".cache/rows").glob("*/*")).write_text("{}")
    assert contents(prepared(renderer, path)) == expected and "damaged" in capsys.readouterr().err


@pytest.fixture
def on_workers(monkeypatch):
    monkeypatch.setattr(workers, "_SECONDS_ALONE", 0)
    monkeypatch.setattr(workers, "_ROWS_A_CHUNK", 1)
    monkeypatch.setattr(workers, "_worker_count", lambda: 2)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_workers_give_the_rows_and_the_report_of_one_process(tiny, request):
    rows = pairs("llava", 24)
    rows[3]["images"] = [Path(rows[3]["images"][0]).read_bytes()]
    rows[5]["rejected"] = rows[5]["chosen"]
    rows[7]["images"] = [write_text("broken.png", "no picture")]
    rows[9] |= {"chosen": "", "grader": lambda: "which pickle cannot send"}
    renderer = renderer_for(tiny("llava"))
    alone = prepared(renderer, rows, skip_bad=True, keep_columns=True)
    shutil.rmtree(".cache")
    request.getfixturevalue("on_workers")
    with counted(Renderer, "row") as here:
        spread = prepared(renderer, rows, skip_bad=True, keep_columns=True)
    assert here.call_count == 1 and (len(spread), spread.report.notes) == (22, {"have an empty answer": 1})
    assert contents(spread) == contents(alone) and list(spread.skipped()) == list(alone.skipped())
    assert spread.report == alone.report and (spread.index == alone.index).all()


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_workers_take_only_a_few_rows_ahead_and_a_killed_one_is_reported(on_workers):
    numbers = itertools.count()
    results = workers.map_on_all_cores(lambda number: os._exit(1) if number == 100 else -number, numbers)
    assert list(itertools.islice(results, 50)) == [-number for number in range(50)] and next(numbers) < 70
    with pytest.raises(ChildProcessError, match="fewer cores"):
        list(results)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_killed_preparation_leaves_no_files_and_no_workers(tiny, on_workers):
    renderer, path = renderer_for(tiny("llama")), write_jsonl("a.jsonl", pairs(count=40))

    def prepare_until_killed():
        with patch("forktune.data.row_file.RowFileWriter.add_row") as add_row:
            add_row.side_effect = lambda *row: add_row.call_count == 20 and os.kill(os.getpid(), signal.SIGKILL)
            prepared(renderer, path)

    reading_end, writing_end = multiprocessing.Pipe(duplex=False)  # open for as long as any of the processes lives
    process = multiprocessing.get_context("fork").Process(target=prepare_until_killed)
    process.start()
    writing_end.close()
    assert reading_end.poll(60)
    process.join()
    assert process.exitcode == -signal.SIGKILL and cached_bytes() == 0
    assert len(prepared(renderer, path)) == 40


def test_skipped_malformed_rows_are_cached_until_a_missing_picture_appears(tiny):
    renderer = renderer_for(tiny("llava"))
    path = write_jsonl("a.jsonl", [*pairs("llava", 2), {"prompt": "a"}, pairs()[0] | {"image": "99.png"}])
    assert len(prepared(renderer, path, skip_bad=True)) == 2
    with patch.object(Renderer, "row", side_effect=AssertionError):
        assert prepared(renderer, path, skip_bad=True).report.skipped == {"malformed": 2}
    picture(99)
    assert len(prepared(renderer, path, skip_bad=True)) == 3


def test_checking_a_row_leaves_the_processors_own_filter_for_training(tiny):
    renderer, rows = renderer_for(tiny("llava")), pairs("llava", 1)
    (fork,) = renderer.forks(prepared(renderer, rows)[0])
    plain = transformers.AutoProcessor.from_pretrained(tiny("llava")).image_processor
    assert plain.resample != Image.Resampling.NEAREST
    close(fork.media["pixel_values"], plain(Image.open(rows[0]["images"][0]), return_tensors="pt").pixel_values, 0)


def prompts(rows):
    return [row.example.prompt_text for row in rows]


def with_prompt_from_a_file(row):
    return {"prompt": Path("prompt.txt").read_text()}


def test_a_dataset_whose_map_read_other_data_gives_its_new_rows(tiny):
    table, fingerprints = datasets.Dataset.from_list(pairs(count=2)), set()
    for text in ("old", "new"):
        write_text("prompt.txt", text)
        mapped = table.map(with_prompt_from_a_file)
        fingerprints.add(mapped._fingerprint)
        assert prompts(prepared(renderer_for(tiny("llama")), mapped)) == [text, text]
    assert len(fingerprints) == 1  # so `datasets` itself sees no difference


@pytest.mark.parametrize("name", ["a.parquet", "saved"])
def test_a_table_that_is_replaced_with_the_same_date_gives_its_new_rows(tiny, name):
    for text in ("old", "new"):
        table = datasets.Dataset.from_list([pairs()[0] | {"prompt": text}])
        table._fingerprint = "the same"
        table.to_parquet(name) if name.endswith(".parquet") else table.save_to_disk(name)
        for path in (Path(name), *Path(name).glob("*")):
            os.utime(path, (1e9, 1e9))
        assert prompts(prepared(renderer_for(tiny("llama")), name)) == [text]


def test_a_file_that_changes_while_it_is_read_is_not_cached_under_its_old_content(tiny, monkeypatch):
    path = write_jsonl("a.jsonl", pairs())
    before_each_call(monkeypatch, "forktune.data.sources.opening._file_rows", lambda: write_jsonl(path, pairs()[1:]))
    with pytest.raises(InputError, match=r"a\.jsonl changed while it was in use"):
        prepared(renderer_for(tiny("llama")), path)
    assert cached_bytes() == 0


def test_another_tools_state_json_among_shards_is_passed_over(tiny, capsys):
    write_jsonl("shards/0.jsonl", pairs(count=3))
    write_text("shards/state.json", '{"last_shard": 0}')
    assert len(prepared(renderer_for(tiny("llama")), "shards")) == 3
    assert "not read as data: state.json" in capsys.readouterr().err


def test_inline_media_that_are_damaged_at_the_same_size_stop_their_reader_and_are_prepared_again_once(tiny, capsys):
    content, renderer = Path(picture(0)).read_bytes(), renderer_for(tiny("llava"))
    source = [pair | {"image": content} for pair in pairs(count=2)]
    rows = prepared(renderer, source)
    (file,) = Path(".cache/rows").glob("*/*")
    assert file.read_bytes().count(content) == 1  # the two rows share it
    time.sleep(0.02)  # the file system's clock is coarse
    file.write_bytes(file.read_bytes().replace(content, content[::-1]))
    with pytest.raises(InputError, match="damaged while in use"):
        rows[0]
    with counted(Renderer, "row") as checked:
        for _ in range(2):
            again = prepared(renderer, source)
            assert [row.example.media["image"][0].content for row in again] == [content, content]
    assert checked.call_count == 2 and capsys.readouterr().err.count("damaged") == 1


def test_links_to_one_file_each_get_the_pictures_beside_them(tiny, monkeypatch):
    renderer, shared = (
        renderer_for(tiny("llava")),
        Path(write_jsonl("a.jsonl", [pairs()[0] | {"image": "0.png"}])).absolute(),
    )
    for name in ("one", "other"):
        (shared.parent / name).mkdir()
        monkeypatch.chdir(shared.parent / name)
        Path("train.jsonl").symlink_to(shared)
        path = picture(0)
        assert prepared(renderer, "train.jsonl")[0].example.media["image"][0].path == path


def test_rows_are_prepared_although_the_caches_disk_is_full(tiny, capsys):
    with patch("forktune.data.cache.Cache.scratch_file", lambda cache: Path("/dev/full").open("wb", buffering=0)):
        assert len(prepared(renderer_for(tiny("llama")), pairs())) == 8
    assert "The cache's disk is full" in capsys.readouterr().err
