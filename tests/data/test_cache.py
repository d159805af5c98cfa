"""The cache is only ever a speed-up, and it stays within its size."""

import errno
import multiprocessing
import os
import shutil
import time
from pathlib import Path
from unittest.mock import patch

import pytest

from forktune.data.cache import Cache, Dependencies, file_digest
from forktune.data.errors import InputError
from tests.support import cached_bytes, write_text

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
