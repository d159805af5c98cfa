"""No wait is silent."""

import contextlib
import re
import threading
from pathlib import Path

import pytest

from forktune.data import progress
from tests import support
from tests.support import PPO


def test_a_counted_task_gives_the_time_left_from_its_own_rate(monkeypatch):
    task = progress.Task("step", total=1000, done=100, on_every_rank=False)  # as after resuming
    monkeypatch.setattr(progress.Task, "seconds", 90.0)
    assert str(task) == "step 100/1000  1:30 so far"
    task.done, task.note = 110, "loss 0.5"
    assert str(task) == "step 110/1000  loss 0.5  2:13:30 left"
    monkeypatch.setattr(progress.Task, "seconds", 95.0)
    assert str(task).endswith("2:13:25 left")


@pytest.fixture
def lines(monkeypatch):
    """Return a function that waits for a line of progress that matches a pattern."""
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0.01)
    written, changed = [], threading.Condition()

    class Log:
        def info(self, line):
            with changed:
                written.append(line)
                changed.notify_all()

    monkeypatch.setattr(progress, "log", Log())

    def wait_for(pattern):
        with changed:
            assert changed.wait_for(lambda: any(re.search(pattern, line) for line in written), 30), written[-3:]

    return wait_for


def test_a_reward_that_hangs_is_named_while_it_does(train, lines):
    def judge(responses):
        lines(r"^step 0/1 .*; Waiting for the reward judge, 0:\d\d so far$")
        return [0] * len(responses)

    assert train("llama", *PPO, "train.steps=1", rewards=[judge]).summary["steps"] == 1


def test_loading_sampling_evaluating_and_saving_are_shown(train, lines, monkeypatch):
    waits = {
        "engine.loading.models.build_model": "^Loading the models, ",
        "models.sampling.continuous_batching.draw": r"^evaluating 0/\d .*; sampling tokens 0/\d+ ",
        "engine.store.checkpoints.save_file": "^step 1/1 .*; Saving step 1, ",
    }
    for name, pattern in waits.items():
        support.before_each_call(monkeypatch, f"forktune.{name}", lambda pattern=pattern: lines(pattern))
    train("llama", *PPO, "train.steps=1", "data.eval=0.25")


def test_preparing_shows_its_rows_and_the_time_left(tiny, lines, monkeypatch):
    monkeypatch.setattr("forktune.data.prepared._SECONDS_BEFORE_COUNTING", 0)
    monkeypatch.setattr("forktune.data.workers._SECONDS_ALONE", 1000)
    monkeypatch.setattr("forktune.data.workers._SECONDS_A_STRETCH", 0)
    calls = iter(range(100))
    support.before_each_call(
        monkeypatch,
        "forktune.data.prepared.notes_on",
        lambda: next(calls) == 3 and lines(r"^Preparing a.jsonl 3/8  \d+:\d\d left$"),
    )
    rows = support.prepared(support.renderer_for(tiny("llama")), support.write_jsonl("a.jsonl", support.pairs()))
    assert len(rows) == 8 and Path(".cache/rows").exists()


def test_a_terminal_gets_a_bar_in_which_a_files_name_stays_text(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_SECONDS_BEFORE_A_BAR", 0)
    drawn = threading.Event()
    support.before_each_call(monkeypatch, "forktune.data.progress._display._draw_bars", drawn.set)
    with progress.task("Preparing [bold]\x1b[2J", total=10, done=5):
        assert drawn.wait(30)
    shown = capsys.readouterr().err
    assert "━" in shown and "Preparing [bold]\\x1b[2J 5/10" in shown


def test_a_new_bar_erases_nothing_that_was_printed_after_the_last(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")

    def lines_erased_by(count):
        with contextlib.ExitStack() as stack:
            progress._display._draw_bars([stack.enter_context(progress.task("rows", total=2)) for _ in range(count)])
        return capsys.readouterr().err.count("\x1b[1A")  # which moves up a line

    alone = lines_erased_by(1)
    assert lines_erased_by(3) > alone and lines_erased_by(1) == alone
