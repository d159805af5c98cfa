"""Trajectories of several turns, and the rollout source's place in the data."""

import json
from pathlib import Path

import pytest
import torch

from forktune import load_config
from forktune.data.fork import Fork
from forktune.engine.rollouts.trajectory import Group, Prompt, Trajectory, Turn
from tests import support
from tests.steps import loop_for
from tests.support import GRPO, LORA, PPO, SGD, VARIED_REWARD, assert_same_run, close

# For each trajectory: its reward, and each turn's context and sampled ids.
EPISODES = [
    (1.0, [([], [40, 41, 2]), ([50, 51, 52], [42, 2])]),
    (0.0, [([], [43, 2])]),
    (3.0, [([], [44, 2]), ([53], [45, 46, 2]), ([54, 55], [2])]),
]


@pytest.mark.parametrize("budget", [512, 1])
def test_a_step_learns_the_sampled_turns_in_their_context_and_nothing_of_what_lies_between(tiny, budget):
    settings = ["method=dr_grpo", VARIED_REWARD, "rollout={samples_per_prompt: 3, max_new_tokens: 10}", *SGD]
    loop = loop_for(load_config(support.config_writer(tiny)(), [*settings, f"train.micro_batch_tokens={budget}"]))
    renderer = loop.method.models.renderer
    prompt = Prompt(support.prepared(renderer, [{"prompt": "Guess."}], "prompt")[0], renderer, is_local=True)
    group = Group()
    for reward, turns in EPISODES:
        sampled = [Turn(ids, [0.0] * len(ids), "stop", context_ids=context) for context, ids in turns]
        group.append(Trajectory(prompt, sampled, "", torch.tensor([reward]), reward, entropy=torch.ones(1)))
    loop.updater.set_learning_rate(0.1)
    loop.method.step([group], loop.updater, 1)

    plain = support.plain_model(tiny("llama"))
    for reward, turns in EPISODES:
        before = prompt.row.prompt_ids
        for context, ids in turns:
            logprobs = support.plain_logprobs(plain, Fork(before + context, []), ids)
            (-(reward - 4 / 3) * logprobs.sum() / (3 * 10)).backward()
            before = before + context + ids
    for name, weight in plain.named_parameters():
        close(loop.updater.parameters[f"model.{name}"], weight - 0.1 * weight.grad, 1e-6)


def test_a_checkpoint_holds_the_place_in_the_data_and_resuming_goes_on_from_it(train):
    settings = ("llama", *GRPO, "train.batch_size=3", "train.schedule=constant")  # an epoch is 3, 3 and 2 rows
    for steps, cursor in ((2, [0, 6]), (3, [0, 8]), (5, [1, 6])):
        resumed = train(*settings, f"train.steps={steps}", "output_dir=out")
        assert json.loads(Path(f"out/checkpoints/step-{steps}/state.json").read_text())["cursor"] == cursor
    assert_same_run(resumed, train(*settings, "train.steps=5"))


@pytest.mark.parametrize("settings", [(LORA,), (), (*PPO, VARIED_REWARD, LORA)], ids=["lora", "whole", "ppo"])
def test_steps_on_a_model_that_was_loaded_before_are_those_of_a_whole_run(train, steps, settings):
    whole = train("llama", *settings)
    for _ in range(2):
        assert_same_run(steps("llama", *settings), whole)
