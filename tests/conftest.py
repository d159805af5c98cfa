import functools
import gc
import os
from unittest.mock import patch

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
os.environ |= {"HF_DATASETS_DISABLE_PROGRESS_BARS": "1", "OMP_NUM_THREADS": "1", "COLUMNS": "200"}
# The tests' tolerances are for float32 on a CPU. tests/test_cuda.py starts processes that do see the devices.
os.environ.setdefault("FORKTUNE_TEST_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pytest

from forktune.engine import load_config, run
from tests import support
from tests.steps import take_steps
from tests.tiny import write


@pytest.fixture(autouse=True, scope="module")
def libraries_kept_from_the_collector():
    """Every run collects garbage. Walking all that torch and transformers hold is a large part of a tiny run."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def short_held_out_answers():
    """A random model never stops, so answering for the report would be a quarter of a tiny run."""
    with patch("forktune.engine.methods.offline._SAMPLE_TOKENS", 6):
        yield


@pytest.fixture(autouse=True)
def own_folder_and_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FORKTUNE_CACHE", str(tmp_path / ".cache"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / ".state"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", str(tmp_path / ".datasets"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Return a function from a family's name to its checkpoint's folder."""

    @functools.cache
    def folder(name):
        write(name, path := tmp_path_factory.mktemp(name))
        return str(path)

    return folder


@pytest.fixture
def configure(tiny):
    """Return a function that writes a family's data and a config for it, and returns the config's file."""
    return support.config_writer(tiny)


@pytest.fixture
def train(configure):
    """Return a function that trains a family's tiny model with overrides, and returns the run."""

    def trained(family="llama", *overrides, rows=None, **more):
        config = load_config(configure(family, rows), overrides)
        run(config, **more)
        return support.Run(config.output_dir)

    return trained


@pytest.fixture
def steps(tiny):
    """As `train`, where a test needs only the metrics, samples and weights. The model is loaded once for all tests."""
    config_file = support.config_writer(tiny, "steps")

    def stepped(family="llama", *overrides, rows=None, rewards=(), **episodes):
        return take_steps(load_config(config_file(family, rows), overrides), rewards, **episodes)

    return stepped


def pytest_collection_modifyitems(items):
    """The quick subset leaves out each test that runs a whole command."""
    for item in items:
        if "configure" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def failed_checks():
    """The reason of each start-up check that has failed in this test."""
    with support.objections() as reasons:
        yield reasons
