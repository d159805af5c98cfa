"""Whether a folder holds this same run, and from which checkpoint it goes on."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

from forktune.data.errors import InputError
from forktune.data.rendering.options import RenderOptions
from forktune.engine.config import Config, dump_config, plugins
from forktune.engine.config.loading import is_under
from forktune.engine.errors import AlreadyFinished
from forktune.engine.runs import checkpoints
from forktune.engine.runs.checkpoints import Checkpoint
from forktune.engine.runs.folder import HELD_OUT_DATA, PYTHON_REWARDS, TRAINING_DATA, RunFolder
from forktune.engine.training import schedule
from forktune.engine.training.inputs import Inputs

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


def inputs_for(
    folder: RunFolder,
    config: Config,
    load: Callable[[RenderOptions | None], Inputs],
    more_rewards: Sequence[Callable[..., Any]],
) -> tuple[Inputs, Content]:
    """Load the inputs of a new run, or of the one in the folder, and return them with their digests.

    A run that goes on keeps its date. One that the first release began can go on only where its tokens were right.
    """

    def load_checked(options: RenderOptions | None) -> tuple[Inputs, Content]:
        inputs = load(options)
        content: Content = {
            TRAINING_DATA: inputs.train.content,
            HELD_OUT_DATA: None if inputs.held_out is None else inputs.held_out.content,
            PYTHON_REWARDS: ", ".join(plugins.name_of(function) for function in more_rewards) or None,
        }
        check_same_content(folder, content)
        return inputs, content

    if not folder.has_progress:
        return load_checked(None)
    stored = folder.render_options(config)
    try:
        return load_checked(dataclasses.replace(stored, first_release=False))
    except InputError:
        if not stored.first_release:
            raise
    # If this fails too, then the data has changed, and its message says so.
    inputs, content = load_checked(stored)
    saved = checkpoints.latest(folder.checkpoints)
    reached = saved.state["step"] if saved else folder.read("summary.json").get("steps", 0)
    if schedule.total_steps(config.train, len(inputs.train)) > reached:
        raise _tokens_were_corrected(folder, reached)
    return inputs, content  # nothing is left to train, and final/ can still be written


def _tokens_were_corrected(folder: RunFolder, reached: int) -> InputError:
    new_run = f"start a new run with model.name={folder.final} and a new output_dir"
    if reached == 0:
        way_on = "It has no checkpoint, so start afresh with a new output_dir."
    elif folder.read("summary.json").get("steps") == reached:
        way_on = f"To go on from its weights, {new_run}."
    else:
        way_on = f"To go on from its weights, run this again with train.steps={reached} to write final/, "
        way_on += f"and then {new_run}."
    return InputError(
        f"{folder.path} cannot be resumed. The version that began it did not tokenise these rows as the model's chat "
        f"template and the rows' own marks ask, and this version corrects that. {way_on} "
        "export, generate, evaluate and report still work on the finished run."
    )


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
