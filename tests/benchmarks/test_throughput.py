"""The benchmark's plumbing and its baselines' results. Nothing here depends on a time."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from benchmarks import lag
from benchmarks.throughput.ours import VARIANTS, Variant, time_forktune
from benchmarks.throughput.workloads import Workload, write_rows
from forktune.engine.distributed.updater import Updater
from forktune.models.options import Optimizations
from forktune.models.patches import fused_linear
from tests import support

pytestmark = pytest.mark.slow


def test_taking_a_technique_out_changes_the_work_but_not_the_result(tiny):
    workload = Workload("vision", "dpo", 5, 5, rows=4, batch_size=2)
    rows = support.read_jsonl(write_rows(workload, Path().absolute()))
    data = Path(support.write_jsonl("rows.jsonl", [row | {"system": "A prefix for every prompt."} for row in rows]))
    # oneDNN is off on most processors, so `no-onednn` alone would compare nothing there.
    variants = VARIANTS | {"onednn": Variant(optimizations=Optimizations(onednn=True))}
    results, flops, onednn_calls = {}, {}, {}
    for name, variant in variants.items():
        with patch.object(fused_linear, "onednn_product", wraps=fused_linear.onednn_product) as onednn:
            flops[name] = time_forktune(workload, tiny("llava"), data, Path(name), variant)["flops"]
        onednn_calls[name] = onednn.call_count
        last = support.Run(f"{name}/run-0").metrics[-1]
        results[name] = [last["logps/chosen"], last["grad_norm"]]
        shutil.rmtree(".cache")
    assert results == dict.fromkeys(variants, pytest.approx(results["forktune"], rel=1e-4))
    assert all(flops[name] > flops["forktune"] for name in ("no-stem", "padded", "no-tower-cache"))
    assert onednn_calls["onednn"] > onednn_calls["no-onednn"] == 0


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_trial_trains_in_the_dtype_that_it_reports(tiny, dtype):
    workload = Workload("text", "dpo", 5, 5, rows=2, dtype=dtype)
    with support.counted(Updater, "step") as steps:
        time_forktune(workload, tiny("llama"), write_rows(workload, Path()), Path(), VARIANTS["forktune"])
    assert steps.call_args.args[0].policy.scorer.dtype == getattr(torch, dtype)


def test_an_offline_preset_writes_its_table_against_the_padded_baseline():
    done = support.command("benchmarks.throughput", "--preset=tiny", "--runs=1", "--workloads=audio", "--out=out")
    assert done.returncode == 0, done.stderr
    trials = json.loads(next(Path("out").glob("*-tiny-torch-*.json")).read_text())["workloads"]["audio"]["trials"]
    (ours,), (padded,) = trials["forktune"], trials["padded-full-logits"]
    assert ours["tokens"] == padded["tokens"] and ours["flops"] < padded["flops"]
    assert "| audio |" in next(Path("out").glob("*.md")).read_text()


def test_the_lag_benchmark_runs(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["lag", "--preset", "tiny", "--steps", "1"])
    lag.main()
    assert "| update seconds | steps a minute | with a lag | speed-up |" in capsys.readouterr().out
