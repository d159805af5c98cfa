"""The cache is only ever a speed-up, and it stays within its size."""

import errno
import multiprocessing
import os
import resource
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from forktune.data.cache import Cache, Dependencies, Table, file_digest
from forktune.data.errors import InputError
from forktune.data.storage import stream_digest
from forktune.engine.distributed.score_cache import ScoreCache
from tests.support import cached_bytes, counted, write_text

BLOCK = 4096


def values(cache, key):
    return list(cache.values(key))


def test_a_result_is_found_only_under_all_that_it_depends_on():
    dependencies = Dependencies({"weights": "a"}).computed_with(dtype="float32")
    Cache("scores", dependencies).add("key", b"result")
    assert values(Cache("scores", dependencies), "key") == [b"result"]
    assert values(Cache("scores", dependencies), "other key") == []
    assert values(Cache("scores", dependencies | Dependencies({"weights": "b"})), "key") == []
    assert values(Cache("scores", dependencies.computed_with(dtype="bfloat16")), "key") == []
    with patch("forktune.data.cache.dependencies._software", return_value="another version"):
        assert values(Cache("scores", dependencies), "key") == []


def test_resuming_looks_at_content_and_not_at_how_it_is_computed():
    now = Dependencies({"weights": "b", "vocabulary": "v", "new": "n"}, {"dtype": "bfloat16"}).owned_by("judge")
    assert now.changed_since({"judge's weights": "a", "judge's vocabulary": "v"}) == ["judge's weights"]


def test_damage_at_the_same_size_is_a_miss_and_is_mentioned_once(capsys):
    cache = Cache("scores")
    cache.add("key", b"first")
    cache.add("key", b"second").write_bytes(b"sEcond")
    assert values(cache, "key") == values(cache, "key") == [b"first"]
    assert capsys.readouterr().err.count("is damaged") == 1


def age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def test_all_kinds_share_one_limit_and_the_longest_unused_go_first(monkeypatch):
    monkeypatch.setenv("FORKTUNE_CACHE_GB", str(3.5 * (10_000 + BLOCK) / 1e9))
    for number, kind in enumerate(("rows", "scores", "towers")):
        age(Cache(kind).add("key", bytes([number]) * 10_000).parent, 300 - 100 * number)
    assert values(Cache("rows"), "key")  # so the scores are now the longest unused
    Cache("media").add("key", b"m" * 10_000)
    assert [kind for kind in ("rows", "scores", "towers", "media") if not values(Cache(kind), "key")] == ["scores"]


def test_a_job_does_not_evict_its_own_results_nor_others_in_vain(monkeypatch, capsys):
    monkeypatch.setenv("FORKTUNE_CACHE_GB", str(3.5 * (10_000 + BLOCK) / 1e9))
    age(Cache("scores").add("old", b"o" * 10_000).parent, 100)
    assert Cache("rows").add("larger than the limit", b"x" * 100_000) is None and values(Cache("scores"), "old")
    cache = Cache("towers")
    stored = [cache.add(number, b"t" * 10_000) is not None for number in range(5)]
    assert stored[:2] == [True, True] and stored[3:] == [False, False] and cached_bytes() <= 35_000
    assert "Raise $FORKTUNE_CACHE_GB" in capsys.readouterr().err


def test_only_the_caches_own_files_are_removed(monkeypatch):
    name = "0123456789abcdef" * 2
    left = [f"scores/{name}/a.log", f"rows/{name}.lock"]
    mine = ["notes.txt", f"media/{name}.jpg", "rows/mine/a.jsonl"]
    for file in left + mine:
        path = Path(write_text(f".cache/{file}", "x" * 10_000))
        age(path, 100)
        age(path.parent, 100)
    monkeypatch.setenv("FORKTUNE_CACHE_GB", "1e-5")
    assert Cache("scores").add("key", b"new")
    assert [file for file in left + mine if Path(".cache", file).exists()] == mine


def test_a_limit_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv("FORKTUNE_CACHE_GB", "20GB")
    with pytest.raises(InputError, match=r"'20GB'\. Set it to a number"):
        Cache("rows")


def test_a_full_disk_loses_the_result_and_nothing_else(capsys):
    with patch("shutil.copyfileobj", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        assert Cache("scores").add("key", b"result") is None
    assert cached_bytes() == 0 and "cannot be written (No space" in capsys.readouterr().err


def write_read_and_delete(number):
    for turn in range(150):
        cache, key = Cache("towers"), turn % 5
        cache.add(key, bytes([key, number]) * 3000)
        assert all(value == bytes([key, value[1]]) * 3000 for value in cache.values(key))
        if turn % 20 == number:
            shutil.rmtree(".cache", ignore_errors=True)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_jobs_that_write_evict_and_delete_at_once_see_only_whole_results(monkeypatch):
    monkeypatch.setenv("FORKTUNE_CACHE_GB", "1e-4")
    jobs = [multiprocessing.get_context("fork").Process(target=write_read_and_delete, args=(n,)) for n in range(3)]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    assert [job.exitcode for job in jobs] == [0, 0, 0]


def test_a_large_files_digest_is_remembered_until_it_is_written_to(monkeypatch):
    monkeypatch.setattr("forktune.data.cache.store._REMEMBER_DIGESTS_FROM_BYTES", 100)
    path = Path(write_text("weights", "a" * 1000))
    first = file_digest(path)
    assert first == "41edece42d63e8d9bf515a9ba6932e1c" and cached_bytes() == 32  # the start of its SHA-256
    date = path.stat().st_mtime_ns
    time.sleep(0.02)  # the file system's clock is coarse
    path.write_text("b" * 1000)
    os.utime(path, ns=(date, date))
    assert file_digest(path) != first


MODEL = Dependencies({"weights": "a"})


def test_scores_are_read_only_when_asked_for():
    ScoreCache(MODEL).add({f"row {n}": [n / 3] for n in range(3000)})
    with counted(Path, "read_bytes") as reads:
        scores = ScoreCache(MODEL).values
        assert scores["row 7"] == scores["row 7"] == [7 / 3] and "row 3000" not in scores
    assert sum(call.args[0].stat().st_size for call in reads.call_args_list) < cached_bytes() / 100
    assert "row 7" not in ScoreCache(Dependencies({"weights": "b"})).values


def test_a_score_never_changes_once_it_is_given():
    first, second = ScoreCache(MODEL), ScoreCache(MODEL)
    assert "row" not in second.values
    first.add({"row": [1.0]})
    assert "row" not in second.values
    second.add({"row": [2.0]})
    assert ScoreCache(MODEL).values["row"] == [1.0]
    shutil.rmtree(".cache")
    first.add({"row": [3.0]})
    assert (first.values["row"], second.values["row"]) == ([1.0], [2.0])


def test_no_rank_finds_anothers_scores_before_the_step_is_gathered():
    def all_gather(own):
        assert "mine" not in ScoreCache(MODEL).values
        return [{"theirs": [2.0]}, *own]

    scores = ScoreCache(MODEL)
    scores.add_on_all_ranks({"mine": [1.0]}, SimpleNamespace(all_gather=all_gather))
    assert dict(scores.values) == {"mine": [1.0], "theirs": [2.0]} and ScoreCache(MODEL).values["mine"] == [1.0]


def test_damage_to_any_byte_of_a_table_is_a_miss_that_can_be_mended():
    table = Table("scores", MODEL)
    table.put({"row": [1.5]})
    (path,) = Path(".cache/scores").glob("*/*")
    whole = path.read_bytes()
    for at in range(1, len(whole) - 1):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            assert table.get("row") is None
            table.put({"row": [2.5]})
            assert table.get("row") == [2.5]


def put_numbers(job):
    Table("scores", MODEL).put({f"{job} {n}": [job, n] for n in range(1000)})


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_jobs_that_fill_one_table_lose_nothing():
    with multiprocessing.get_context("fork").Pool(3) as pool:
        pool.map(put_numbers, range(3))
    table = Table("scores", MODEL)
    assert all(table.get(f"{job} {n}") == [job, n] for job in range(3) for n in range(1000))


def test_a_table_keeps_to_the_size_limit_and_is_spared_while_in_use(monkeypatch, capsys):
    monkeypatch.setenv("FORKTUNE_CACHE_GB", "1e-4")
    Table("scores", MODEL).put({str(n): [0.5] * 1000 for n in range(100)})
    assert 40_000 < cached_bytes() <= 100_000 and "cache is full" in capsys.readouterr().err
    (folder,) = Path(".cache/scores").iterdir()
    age(folder, 100)
    assert Table("scores", MODEL).get("0") and not Cache("rows").add("key", b"x" * 50_000)
    age(folder, 100)
    assert Cache("rows").add("key", b"x" * 50_000) and Table("scores", MODEL).get("0") is None


def test_more_results_can_be_open_than_the_soft_limit_on_files_allows():
    cache, limits = Cache("rows"), resource.getrlimit(resource.RLIMIT_NOFILE)
    cache.add("key", b"result")
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        files = [file for _ in range(300) for file in cache.files("key")]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [file.read() for file in files] == [b"result"] * 300


def test_a_large_file_is_hashed_once_for_all_who_ask_at_once(monkeypatch):
    monkeypatch.setattr("forktune.data.cache.store._REMEMBER_DIGESTS_FROM_BYTES", 100)
    path, reads = Path("weights"), []
    path.write_bytes(bytes(200))

    def slowly(file):
        if getattr(file, "name", None) == "weights":
            reads.append(time.sleep(0.2))
        return stream_digest(file)

    monkeypatch.setattr("forktune.data.cache.store.stream_digest", slowly)
    with ThreadPoolExecutor(4) as pool:
        assert (len(set(pool.map(file_digest, [path] * 4))), len(reads)) == (1, 1)
