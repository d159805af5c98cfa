"""`python -m benchmarks.cuda` at the tiny size, and what it does about failures. Nothing here depends on a time."""

import subprocess
from pathlib import Path

import pytest
import torch

from benchmarks.cuda import agreement, kernels, part, speed
from benchmarks.cuda.__main__ import run_part
from forktune.data.log import log
from forktune.models.attention.paged_attention import PlainPages
from forktune.models.attention.tiled_attention import Schedule
from tests import support
from tests.simulated_cuda import simulated_cuda

pytestmark = pytest.mark.slow


def test_the_tiny_size_checks_and_measures_everything():
    done = support.command("benchmarks.cuda", "--sizes=tiny", "--out=out")
    assert done.returncode == 0, done.stdout + done.stderr
    results = support.read_json("out/results.json")
    differences = {(row["run"], row["dtype"]): row["largest difference"] for row in results["agreement"]}
    assert len(differences) == 17 and differences["dpo on text", "float32"] < differences["dpo on text", "bfloat16"]
    rows = {row["workload"]: row for row in results["speed"]}
    assert list(rows) == ["dialogue", "rollouts", "long-rollouts", "hybrid", "vision", "audio"]
    assert rows["rollouts"]["sampler"] == "continuous batching" and rows["rollouts"]["sampling alone, tokens/s"] > 0
    for row in results["speed"]:
        assert row["tokens/s"] > 0 and row["estimated GiB"] > 0 and row["attention"] == "flash"  # the CPU has one too
    assert "| tiny | rollouts |" in Path("out/results.md").read_text()


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({}, None),
        ({"figures": {"loss": 0.7, "grad_norm": 2.01}}, "The grad_norm is 2.01, and the CPU's 2."),
        ({"layout": "padded"}, "The shared layout failed its check."),
        ({"error": "CUDA error"}, "CUDA error"),
    ],
)
def test_a_device_that_disagrees_is_reported(change, error):
    on_cpu = {"device": "cpu", "layout": "shared", "figures": {"loss": 0.7, "grad_norm": 2.0}}
    (row,) = agreement.compared({"dpo, float32": on_cpu | change}, {"dpo, float32": on_cpu})
    assert row.get("error") == error


def test_kernels_that_miss_a_mask_are_reported(monkeypatch):
    def without_bias(pages, *arguments, sound=PlainPages.reading):
        reading = sound(pages, *arguments)
        return reading._replace(bias=reading.bias.clamp(min=0))

    monkeypatch.setattr(kernels, "_HEAD_SIZES", [8])
    monkeypatch.setattr(PlainPages, "reading", without_bias)
    monkeypatch.setattr(Schedule, "_bias", lambda *_: None)
    assert ["error" in job() for job in kernels.jobs().values()] == [True] * 6


def test_the_checks_of_the_kernels_pass_on_the_simulated_device(monkeypatch):
    monkeypatch.setattr(kernels, "_HEAD_SIZES", [8])
    monkeypatch.setattr(kernels, "default_device", lambda: torch.device("cuda"))
    with simulated_cuda() as device:
        assert not any("error" in job() for job in kernels.jobs().values())
    assert set(device.attention) == {"flash", "efficient", "flash decoding"}


def test_a_failure_is_written_and_the_next_process_goes_on_after_it(monkeypatch):
    def slower_way():
        log.warning("Using the padded layout.")
        return {"steps": 4}

    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(speed, "jobs", lambda folder: {"first": lambda: 1 / 0, "second": slower_way, "third": dict})
    with pytest.raises(ZeroDivisionError):
        part.main(Path(), Path(), "speed")
    part.main(Path(), Path(), "speed")
    assert "ZeroDivisionError" in support.read_json("first.json")["error"]
    assert support.read_json("second.json") == {"steps": 4, "warnings": "Using the padded layout."}
    assert support.read_json("third.json") == {}


def test_a_process_is_started_again_for_as_long_as_it_gets_further(monkeypatch):
    written = iter(["first", "second", "second"])

    def crash_after_one_job(command, **settings):
        support.write_text(f"{command[3]}/{next(written)}.json", '{"steps": 4}')
        return subprocess.CompletedProcess(command, -11)

    monkeypatch.setattr(subprocess, "run", crash_after_one_job)
    support.write_text("out/parts/speed/third.json", '{"steps": "of an earlier command"}')
    first, second, third = run_part(Path("out"), ["speed"], ["first", "second", "third"], 600).values()
    assert first == second == {"steps": 4} and "status -11" in third["error"]


@pytest.mark.parametrize("seconds", [0, 0.05])
def test_a_part_without_time_is_an_error_for_each_of_its_results(seconds):
    results = run_part(Path("out"), ["speed", "tiny", "text"], ["dialogue", "rollouts"], seconds)
    assert ["no time left" in result["error"] for result in results.values()] == [True, True]
