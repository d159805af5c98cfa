"""Whether a folder holds this same run, and from which checkpoint it goes on."""

import itertools
import math
import shlex
from typing import Any

from forktune.data.cache import Dependencies
from forktune.data.cache.dependencies import Digests
from forktune.data.errors import InputError
from forktune.engine.config import Config, dump_config, schema
from forktune.engine.config.loading import flattened, is_under
from forktune.engine.config.schema import LEARNING_RATES
from forktune.engine.distributed.process_group import ProcessGroup
from forktune.engine.errors import AlreadyFinished
from forktune.engine.inputs.splits import Inputs
from forktune.engine.loading.user_code import UserCode
from forktune.engine.store import checkpoints, divergence
from forktune.engine.store.checkpoints import Checkpoint
from forktune.engine.store.folder import (
    HELD_OUT_DATA,
    PYTHON_EPISODES,
    PYTHON_REWARDS,
    STARTING_MODEL,
    TRAINING_DATA,
    RunFolder,
)
from forktune.engine.store.state import EarlyEnd
from forktune.models.files.locate import ModelLocation

_SHOWN_CHANGES = 10
# Keys that may differ on resuming. The model and the data may move, because they are compared by content.
_FREE_KEYS = (
    "output_dir", "model.name", "model.revision", "data.train", "data.eval", "data.media_root", "data.on_bad_row",
    "data.map", "data.ignore",
    "train.steps", "train.epochs", "train.micro_batch_tokens", "train.gradient_checkpointing", "train.layout",
    "train.shard", "train.save_every", "train.keep_checkpoints", "train.eval_every", "train.eval_samples",
    "train.sequence_parallel", "train.offload_activations",
    "train.patience", "train.compile", "train.encoder_cache_gb", "train.log_with",
    "rollout.compile", "rollout.server", "rollout.max_sampler_gap", "rollout.lag", "rollout.tool_timeout",
    "teacher.name",
)  # fmt: skip

_STARTING_WEIGHTS = f"{STARTING_MODEL}'s weights"


def check_same_config(folder: RunFolder, config: Config) -> None:
    if not folder.is_run:
        folder.check_nothing_is_overwritten()
        return
    if not folder.has_progress:
        return
    before = _binding_keys(folder, folder.config())
    now = _binding_keys(folder, config)
    # `auto` depends on the device and on our version, so the user may have to name it. And float16 may overflow.
    if before["model.dtype"] in ("auto", "float16"):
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
    if _STARTING_WEIGHTS in folder.record.content:  # a model may move only if the run holds its digest
        free.append("model.reference")
        free += [f"{key}.{name}" for key, reward in config.all_rewards.items() for name in reward.movable_keys]
    if tree.get("teacher"):  # a server may move, but its estimate is another loss than a local teacher's
        tree["teacher"]["server"] = tree["teacher"]["server"] and "a server"
    if divergence.is_marked(folder):
        free += LEARNING_RATES
    return {key: value for key, value in flattened(tree | rewards).items() if not is_under(key, free)}


def check_same_data(folder: RunFolder, processes: ProcessGroup, inputs: Inputs, code: UserCode) -> Digests:
    """Return the digests of the rows for the run to store, and refuse any that are not those that it began with."""
    reading = inputs.reading
    content = {
        TRAINING_DATA: reading.content(inputs.train),
        HELD_OUT_DATA: None if inputs.held_out is None else reading.content(inputs.held_out),
        PYTHON_REWARDS: ", ".join(reward.name for reward in code.more_rewards) or None,
        PYTHON_EPISODES: ", ".join(code.episode_code_from_python) or None,
    }
    if any(other != content for other in processes.all_gather([content])):
        raise InputError(
            "The processes read different rows. Give each the same data, and a data.map that is not random."
        )
    _check_same_content(folder, Dependencies(content), reading.changed_data_advice())
    return content


def check_same_models(folder: RunFolder, start: ModelLocation, models: Dependencies) -> Digests:
    """The same for its models. Call this once they are loaded, since only then are their files sure to be here."""
    _check_same_content(folder, models)
    if folder.has_progress and not start.has_fingerprint(folder.record.content[STARTING_MODEL]):
        raise _refusal(folder, f"whose {_STARTING_WEIGHTS} had other content. ")
    return models.content | {STARTING_MODEL: start.fingerprint()}


def _check_same_content(folder: RunFolder, dependencies: Dependencies, advice: str = "") -> None:
    changed = dependencies.changed_since(folder.record.content) if folder.has_progress else []
    if changed:
        raise _refusal(folder, f"whose {changed[0]} had other content. {advice}")


def early_end(folder: RunFolder, train: schema.Train, steps: int) -> EarlyEnd | None:
    """Return the summary's record of why the run ended early, unless this config asks it to go on from there."""
    end = folder.summary.get("ended_early")
    if end is None or folder.was_extended:
        return None
    if end["by"] == "on_step":
        return end if steps == end["planned_steps"] else None
    return end if (train.patience or math.inf) <= end["patience"] else None


def checkpoint_to_resume(folder: RunFolder, config: Config, processes: ProcessGroup, steps: int) -> Checkpoint | None:
    """Return the checkpoint from which a run of `steps` steps goes on, or None if it starts afresh."""
    path = folder.path
    finished_at = folder.summary.get("steps", 0)
    ended_early = early_end(folder, config.train, steps)
    if (finished_at == steps or ended_early) and folder.final.exists():
        limit = "train.patience" if ended_early and ended_early["by"] != "on_step" else "train.steps or train.epochs"
        raise AlreadyFinished(
            f"{path} holds this run, finished after {finished_at} steps. Raise {limit} to go on. {_afresh(folder)}"
        )
    saved = checkpoints.latest(folder.checkpoints, processes, divergence.go_back_before(folder, config.train))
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
