"""Runs that a released version stored still open. tests/stored/README.md describes them."""

import shutil

import pytest
from safetensors.torch import load_file

from forktune import load_config, run
from forktune.engine.cli import main as forktune
from tests.support import ROOT, Run, close, read_jsonl


def assert_same_metrics(found, stored):
    for new, old in zip(found, stored, strict=True):
        assert {key: new[key] for key in old} == pytest.approx(old, rel=1e-3, abs=1e-4)


def test_a_run_stored_in_format_1_resumes():
    shutil.copytree(ROOT / "tests/stored/format-1", ".", dirs_exist_ok=True)
    run(load_config("run/config.yaml", ["train.steps=4"]))
    assert_same_metrics(Run("run").metrics, read_jsonl("metrics-of-four-steps.jsonl"))


@pytest.mark.parametrize("method", ["dpo", "mdpo", "ppo", "grpo"])
def test_a_run_of_the_first_release_goes_on_to_the_weights_that_it_would_have_reached(method):
    shutil.copytree(ROOT / "tests/stored/format-1-methods", ".", dirs_exist_ok=True)
    run(load_config(f"{method}/config.yaml"))
    close(Run(method).weights, load_file(f"expected/{method}/weights.safetensors"), 1e-5)
    assert_same_metrics(Run(method).metrics, read_jsonl(f"expected/{method}/metrics.jsonl"))
    assert forktune(["evaluate", method]) == forktune(["export", method, "out"]) == 0
