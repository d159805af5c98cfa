"""Whether a folder holds this same run, and from which checkpoint it goes on."""

import itertools
import math
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

from forktune.data.cache import Dependencies
from forktune.data.errors import InputError
from forktune.engine.config import Config, dump_config, plugins
from forktune.engine.config.loading import flattened, is_under
from forktune.engine.distributed.process_group import Cluster
from forktune.engine.errors import AlreadyFinished
from forktune.engine.inputs.splits import Inputs, load_inputs
from forktune.engine.loading.models import ModelSet
from forktune.engine.store import checkpoints, divergence
from forktune.engine.store.checkpoints import Checkpoint
from forktune.engine.store.folder import HELD_OUT_DATA, PYTHON_REWARDS, STARTING_MODEL, TRAINING_DATA, RunFolder

_SHOWN_CHANGES = 10
# Keys that may differ on resuming. The model and the data may move, because they are compared by content.
_FREE_KEYS = (
    "output_dir", "model.name", "model.revision", "data.train", "data.eval", "data.media_root", "data.on_bad_row",
    "data.map", "data.ignore",
    "train.steps", "train.epochs", "train.micro_batch_tokens", "train.gradient_checkpointing", "train.layout",
    "train.shard", "train.save_every", "train.keep_checkpoints", "train.eval_every", "train.eval_samples",
    "train.patience", "train.compile", "train.encoder_cache_gb", "train.log_with",
    "rollout.compile", "rollout.server", "rollout.max_sampler_gap",
)  # fmt: skip

_STARTING_WEIGHTS = f"{STARTING_MODEL}'s weights"


@dataclass
class Progress:
    """The loop's part of a checkpoint."""

    step: int = 0
    train_seconds: float = 0.0
    eval_before: dict[str, float] = field(default_factory=dict)
    eval_after: dict[str, float] = field(default_factory=dict)
    # The step's own. It is saved before it is evaluated and logged, so the run may have ended before they were.
    metrics: dict[str, float] = field(default_factory=dict)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(**{part.name: state[part.name] for part in fields(cls) if part.name in state})


def check_same_config(folder: RunFolder, config: Config) -> None:
    if not folder.is_run:
        folder.check_nothing_is_overwritten()
        return
    if not folder.has_progress:
        return
    before = _binding_keys(folder, folder.config())
    now = _binding_keys(folder, config)
    if before["model.dtype"] == "auto":  # it depends on the device and on our version, so the user may have to name it
        before["model.dtype"] = now["model.dtype"]
    changes = [
        f"  {key} was {before.get(key)!r:.60}, and is now {now.get(key)!r:.60}\n"
        for key in before | now
        if before.get(key) != now.get(key)
    ]
    if changes:
        # A bundled recipe may have changed under the user, who then has no change to undo.
        own_config = shlex.quote(str(folder.path / "config.yaml"))
        difference = "with another config:\n" + "".join(changes[:_SHOWN_CHANGES])
        raise _refusal(folder, f"{difference}forktune train {own_config} goes on with the run's own. ")


def _binding_keys(folder: RunFolder, config: Config) -> dict[str, Any]:
    """Return the values that must stay the same for the run in the folder to go on, by their dotted keys."""
    tree = dump_config(config)
    lists = {name: tree.pop(name, []) for name in ("rewards", "eval_rewards")}
    rewards = {f"{name}.{number}": reward for name, listed in lists.items() for number, reward in enumerate(listed)}
    free = list(_FREE_KEYS)
    if _STARTING_WEIGHTS in folder.content():  # a model may move only if the run holds its digest
        free.append("model.reference")
        free += [f"{key}.{name}" for key, reward in config.all_rewards.items() for name in reward.movable_keys]
    if divergence.is_marked(folder):
        free.append("train.learning_rate")
    return {key: value for key, value in flattened(tree | rewards).items() if not is_under(key, free)}


def inputs_for(
    folder: RunFolder,
    config: Config,
    cluster: Cluster,
    train_data: Any,
    eval_data: Any,
    more_rewards: Sequence[Callable[..., Any]],
) -> tuple[Inputs, Dependencies]:
    """Load the inputs of a new run, or of the one in the folder, and return them with their digests."""
    inputs = load_inputs(config, train_data, eval_data, bool(more_rewards), folder if folder.has_progress else None)
    reading = inputs.reading
    content = {
        TRAINING_DATA: reading.content(inputs.train),
        HELD_OUT_DATA: None if inputs.held_out is None else reading.content(inputs.held_out),
        PYTHON_REWARDS: ", ".join(plugins.name_of(function) for function in more_rewards) or None,
    }
    if any(other != content for other in cluster.all_gather([content])):
        raise InputError(
            "The processes read different rows. Give each the same data, and a data.map that is not random."
        )
    dependencies = Dependencies(content)
    _check_same_content(folder, dependencies, reading.changed_data_advice())
    return inputs, dependencies


def checked_models(folder: RunFolder, models: ModelSet) -> Dependencies:
    """Return what the run depends on among its models, and refuse any that is not the one that it began with."""
    _check_same_content(folder, models.dependencies)
    start = models.policy.location
    if folder.has_progress and not start.has_fingerprint(folder.content()[STARTING_MODEL]):
        raise _refusal(folder, f"whose {_STARTING_WEIGHTS} had other content. ")
    return models.dependencies | Dependencies({STARTING_MODEL: start.fingerprint()} | models.commits)


def _check_same_content(folder: RunFolder, dependencies: Dependencies, advice: str = "") -> None:
    changed = dependencies.changed_since(folder.content()) if folder.has_progress else []
    if changed:
        raise _refusal(folder, f"whose {changed[0]} had other content. {advice}")


def early_end(folder: RunFolder, config: Config, steps: int) -> dict[str, Any] | None:
    """Return the summary's record of why the run ended early, unless this config asks it to go on from there."""
    end = folder.read("summary.json").get("ended_early")
    if end is None or folder.was_extended:
        return None
    if end["by"] == "on_step":
        return end if steps == end["planned_steps"] else None
    return end if (config.train.patience or math.inf) <= end["patience"] else None


def checkpoint_to_resume(folder: RunFolder, config: Config, cluster: Cluster, steps: int) -> Checkpoint | None:
    """Return the checkpoint from which a run of `steps` steps goes on, or None if it starts afresh."""
    path = folder.path
    finished_at = folder.read("summary.json").get("steps", 0)
    ended_early = early_end(folder, config, steps)
    if (finished_at == steps or ended_early) and folder.final.exists():
        limit = "train.patience" if ended_early and ended_early["by"] != "on_step" else "train.steps or train.epochs"
        raise AlreadyFinished(
            f"{path} holds this run, finished after {finished_at} steps. Raise {limit} to go on. {_afresh(folder)}"
        )
    saved = checkpoints.latest(folder.checkpoints, cluster, divergence.go_back_before(folder, config))
    reached = max(finished_at, saved.state["step"] if saved else 0)
    if reached > steps:
        raise InputError(f"{path} is at step {reached}, past the {steps} asked for. {_afresh(folder)}")
    if finished_at and not saved:
        raise InputError(f"{path} has no checkpoint to go on from. Start a new run with model.name={path}/final.")
    return saved


def _refusal(folder: RunFolder, difference: str) -> InputError:
    return InputError(f"{folder.path} holds a run {difference}Undo the change to resume it. {_afresh(folder)}")


def _afresh(folder: RunFolder) -> str:
    path = folder.path if folder.path.name not in ("", "..") else folder.path / "run"
    names = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    override = f"output_dir={next(name for name in names if not name.exists())}"
    return (
        f"To start afresh, choose a new output_dir: add {shlex.quote(override)} to the command, or in Python call "
        f"load_config(..., [{override!r}])."
    )
