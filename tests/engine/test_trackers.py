"""Trackers get the config and the metrics, and a resumed run continues its tracker run.

Only TensorBoard is among the test requirements. The others run where they are installed, on local files.
"""

import json
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from forktune.engine.errors import RunFailure
from tests.support import at_update


def resumed(train, tracker):
    settings = ("llama", f"train.log_with=[{tracker}]", "loss.beta=0.25", "output_dir=out")
    train(*settings, "train.steps=2")
    run = train(*settings, "train.steps=3")
    return [(metrics["step"], pytest.approx(metrics["loss"])) for metrics in run.metrics]


def test_tensorboard(train):
    expected = resumed(train, "tensorboard")
    (folder,) = {path.parent for path in Path("out").rglob("events.out.*")}
    events = EventAccumulator(str(folder)).Reload()
    assert [(event.step, event.value) for event in events.Scalars("loss")] == expected
    config = events.Tensors("config/text_summary")[-1].tensor_proto.string_val[0].decode()
    assert "    loss.beta: 0.25\n" in config and "    train.steps: 3\n" in config


def test_trackers_are_asked_for_the_same_run_unless_its_steps_will_now_differ(train, monkeypatch):
    asked = []
    monkeypatch.setattr("forktune.engine.distributed.process_group.get_available_trackers", lambda: ["wandb"])
    monkeypatch.setattr("accelerate.accelerator.filter_trackers", lambda *args: [])
    monkeypatch.setattr("accelerate.Accelerator.init_trackers", lambda _, name, init_kwargs: asked.append(init_kwargs))
    settings = ("llama", "train.log_with=[wandb]", "train.save_every=1", "output_dir=out")
    train(*settings, "train.steps=1")
    at_update(monkeypatch, 2, lambda: float("nan"))
    with pytest.raises(RunFailure):
        train(*settings, "train.steps=3")
    train(*settings, "train.steps=3", "train.learning_rate=1e-3")
    first, second, third = (options["wandb"] for options in asked)
    assert first == second != third and first["resume"] == "allow"


def test_mlflow(train, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path('mlflow.db').absolute()}")
    mlflow = pytest.importorskip("mlflow")
    expected, client = resumed(train, "mlflow"), mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("out").experiment_id])
    assert [(point.step, point.value) for point in client.get_metric_history(run.info.run_id, "loss")] == expected
    assert run.data.params["loss.beta"] == "0.25"


def test_wandb(train, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    pytest.importorskip("wandb")
    resumed(train, "wandb")
    files = list(Path("wandb").glob("offline-run-*/*.wandb"))
    run_id = json.loads(Path("out/run.json").read_text())["tracker_runs"]["wandb"]
    assert {path.name for path in files} == {f"run-{run_id}.wandb"}
    assert all(b"loss.beta" in path.read_bytes() for path in files)


def test_trackio(train, monkeypatch):
    monkeypatch.setenv("TRACKIO_DIR", str(Path("trackio").absolute()))
    storage = pytest.importorskip("trackio.sqlite_storage").SQLiteStorage
    expected = resumed(train, "trackio")
    (name,) = storage.get_runs("out")
    assert [(log["step"], log["loss"]) for log in storage.get_logs("out", name) if "loss" in log] == expected
    assert storage.get_run_config("out", name)["loss.beta"] == 0.25
