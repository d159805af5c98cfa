"""train.keep_best, early ends, and checkpoints as models."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from forktune import AlreadyFinished, InputError, RunFailure, load_config, run
from forktune.engine.cli import main as forktune
from forktune.engine.runs import checkpoints
from forktune.engine.runs.recorder import Recorder
from tests import support
from tests.engine.ranks import on_two_ranks
from tests.support import LORA, PPO, ROOT, Run, close, forks_of, pairs, read_json, summed_logps

CONSTANT = ("train.schedule=constant", "train.eval_samples=0")  # so a shorter run has the same first steps
BY_STEP = """
def planned(completions, trainer_state):
    return [[0, 1, 5, 2, 5, 3, 4, 9][trainer_state.global_step]] * len(completions)
"""


@pytest.fixture
def keeping_best():
    support.write_text("mine.py", BY_STEP)
    scored = ["eval_rewards=[{type: python, function: 'mine.py:planned'}]", "train.eval_max_new_tokens=1"]
    best = ["train.keep_best=eval/generated/planned", "train.keep_checkpoints=1", "train.save_every=1"]
    return [*CONSTANT, *scored, *best, "data.eval=0.25", "train.steps=6"]


def logps(folder, family="llama"):
    return summed_logps(str(folder), forks_of(str(folder), pairs(family, 3)))


def test_final_is_the_earliest_best_step_until_an_extension_beats_it(train, keeping_best, capsys):
    trained = train("llama", *keeping_best, "output_dir=out")
    close(logps(trained.final), logps(train("llama", *keeping_best, "train.steps=2").final), 0)
    summary = trained.summary
    assert (summary["steps"], summary["best_step"], summary["eval_after"]["eval/generated/planned"]) == (6, 2, 5)
    assert checkpoints.saved_steps(trained.path / "checkpoints") == [6, 2]
    assert forktune(["export", "out", "model"]) == 0 and "extended" not in capsys.readouterr().err
    assert "after step 2" in Path("model/README.md").read_text() and "was step 2" in Path("out/report.html").read_text()

    train("llama", *keeping_best, "output_dir=out", "train.steps=7")
    close(logps("out/final"), logps(train("llama", *CONSTANT, "data.eval=0.25", "train.steps=7").final), 0)


@pytest.mark.parametrize(("shard", "killed_at"), [("false", 2), ("true", 2), ("true", 4)])
def test_the_best_step_is_kept_through_a_kill_on_two_ranks(train, configure, keeping_best, shard, killed_at):
    settings = [*keeping_best, *support.SGD, "train.save_every=3"]
    config = load_config(configure(), [*settings, f"train.shard={shard}", "output_dir=two"])

    def killed_before_the_step_is_logged(rank):
        log = Recorder.log

        def dying(self, step, result):
            if step == killed_at:
                self.cluster.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
            log(self, step, result)

        Recorder.log = dying
        run(config)

    assert -signal.SIGKILL in on_two_ranks(killed_before_the_step_is_logged)
    assert on_two_ranks(lambda rank: run(config)) == [0, 0]
    assert Run("two").summary["best_step"] == 2 and [one["step"] for one in Run("two").metrics] == [1, 2, 3, 4, 5, 6]
    close(logps("two/final"), logps(train("llama", *settings, "train.steps=2").final))


def test_patience_ends_a_run_which_more_patience_takes_further(train, keeping_best):
    settings = ["llama", *keeping_best, "train.steps=7", "output_dir=out"]
    summary = train(*settings, "train.patience=2").summary
    assert (summary["steps"], summary["best_step"], summary["ended_early"]["by"]) == (4, 2, "train.patience")
    with pytest.raises(AlreadyFinished, match=r"after 4 steps\. Raise train\.patience"):
        train(*settings, "train.patience=2")
    summary = train(*settings, "train.patience=5").summary
    assert (summary["steps"], summary["best_step"]) == (7, 7) and "ended_early" not in summary


def test_the_direction_of_a_metric(train, keeping_best, capsys):
    assert (
        train("llama", *keeping_best, "train.steps=3", "train.keep_best=-generated/planned").summary["best_step"] == 1
    )
    assert "No step had a better" in capsys.readouterr().err
    by_loss = train("llama", *keeping_best, "train.steps=3", "train.keep_best=eval/loss")
    assert by_loss.summary["eval_after"]["eval/loss"] == min(one["eval/loss"] for one in by_loss.metrics)
    for key, message in (("los", "Did you mean eval/loss"), ("generation/length", "say which")):
        with pytest.raises(InputError, match=message):
            train("llama", *keeping_best, f"train.keep_best={key}")


def test_on_step_sees_each_step_and_ends_the_run_finished(train):
    seen = []
    settings = ["llama", *CONSTANT, "data.eval=0.25", "train.steps=5"]
    ended = train(*settings, "output_dir=out", on_step=lambda step, metrics: seen.append(metrics["loss"]) or step == 3)
    expected = train(*settings, "train.steps=3")
    assert ended.metrics == expected.metrics and seen == [one["loss"] for one in ended.metrics]
    close(logps(ended.final), logps(expected.final), 0)

    with pytest.raises(AlreadyFinished, match=r"load_config\(\.\.\., \['output_dir=out-2'\]\)"):  # as in a notebook
        train(*settings, "output_dir=out")
    shutil.rmtree(ended.final)
    assert train(*settings, "output_dir=out").summary["eval_after"] == expected.summary["eval_after"]
    assert train(*settings, "output_dir=out", "train.steps=6").summary["steps"] == 6


def stop_at_2(step, metrics):
    if step == 2:
        raise RunFailure("enough")


@pytest.mark.parametrize(
    "case", [("llama",), ("llava", LORA, "model.train_projector=true"), ("llama", *PPO, LORA)], ids=str
)
def test_a_stopped_run_and_a_checkpoint_are_the_model_of_that_step(train, case, monkeypatch):
    settings = [*case, "train.schedule=constant", "data.eval=0.25", "train.save_every=1"]
    expected = [train(*settings, f"train.steps={steps}") for steps in (1, 2)]
    with pytest.raises(RunFailure):
        train(*settings, "train.steps=9", "output_dir=out", on_step=stop_at_2)
    for path, of_step in zip(("out/checkpoints/step-1", "out"), expected, strict=True):
        assert forktune(["evaluate", path]) == 0
        assert read_json("out/evaluation.json")["tuned"] == pytest.approx(of_step.summary["eval_after"], abs=1e-4)
    assert forktune(["export", "out", "model"]) == 0
    close(logps("model", case[0]), logps(expected[1].final, case[0]))


def test_a_run_that_starts_from_a_stopped_one_outlives_its_checkpoint(train, capsys):
    first = ["llama", *CONSTANT, "train.steps=4", "train.keep_checkpoints=1", "output_dir=first"]
    with pytest.raises(RunFailure):
        train(*first, on_step=stop_at_2)
    second = train("llama", LORA, "model.name=first")
    expected = train("llama", LORA, f"model.name={train('llama', *CONSTANT).final}")
    train(*first)
    assert not Path("first/checkpoints/step-2").exists()
    close(logps(second.final), logps(expected.final), 0)
    assert forktune(["generate", str(second.path), "--prompt", "?", "--max-new-tokens", "1"]) == 0
    assert forktune(["export", "first/checkpoints/step-3", "model"]) == 2 and "steps are: 4" in capsys.readouterr().err
    Path("first/checkpoints/step-4/weights.safetensors").write_bytes(b"")
    assert forktune(["export", "first/checkpoints/step-4", "model"]) == 2 and "damaged" in capsys.readouterr().err


@pytest.mark.parametrize("stored", ["format-1", "format-2"])
def test_a_stored_runs_checkpoint_is_the_model_that_it_would_end_with(stored):
    shutil.copytree(ROOT / "tests/stored" / stored, ".", dirs_exist_ok=True)
    assert forktune(["export", "run", "model-of-step-2"]) == 0
    run(load_config("run/config.yaml", ["train.steps=2"]))
    close(logps("model-of-step-2"), logps("run/final"))
