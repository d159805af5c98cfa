"""Whether a folder holds this same run, and from which checkpoint it goes on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

from forktune.data.errors import InputError
from forktune.data.rows import Rows
from forktune.engine.config import Config, dump_config, plugins
from forktune.engine.config.loading import is_under
from forktune.engine.errors import AlreadyFinished
from forktune.engine.runs import checkpoints
from forktune.engine.runs.checkpoints import Checkpoint
from forktune.engine.runs.folder import HELD_OUT_DATA, PYTHON_REWARDS, TRAINING_DATA, RunFolder

_SHOWN_CHANGES = 10
# Keys that may differ on resuming. The model and the data may move, because they are compared by content.
_FREE_KEYS = (
    "output_dir", "model.name", "data.train", "data.eval", "data.media_root", "data.on_bad_row",
    "train.steps", "train.epochs", "train.micro_batch_tokens", "train.gradient_checkpointing", "train.layout",
    "train.shard", "train.save_every", "train.keep_checkpoints", "train.eval_every", "train.eval_samples",
    "train.encoder_cache_gb", "train.log_with",
)  # fmt: skip

Content = dict[str, str | None]  # digests of what a run trains on, under the names that run.json gives them


@dataclass
class Progress:
    """The loop's part of a checkpoint."""

    step: int = 0
    train_seconds: float = 0.0
    eval_before: dict[str, float] = field(default_factory=dict)
    eval_after: dict[str, float] = field(default_factory=dict)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(**{part.name: state[part.name] for part in fields(cls)})


def check_same_config(folder: RunFolder, config: Config) -> None:
    if not folder.is_run:
        folder.check_nothing_is_overwritten()
        return
    if not folder.has_progress:
        return
    before = _flattened(dump_config(folder.config()))
    now = _flattened(dump_config(config))
    changes = [
        f"  {key} was {before.get(key)!r:.60}, and is now {now.get(key)!r:.60}\n"
        for key in before | now
        if before.get(key) != now.get(key) and not is_under(key, _FREE_KEYS)
    ]
    if changes:
        raise _refusal(folder, "with another config:\n" + "".join(changes[:_SHOWN_CHANGES]))


def data_content(train: Rows, held_out: Rows | None, more_rewards: Sequence[Callable[..., Any]]) -> Content:
    return {
        TRAINING_DATA: train.content,
        HELD_OUT_DATA: None if held_out is None else held_out.content,
        PYTHON_REWARDS: ", ".join(plugins.name_of(function) for function in more_rewards) or None,
    }


def check_same_content(folder: RunFolder, content: Content) -> None:
    """Compare digests of the starting model and the data with those that the run began with."""
    if not folder.has_progress:
        return
    stored = folder.content()
    for name, current in content.items():
        if stored.get(name) != current:
            raise _refusal(folder, f"whose {name} had other content. ")


def checkpoint_to_resume(folder: RunFolder, steps: int) -> Checkpoint | None:
    """Return the checkpoint from which a run of `steps` steps goes on, or None if it starts afresh."""
    path = folder.path
    finished_at = folder.read("summary.json").get("steps", 0)
    if finished_at == steps:
        raise AlreadyFinished(
            f"{path} holds this run, finished after {finished_at} steps. "
            "Raise train.steps or train.epochs to go on, or choose a new output_dir."
        )
    saved = checkpoints.latest(folder.checkpoints)
    reached = max(finished_at, saved.state["step"] if saved else 0)
    if reached > steps:
        raise InputError(f"{path} is at step {reached}, past the {steps} asked for. Choose a new output_dir.")
    if finished_at and not saved:
        raise InputError(f"{path} has no checkpoint to go on from. Start a new run with model.name={path}/final.")
    return saved


def _refusal(folder: RunFolder, difference: str) -> InputError:
    return InputError(
        f"{folder.path} holds a run {difference}Undo the change to resume it, or choose a new output_dir."
    )


def _flattened(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the values by their dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            flat |= _flattened(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat
