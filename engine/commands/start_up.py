"""What `train` refuses between reading its data and its first step, found without loading any weights."""

import itertools
import os

import torch

from forktune.data.errors import InputError
from forktune.engine.config import Config
from forktune.engine.distributed.process_group import ProcessGroup
from forktune.engine.evaluation.expected import metric_names
from forktune.engine.inputs import choosing_rows
from forktune.engine.inputs.splits import Inputs
from forktune.engine.loading.user_code import UserCode
from forktune.engine.metrics.definitions import as_choice
from forktune.engine.rewards import build_rewards, clip
from forktune.engine.rewards.base import RewardContext
from forktune.engine.store.best_step import BestStep
from forktune.engine.store.folder import RunFolder
from forktune.engine.store.saved_step import find_model
from forktune.engine.trainer import resume, schedule
from forktune.models.build import dry_build
from forktune.models.io import quantization
from forktune.models.options import Runtime, Trainable


def check_can_write(folder: RunFolder) -> None:
    existing = next(path for path in (folder.path, *folder.path.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise InputError(f"output_dir: {existing} is a file. Name a folder.")
    if not os.access(existing, os.W_OK):
        raise InputError(f"output_dir: you may not write to {existing}. Name another folder.")


def check_models_exist(config: Config) -> None:
    names = [config.model.reference, *(name for reward in config.all_rewards.values() for name in reward.models())]
    for name in filter(None, names):
        location = find_model(name, trust_remote_code=config.model.trust_remote_code)
        quantization.check(location.config(), name)
        if location.adapter is not None:
            dry_build(location, Trainable())


def check_can_start(
    config: Config, folder: RunFolder, processes: ProcessGroup, inputs: Inputs, user_code: UserCode
) -> None:
    steps = schedule.total_steps(config.train, len(inputs.train))
    schedule.warn_of_doubts(config.train, steps)
    _check_rewards(config, processes, inputs, user_code)
    if not folder.has_progress:
        _check_keep_best(config, folder, inputs, user_code)
        return
    resume.checkpoint_to_resume(folder, config, processes, steps)
    folder.check_started_from(inputs.location)


def _check_keep_best(config: Config, folder: RunFolder, inputs: Inputs, user_code: UserCode) -> None:
    choosing, reporting = choosing_rows.split(folder, config, inputs.held_out)
    if choosing is not None and reporting is not None:
        of_choice = map(as_choice, metric_names(config, user_code.loss, choosing))
        BestStep(config).check_is_measured([*metric_names(config, user_code.loss, reporting), *of_choice])


def _check_rewards(config: Config, processes: ProcessGroup, inputs: Inputs, user_code: UserCode) -> None:
    """Build those that have no model. None is called, since a call may cost money."""
    runtime = Runtime(processes.device, torch.float32)
    context = RewardContext(inputs.renderer, runtime, config.model.trust_remote_code, {}, config.rollout.max_new_tokens)
    for key, reward in config.all_rewards.items():
        if reward.type == "clip":
            classes = None if reward.images is None else clip.images_by_class(reward.images, count=1)
            for row in itertools.chain(inputs.train if key.startswith("rewards") else (), inputs.held_out or ()):
                clip.images_for(row, reward, classes)
        elif not reward.models():
            build_rewards([reward], context, user_code.reward_functions)
