"""The benchmark's plumbing and its baselines' results. Nothing here depends on a time."""

import json
from pathlib import Path

import pytest

from benchmarks.throughput.ours import VARIANTS, time_forktune
from benchmarks.throughput.workloads import Workload, write_rows
from tests import support


def test_taking_a_technique_out_does_not_change_the_result(tiny):
    workload, results = Workload("vision", "dpo", 5, 5, rows=4, batch_size=2), {}
    for variant in VARIANTS:
        (folder := Path(variant).absolute()).mkdir()
        time_forktune(workload, tiny("llava"), write_rows(workload, folder), folder, variant)
        last = support.Run(folder / "run-0").metrics[-1]
        results[variant] = [last["logps/chosen"], last["grad_norm"]]
    assert results == dict.fromkeys(VARIANTS, pytest.approx(results["forktune"], rel=1e-4))


def test_an_offline_preset_writes_its_table_against_the_padded_baseline():
    done = support.command("benchmarks.throughput", "--preset=tiny", "--runs=1", "--workloads=audio", "--out=out")
    assert done.returncode == 0, done.stderr
    trials = json.loads(next(Path("out").glob("*-tiny-torch-*.json")).read_text())["workloads"]["audio"]["trials"]
    (ours,), (padded,) = trials["forktune"], trials["padded-full-logits"]
    assert ours["tokens"] == padded["tokens"] and ours["flops"] < padded["flops"]
    assert "| audio |" in next(Path("out").glob("*.md")).read_text()
