"""train.keep_best, early ends, and checkpoints as models."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from forktune import AlreadyFinished, InputError, RunFailure, load_config, run
from forktune.engine.cli import main as forktune
from forktune.engine.store.folder import saved_steps
from forktune.engine.trainer.recorder import Recorder
from tests import support
from tests.engine.ranks import on_two_ranks
from tests.support import LORA, PPO, ROOT, Run, close, forks_of, pairs, read_json, read_jsonl, summed_logprobs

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


def logprobs(folder, family="llama"):
    return summed_logprobs(str(folder), forks_of(str(folder), pairs(family, 3)))


def test_final_is_the_earliest_best_step_until_an_extension_beats_it(train, keeping_best, capsys):
    trained = train("llama", *keeping_best, "output_dir=out")
    close(logprobs(trained.final), logprobs(train("llama", *keeping_best, "train.steps=2").final), 0)
    summary = trained.summary
    assert (summary["steps"], summary["best_step"], summary["eval_after"]["eval/generated/planned"]) == (6, 2, 5)
    assert saved_steps(trained.path / "checkpoints") == [6, 2]
    assert forktune(["export", "out", "model"]) == 0 and "extended" not in capsys.readouterr().err
    assert "after step 2" in Path("model/README.md").read_text() and "was step 2" in Path("out/report.html").read_text()

    train("llama", *keeping_best, "output_dir=out", "train.steps=7")
    close(logprobs("out/final"), logprobs(train("llama", *CONSTANT, "data.eval=0.25", "train.steps=7").final), 0)


@pytest.mark.parametrize(("shard", "killed_at"), [("false", 2), ("true", 2), ("true", 4)])
def test_the_best_step_is_kept_through_a_kill_on_two_ranks(train, configure, keeping_best, shard, killed_at):
    settings = [*keeping_best, *support.SGD, "train.save_every=3"]
    config = load_config(configure(), [*settings, f"train.shard={shard}", "output_dir=two"])

    def killed_before_the_step_is_logged(rank):
        log = Recorder.log

        def dying(self, step, result):
            if step == killed_at:
                self.processes.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
            log(self, step, result)

        Recorder.log = dying
        run(config)

    assert -signal.SIGKILL in on_two_ranks(killed_before_the_step_is_logged)
    assert on_two_ranks(lambda rank: run(config)) == [0, 0]
    assert Run("two").summary["best_step"] == 2 and [one["step"] for one in Run("two").metrics] == [1, 2, 3, 4, 5, 6]
    close(logprobs("two/final"), logprobs(train("llama", *settings, "train.steps=2").final))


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
    assert "The best step has no better" in capsys.readouterr().err
    by_loss = train("llama", *keeping_best, "train.steps=3", "train.keep_best=eval/loss")
    assert by_loss.summary["best_step"] == min(by_loss.metrics, key=lambda one: one["choice/loss"])["step"]
    for key, message in (("los", "Did you mean eval/loss"), ("generation/length", "say which")):
        with pytest.raises(InputError, match=message):
            train("llama", *keeping_best, f"train.keep_best={key}")


# Rows that choose have the luck of step 1, and each row's own number shows which rows a mean is of.
LUCKY = """
import json, pathlib

def lucky(completions, number, trainer_state):
    file = pathlib.Path("lucky.json")
    chosen = json.loads(file.read_text()) if file.exists() else []
    step = trainer_state.global_step
    return [n + (100 * (step == 1) if n in chosen else step == 2) for n in number]
"""


@pytest.fixture
def with_luck():
    support.write_text("mine.py", LUCKY)
    held_out = [{"prompt": f"Held {n // 2}", "chosen": f"a{n}", "rejected": "b", "number": n} for n in range(12)]
    scored = ["eval_rewards=[{type: python, function: 'mine.py:lucky'}]", "train.eval_max_new_tokens=1"]
    best = ["train.keep_best=eval/generated/lucky", "train.eval_every=1"]
    return ["llama", *CONSTANT, *scored, *best, f"data.eval={support.write_jsonl('held.jsonl', held_out)}"]


def halves(folder):
    """Return the numbers of the rows that choose, and of the others, which are their scores at step 0."""
    at_start = [record for record in read_jsonl(f"{folder}/held-out-scores.jsonl") if record["step"] == 0]
    return [
        [one["figures"]["eval/generated/lucky"] for one in at_start if ("chooses_best_step" in one) == chooses]
        for chooses in (True, False)
    ]


def test_the_best_step_is_reported_on_prompts_that_did_not_choose_it(train, with_luck, capsys):
    choosing, others = halves(train(*with_luck, "train.steps=1").path)
    assert len(choosing) == len(others) == 6 and not {n // 2 for n in choosing} & {n // 2 for n in others}
    support.write_text("lucky.json", json.dumps(choosing))
    train(*with_luck, "train.steps=2", "output_dir=out")
    summary = train(*with_luck, "train.steps=3", "output_dir=out").summary
    key, unlucky = "eval/generated/lucky", sum(others) / 6
    assert (summary["best_step"], summary["rows_choosing"], summary["eval_changes"][key]["change"]) == (1, 6, 0)
    assert summary["eval_after"][key] == summary["eval_before"][key] == unlucky
    assert "6 other(s) chose the step" in Path("out/report.html").read_text()
    assert forktune(["export", "out", "model"]) == 0
    assert f"{key:<40}{unlucky:>12.4g}{unlucky:>12.4g}" in Path("model/README.md").read_text()

    shutil.copy("held.jsonl", "moved.jsonl")
    assert forktune(["evaluate", "out", "data.eval=moved.jsonl"]) == 0
    assert read_json("out/evaluation.json")["tuned"] == pytest.approx(summary["eval_after"], abs=1e-4)
    assert "6 row(s) are left out of the metrics, as they chose" in capsys.readouterr().err
    assert forktune(["evaluate", "out", "--include-trained"]) == 0
    assert (read_json("out/evaluation-2.json")["rows"], read_json("out/evaluation-2.json")["changes"]) == (12, {})


def test_a_stored_run_that_chose_on_all_rows_goes_on_so_and_gets_its_verdict_from_other_rows(train, with_luck, capsys):
    support.write_text("lucky.json", "[0]")
    train(*with_luck, "train.steps=2", "train.save_every=1", "train.keep_best=null", "output_dir=out")
    stored = Path("out/config.yaml")  # with that key, it is what the second release wrote
    stored.write_text(stored.read_text().replace("keep_best: null", "keep_best: eval/generated/lucky"))
    capsys.readouterr()
    resumed = train(*with_luck, "train.steps=3", "output_dir=out")
    assert (resumed.summary["best_step"], resumed.summary["eval_changes"]) == (1, {})
    assert [one["eval/generated/lucky"] for one in resumed.metrics] == pytest.approx([166 / 12, 77 / 12, 66 / 12])
    assert "no verdict, as the held-out rows chose" in capsys.readouterr().out

    assert forktune(["evaluate", "out"]) == 0 and read_json("out/evaluation.json")["changes"] == {}
    new = [{"prompt": "New", "chosen": "a", "rejected": "b", "number": 50}]
    assert (
        forktune(["evaluate", "out", f"data.eval={support.write_jsonl('more.jsonl', read_jsonl('held.jsonl') + new)}"])
        == 0
    )
    assert read_json("out/evaluation-2.json")["changes"]["eval/generated/lucky"]["start"] == 50


def test_one_held_out_prompt_cannot_both_choose_and_report(train):
    with pytest.raises(InputError, match="Hold out more"):
        train("llama", "train.keep_best=eval/loss", eval_data=[{"prompt": "?", "chosen": "a", "rejected": "b"}] * 2)


def test_a_reward_model_chooses_its_step_by_the_answers_that_it_picks(train):
    scored = [f"eval_rewards=[{support.CHECKSUM}]", "train.eval_max_new_tokens=3", "data.eval=0.5"]
    whole = train("llama", "method=reward", LORA, *scored)
    halved = train("llama", "method=reward", LORA, *scored, "train.keep_best=generated/checksum")
    picks = [
        sorted(
            (one["step"], one["place"].split()[-1], one["response"])
            for one in read_jsonl(run.path / "held-out-scores.jsonl")
        )
        for run in (whole, halved)
    ]
    assert picks[0] == picks[1]


def test_on_step_sees_each_step_and_ends_the_run_finished(train, capsys):
    seen = []
    settings = ["llama", *CONSTANT, "data.eval=0.25", "train.steps=5"]
    ended = train(*settings, "output_dir=out", on_step=lambda step, metrics: seen.append(metrics["loss"]) or step == 3)
    said = capsys.readouterr().err
    assert "step 3 of 5, as on_step returned a true value" in said
    assert said.splitlines()[-1].startswith("Ended early by on_step, at step 3 of 5.")
    expected = train(*settings, "train.steps=3")
    assert ended.metrics == expected.metrics and seen == [one["loss"] for one in ended.metrics]
    close(logprobs(ended.final), logprobs(expected.final), 0)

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
    files = ("out/evaluation.json", "out/evaluation-2.json")
    for path, file, of_step in zip(("out/checkpoints/step-1", "out"), files, expected, strict=True):
        assert forktune(["evaluate", path]) == 0
        assert read_json(file)["tuned"] == pytest.approx(of_step.summary["eval_after"], abs=1e-4)
    assert forktune(["export", "out", "model"]) == 0
    close(logprobs("model", case[0]), logprobs(expected[1].final, case[0]))


def test_a_run_that_starts_from_a_stopped_one_outlives_its_checkpoint(train, capsys):
    first = ["llama", *CONSTANT, "train.steps=4", "train.keep_checkpoints=1", "output_dir=first"]
    with pytest.raises(RunFailure):
        train(*first, on_step=stop_at_2)
    second = train("llama", LORA, "model.name=first")
    expected = train("llama", LORA, f"model.name={train('llama', *CONSTANT).final}")
    train(*first)
    assert not Path("first/checkpoints/step-2").exists()
    close(logprobs(second.final), logprobs(expected.final), 0)
    assert forktune(["generate", str(second.path), "--prompt", "?", "--max-new-tokens", "1"]) == 0
    assert forktune(["export", "first/checkpoints/step-3", "model"]) == 2 and "steps are: 4" in capsys.readouterr().err
    Path("first/checkpoints/step-4/weights.safetensors").write_bytes(b"")
    assert forktune(["export", "first/checkpoints/step-4", "model"]) == 2 and "damaged" in capsys.readouterr().err


@pytest.mark.parametrize("stored", ["format-1", "format-2"])
@pytest.mark.slow
def test_a_stored_runs_checkpoint_is_the_model_that_it_would_end_with(stored):
    shutil.copytree(ROOT / "tests/stored" / stored, ".", dirs_exist_ok=True)
    assert forktune(["export", "run", "model-of-step-2"]) == 0
    run(load_config("run/config.yaml", ["train.steps=2"]))
    close(logprobs("model-of-step-2"), logprobs("run/final"))
