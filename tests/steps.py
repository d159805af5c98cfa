"""Training steps on a model that is loaded once, for tests that need no run folder, evaluation or start-up."""

from types import SimpleNamespace
from unittest.mock import Mock

import torch

from forktune.data.loader import StepBatches
from forktune.engine.distributed.process_group import ProcessGroup
from forktune.engine.distributed.updater import Updater
from forktune.engine.inputs.splits import load_inputs
from forktune.engine.loading import components
from forktune.engine.loading.model_plan import plan_training
from forktune.engine.loading.models import Uses, load_models
from forktune.engine.loading.user_code import FromPython, load_user_code
from forktune.engine.methods.base import build_method
from forktune.engine.methods.loss_binding import needs_reference
from forktune.engine.store.state import RunState
from forktune.engine.trainer import schedule
from forktune.engine.trainer.loop import TrainingLoop

_LOADED = {}


def models_for(config, inputs, loss):
    """Return the config's models with their starting weights. Those that are built alike are loaded only once."""
    assert not any(reward.models() for reward in config.all_rewards.values()), "use the train fixture"
    train, spec = config.train, config.spec
    how = (config.seed, spec.head, spec.samples_responses, needs_reference(config, loss), inputs.renderer.max_length)
    how += (
        config.teacher and config.teacher.model_dump_json(),
        train.projector_learning_rate,
        train.encoder_learning_rate,
    )
    key = (config.model.model_dump_json(), train.layout, train.gradient_checkpointing, *how)
    if key not in _LOADED:
        plan = plan_training(config, inputs.location, inputs.renderer, loss)
        torch.manual_seed(config.seed)
        probe = inputs.train.representative()
        models = load_models(
            plan, inputs.renderer, probe, train, ProcessGroup(), Uses(spec.samples_responses, spec.samples_responses)
        )
        trained = [weight for weight in models.policy.scorer.parameters() if weight.requires_grad]
        _LOADED[key] = models, [(weight, weight.detach().clone()) for weight in trained]
    models, starts = _LOADED[key]
    for weight, start in starts:
        weight.data.copy_(start)
    if models.reference is not None:
        vars(models.reference).pop("_cache", None)  # another test's passes round its scores differently
    models.batcher.budget = 512 if train.micro_batch_tokens == "auto" else train.micro_batch_tokens
    return models


def loop_for(config, rewards=(), **episodes):
    """Return the real loop, with nothing that saves, evaluates or logs."""
    user_code = load_user_code(config, FromPython(rewards, **episodes))
    inputs = load_inputs(config, more_rewards=bool(rewards), has_environment=user_code.has_environment)
    models = models_for(config, inputs, user_code.loss)
    own_rewards, _ = components.load_rewards(config, models, user_code)
    sampler = components.build_sampler(config.rollout, models, run_folder=None)
    method = build_method(config, models, sampler, own_rewards, user_code.loss, user_code.harness)
    state, last_step = RunState(), schedule.total_steps(config.train, len(inputs.train))
    shuffle_seed = config.seed if config.data.shuffle else None
    batches = StepBatches(inputs.train, config.train.batch_size, range(1, last_step + 1), state.cursor, shuffle_seed)
    updater = Updater(models.policy, models.batcher, config.train)
    source = method.source(batches, inputs.train)
    return TrainingLoop(config.train, config.seed, state, last_step, source, method, updater, Mock(), Mock())


def take_steps(config, rewards=(), **episodes):
    """Return the `metrics`, `samples` and `weights` that a `support.Run` of this config would have."""
    loop = loop_for(config, rewards, **episodes)
    metrics, samples = [], []
    for step in range(1, loop.last_step + 1):
        loop.method.rewards.state.move_to(step - 1, loop.last_step)
        loop.step(step)
        metrics.append({"step": step, **loop.state.metrics})
        samples += [{"step": step, **sample} for sample in loop.monitor.note_finished_step.call_args.args[0]]
    weights = {name: weight.detach().clone() for name, weight in loop.updater.parameters.items()}
    return SimpleNamespace(metrics=metrics, samples=samples, weights=weights)
