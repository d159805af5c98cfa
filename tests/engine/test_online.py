"""PPO and GRPO, end to end."""

import math
import shutil
import statistics

import pytest
import torch
import transformers

from forktune import losses
from forktune.data.errors import InputError
from forktune.engine.rollouts.collector import Collector
from tests import support
from tests.support import GRPO, LORA, PPO, SGD, close, counted, forks_of, pairs, plain_model

METHODS = pytest.mark.parametrize("method", [PPO, GRPO], ids=["ppo", "grpo"])
ONE_UPDATE = "ppo={epochs: 1, minibatch_size: 64}"


def text_length(responses):
    return [sum(map(ord, response)) % 7 for response in responses]


@METHODS
@pytest.mark.parametrize("family", ["llama", "gpt2", "llava", "idefics3", "paligemma", "qwen2_audio"])
def test_a_run_starts_at_kl_0_and_ratio_1(train, family, method):
    first, second = train(family, *method, LORA, ONE_UPDATE, "rollout.temperature=0.7", rewards=[text_length]).metrics
    assert first["kl/mean"] == 0 and second["kl/mean"] != 0
    assert [first["ppo/ratio"], second["ppo/ratio"]] == pytest.approx([1, 1], abs=1e-5)
    assert first["reward/mean"] == pytest.approx(first["reward/length"] + first["reward/text_length"])


@METHODS
@pytest.mark.parametrize("family", ["llama", "llava", "qwen2_audio"])
def test_it_learns_an_answer_that_depends_on_the_prompt_or_its_media(train, family, method):
    """Letters are right for one prompt and digits or signs for the other, so ignoring it earns 0.5 at most."""
    cues = [
        {"prompt": text} if family == "llama" else {"prompt": "?"} | support.media(family, seed)
        for seed, text in ((0, "A"), (84, "B"))
    ]

    def right(responses, rows):
        return [
            text.isascii() and text != "" and text.isalpha() == row["letter"]
            for text, row in zip(responses, rows, strict=True)
        ]

    rows = [cue | {"letter": bool(n)} for n, cue in enumerate(cues)]
    settings = [
        "rewards=[]",
        "rollout={max_new_tokens: 1, samples_per_prompt: 32}",
        "ppo={epochs: 2, minibatch_size: 64}",
    ]
    run = train(
        family,
        *method,
        *settings,
        "kl.coef=0.01",
        "train.steps=40",
        "train.learning_rate=3e-3",
        rows=rows,
        eval_data=rows,
        rewards=[right],
    )
    assert run.summary["eval_before"]["eval/reward/mean"] < 0.4 and run.summary["eval_after"]["eval/reward/mean"] > 0.85


def test_a_ppo_update_is_that_of_a_plain_loop(train, tiny):
    rows = pairs(count=4)
    with counted(Collector, "_record") as recorded:
        run = train(
            "llama",
            *PPO,
            *SGD,
            "rewards=[]",
            "ppo={epochs: 2, minibatch_size: 4}",
            "data.shuffle=false",
            rows=rows,
            rewards=[text_length],
        )
    answers, model = recorded.call_args.args[1].answers, plain_model(tiny("llama"))
    head = torch.nn.Linear(32, 1)
    torch.nn.utils.vector_to_parameters(torch.zeros(33), head.parameters())

    def forward():
        logps, values = [], []
        for fork, answer in zip(forks_of(tiny("llama"), rows), answers, strict=True):
            hidden = support.plain_pass(model, fork, answer, output_hidden_states=True).hidden_states[-1]
            logps.append(support.plain_logps(model, fork, answer))
            values.append(head(hidden[0, -len(answer) - 1 : -1])[:, 0])
        return torch.cat(logps), torch.cat(values)

    # With KL and values at 0, a token's return is the score, discounted by lam for each token after it.
    scores = [sample["reward"] for sample in run.samples]
    returns = torch.tensor(
        [score * 0.95**left for score, a in zip(scores, answers, strict=True) for left in reversed(range(len(a)))]
    )
    advantages, old = (returns - returns.mean()) / returns.std(), forward()[0].detach()
    optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()], 1e-2)
    for _ in range(2):
        logps, values = forward()
        value_loss = losses.clipped_value_loss(values, torch.zeros_like(values), returns)
        optimizer.zero_grad()
        (losses.clipped_policy_loss(logps, old, advantages)[0] + 0.1 * value_loss).mean().backward()
        optimizer.step()
    close(plain_model(run.final).state_dict(), model.state_dict(), 1e-6)
    close(run.weights["head.weight"], head.weight.detach(), 1e-6)


@METHODS
def test_equal_scores_and_one_token_responses_stay_finite(train, method):
    scaling = ["ppo.scale_scores=true", "ppo.center_scores=true", "ppo.whiten_rewards=true"] * (method is PPO)
    run = train("llama", *method, *scaling, "rollout.max_new_tokens=1", "train.batch_size=1", "train.steps=3")
    assert all(math.isfinite(value) and abs(value) < 10 for metrics in run.metrics for value in metrics.values())


def test_a_second_stop_id_finishes_a_response(train, tiny):
    shutil.copytree(tiny("llama"), "model")
    transformers.GenerationConfig(eos_token_id=list(range(2, 262))).save_pretrained("model")
    first = train("llama", *PPO, "model.name=./model").metrics[0]
    assert first["response/finished"] == first["response/length"] == 1


def test_early_stopping_and_the_ratio_guard(train, monkeypatch, capsys):
    settings = [*PPO, "ppo={epochs: 4, minibatch_size: 4}", "train.steps=1"]
    assert train("llama", *settings).metrics[0]["ppo/updates"] == 4
    assert train("llama", *settings, "ppo.stop_kl=1e-4").metrics[0]["ppo/updates"] == 1
    monkeypatch.setattr("forktune.engine.methods.policy_gradient._RATIO_GUARD", 1.001)
    assert train("llama", *settings).metrics[0]["ppo/updates"] == 1 and "skipped a minibatch" in capsys.readouterr().err


def test_warnings_and_the_adaptive_coefficient(train, capsys):
    run = train("llama", *PPO, "kl={target: 0.01, horizon: 8, estimator: abs}", "train.steps=3")
    said = capsys.readouterr().err
    assert "running away" in said and "cut at rollout.max_new_tokens" in said
    assert [metrics["kl/coef"] for metrics in run.metrics] == pytest.approx([0.2, 0.2 * 0.9, 0.2 * 0.9 * 1.1])
    assert run.metrics[2]["reward/mean"] == statistics.fmean(s["reward"] for s in run.samples if s["step"] == 3)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (
            lambda prompts: [math.nan if "5" in prompt else 0 for prompt in prompts],
            "line 6: the reward flaky returned nan",
        ),
        (lambda prompts: [0], r"The reward flaky returned 1 value\(s\) for 4 responses.*line 5"),
        (
            lambda prompts: [1 / ("5" not in prompt) for prompt in prompts],
            "line 6: the reward flaky raised ZeroDivision",
        ),
    ],
)
def test_a_failing_reward_names_itself_and_the_row_and_the_run_can_go_on(train, result, message):
    def flaky(prompts):
        return [0] * 4 if "0" in prompts[0] or mended else result(prompts)

    settings, mended = [*PPO, "data.shuffle=false", "train.save_every=1", "output_dir=out"], False
    with pytest.raises(InputError, match=message):
        train("llama", *settings, rewards=[flaky])
    mended = True
    close(
        train("llama", *settings, rewards=[flaky]).weights, train("llama", *settings[:-1], rewards=[flaky]).weights, 0
    )
