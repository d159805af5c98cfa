"""PPO and GRPO, end to end."""

import math
import shutil
import statistics

import pytest
import transformers

from forktune.data.errors import InputError
from tests import support
from tests.rewards import checksum
from tests.support import GRPO, LORA, PPO, close

METHODS = pytest.mark.parametrize("method", [PPO, GRPO], ids=["ppo", "grpo"])
ONE_UPDATE = "ppo={epochs: 1, minibatch_size: 64}"


@METHODS
@pytest.mark.parametrize("family", ["llama", "gpt2", "llava", "idefics3", "paligemma", "qwen2_audio"])
def test_a_run_starts_at_kl_0_and_ratio_1(steps, family, method):
    settings = [LORA, ONE_UPDATE, "rollout.temperature=0.7", "rewards=[{type: length}]"]
    first, second = steps(family, *method, *settings, rewards=[checksum]).metrics
    assert first["kl/mean"] == 0 and second["kl/mean"] != 0
    assert [first["ppo/ratio"], second["ppo/ratio"]] == pytest.approx([1, 1], abs=1e-5)
    assert first["reward/mean"] == pytest.approx(first["reward/length"] + first["reward/checksum"])


@METHODS
@pytest.mark.parametrize("family", ["llama", "llava", "qwen2_audio"])
@pytest.mark.slow
def test_it_learns_an_answer_that_depends_on_the_prompt_or_its_media(steps, family, method):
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
    run = steps(
        family,
        *method,
        *settings,
        "kl.coef=0.01",
        "train.steps=40",
        "train.learning_rate=3e-3",
        rows=rows,
        rewards=[right],
    )
    assert run.metrics[0]["reward/mean"] < 0.4 and run.metrics[-1]["reward/mean"] > 0.85


@METHODS
def test_equal_scores_and_one_token_responses_stay_finite(steps, method):
    scaling = ["ppo.scale_scores=true", "ppo.center_scores=true", "ppo.whiten_rewards=true"] * (method is PPO)
    ties = "rewards=[{type: length}]"
    run = steps("llama", *method, *scaling, ties, "rollout.max_new_tokens=1", "train.batch_size=1", "train.steps=3")
    assert all(math.isfinite(value) and abs(value) < 10 for metrics in run.metrics for value in metrics.values())


def test_a_second_stop_id_finishes_a_response(steps, tiny):
    shutil.copytree(tiny("llama"), "model")
    transformers.GenerationConfig(eos_token_id=list(range(2, 262))).save_pretrained("model")
    first = steps("llama", *PPO, "model.name=./model").metrics[0]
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
            "line 5; .*line 8: the reward flaky raised ZeroDivision",
        ),
    ],
)
def test_a_failing_reward_names_itself_and_its_rows_and_the_run_can_go_on(train, result, message):
    def flaky(prompts):
        return [0] * 4 if "0" in prompts[0] or mended else result(prompts)

    settings, mended = [*PPO, "data.shuffle=false", "train.save_every=1", "output_dir=out"], False
    with pytest.raises(InputError, match=message):
        train("llama", *settings, rewards=[flaky])
    mended = True
    close(
        train("llama", *settings, rewards=[flaky]).weights, train("llama", *settings[:-1], rewards=[flaky]).weights, 0
    )
