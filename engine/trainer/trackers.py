"""Starting the trackers of `train.log_with`: with the config, and in the run that they had before."""

import contextlib
import json
import uuid
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from accelerate import Accelerator

from forktune.engine.config import Config, dump_config
from forktune.engine.config.loading import flattened
from forktune.engine.store.folder import RunFolder

_PROJECT: ContextVar[str | None] = ContextVar("project", default=None)


@contextlib.contextmanager
def in_project(name: str) -> Iterator[None]:
    """The runs that begin within this share one project, in which their curves can be laid together."""
    token = _PROJECT.set(name)
    try:
        yield
    finally:
        _PROJECT.reset(token)


def start(accelerator: Accelerator, folder: RunFolder, config: Config, logged_steps: int | None) -> None:
    """Only rank 0 calls this. `logged_steps` is None for a run that starts afresh, which gets new tracker runs."""
    first_step = 0 if logged_steps is None else logged_steps + 1
    earlier = folder.record.tracker_runs if first_step else {}
    runs = {name: earlier.get(name) or uuid.uuid4().hex[:12] for name in ("wandb", "trackio")}
    own_name = folder.path.name
    project = earlier.get("project") if first_step else _PROJECT.get()
    if project and "trackio" not in earlier:  # it knows a run only by its name
        runs["trackio"] = f"{own_name}-{runs['trackio']}"
    settings = {key: _scalar(value) for key, value in flattened(dump_config(config)).items()}
    options = {
        "tensorboard": {"purge_step": first_step},  # it forgets what it has from there on
        "wandb": {"id": runs["wandb"], "name": own_name, "resume": "allow"},
        "trackio": {"name": runs["trackio"], "resume": "allow", "config": settings},
        "mlflow": {"run_id": earlier.get("mlflow"), "run_name": own_name},
    }
    accelerator.init_trackers(project or own_name, init_kwargs=options)

    for tracker in accelerator.trackers:
        if tracker.name == "tensorboard":  # its hyperparameters would be a run of their own, without the metrics
            as_code = "".join(f"    {key}: {value!r}\n" for key, value in settings.items())
            tracker.log({"config": as_code}, step=first_step)
        elif tracker.name == "mlflow":
            runs["mlflow"] = tracker.tracker.info.run_id
            stored = tracker.tracker.data.params  # it refuses to change one, as a longer run would train.steps
            tracker.store_init_configuration({key: value for key, value in settings.items() if key not in stored})
        elif tracker.name == "wandb":
            tracker.store_init_configuration(settings)
    started = {name: runs[name] for name in config.train.log_with if name in runs}
    folder.update_record(tracker_runs=earlier | started | ({"project": project} if project else {}))


def _scalar(value: Any) -> Any:
    return value if isinstance(value, str | int | float) else json.dumps(value)
