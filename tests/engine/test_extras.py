"""The optional packages: bitsandbytes and TensorBoard."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import GRPO, LORA, MODPO, PPO


@pytest.mark.parametrize("bits", ["8bit", "4bit"])
def test_quantised_runs_start_at_ln_2_and_learn_in_every_method(train, bits):
    settings = ("wider", LORA, f"model.quantize={bits}")
    metrics = train(*settings, "train.epochs=3").metrics
    assert metrics[0]["loss"] == pytest.approx(0.693147, abs=1e-5) and metrics[-1]["loss"] < 0.4
    for method in (PPO, GRPO, MODPO, ["method=reward"], ["method=sft"]):
        first = train(
            *settings,
            *method,
            "train.steps=1",
            rewards=[lambda responses: list(map(len, responses))] * (method is GRPO),
        ).metrics[0]
        assert first["grad_norm"] > 0 and first.get("kl/mean", 0) == 0
    assert train("llava", *settings[1:], "method=mdpo").metrics[0]["loss"] == pytest.approx(3 * 0.693147, abs=1e-5)


def test_tensorboard_gets_the_metrics(train):
    trained = train("llama", "train.log_with=[tensorboard]")
    events = EventAccumulator(str(next(trained.path.rglob("events.out.*")))).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [
        (m["step"], pytest.approx(m["loss"])) for m in trained.metrics
    ]
