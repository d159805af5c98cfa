"""What trackers are given."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def test_tensorboard_gets_the_metrics(train):
    trained = train("llama", "train.log_with=[tensorboard]")
    events = EventAccumulator(str(next(trained.path.rglob("events.out.*")))).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [
        (m["step"], pytest.approx(m["loss"])) for m in trained.metrics
    ]
