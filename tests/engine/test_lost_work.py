"""Whatever ends a run, its finished steps are saved, and the way on that it names works."""

import errno
import itertools
import json
import multiprocessing
import re
import signal
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import transformers

from forktune import InputError, load_config, run
from forktune.engine.cli import main as forktune
from forktune.engine.errors import RunFailure, Stopped
from forktune.engine.methods.offline import OfflineMethod
from forktune.engine.store.folder import RunFolder
from forktune.engine.store.folder import saved_steps as steps_in
from forktune.models.scoring.scorer import ScoringModel
from forktune.models.start_weights import StartWeights
from tests import support
from tests.rewards import checksum
from tests.support import GRPO, LORA, PPO, SGD, Run, assert_same_run, at_update, close, pairs, write_text

STATEFUL_PPO = ("llama", *PPO, "ppo.scale_scores=true", "kl.horizon=10", "train.steps=3")


def saved_steps():
    return steps_in(Path("out/checkpoints"))


def reward_that(action, at_call):
    """Return a reward that calls `action` at one of its calls, and the list of its calls."""
    calls = []

    def judge(responses):
        calls.append(responses)
        if len(calls) == at_call:
            action()
        return checksum(responses)

    return judge, calls


def raise_twice(number):
    for _ in range(2):
        signal.raise_signal(number)
    pytest.fail("the second signal should have ended the wait")


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: 1 / 0, InputError, r"In the batch of run0.jsonl, line \d; .* raised ZeroDivisionError"),
        (sys.exit, RunFailure, "the reward judge raised SystemExit"),
        (lambda: raise_twice(signal.SIGTERM), Stopped, "Stopped"),
    ],
    ids=["raises", "exits", "hangs until a second signal"],
)
def test_a_reward_that_ends_the_run_loses_no_step_and_is_not_called_again(train, action, error, message):
    judge, calls = reward_that(action, at_call=3)
    with pytest.raises(error, match=f"{message}.*\nThe run is saved at step 2, and the same command resumes it"):
        train(*STATEFUL_PPO, "output_dir=out", rewards=[judge])
    assert len(calls) == 3 and saved_steps() == [2]
    resumed = train(*STATEFUL_PPO, "output_dir=out", rewards=[judge])
    assert len(calls) == 4
    assert_same_run(resumed, train(*STATEFUL_PPO, rewards=[judge]))


@pytest.mark.parametrize(
    ("source", "key"),
    [
        ("def mine(responses): raise SystemExit(0)", "rewards=[{type: python, function: mine.py:mine}]"),
        ("def mine(responses): raise SystemExit(0); yield", "rewards=[{type: python, function: mine.py:mine}]"),
        ("raise SystemExit(0)", "rewards=[{type: python, function: mine.py:mine}]"),
        ("def mine(policy_chosen): raise SystemExit(0)", "loss.name=mine.py:mine"),
    ],
)
def test_an_exit_in_the_users_code_is_a_failure(configure, capsys, source, key):
    write_text("mine.py", source)
    assert forktune(["train", configure(), *(PPO if "rewards" in key else ()), key]) == 1
    assert re.search(r"SystemExit: 0 \(.*mine.py, line 1\)", capsys.readouterr().err)


def test_the_methods_state_is_saved_as_it_was_after_the_last_finished_step(train, monkeypatch):
    with monkeypatch.context() as patched, pytest.raises(RunFailure, match="saved at step 1"):
        at_update(patched, 5, lambda: float("nan"))  # the first of step 2, whose scores are in the moments already
        train(*STATEFUL_PPO, "output_dir=out")
    assert_same_run(train(*STATEFUL_PPO, "output_dir=out"), train(*STATEFUL_PPO))


def test_weights_from_the_middle_of_a_step_are_not_saved(train, monkeypatch):
    at_update(monkeypatch, 10, lambda: float("nan"))  # the second of step 3
    with pytest.raises(RunFailure, match=r"Step 2 could not be saved \(its weights.*The same command starts again"):
        train(*STATEFUL_PPO, "output_dir=out")
    assert saved_steps() == []


def test_a_second_signal_between_a_steps_updates_lets_it_finish(train, monkeypatch, capsys):
    at_update(monkeypatch, 6, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)] and None)
    with pytest.raises(Stopped, match="saved at step 2"):
        train(*STATEFUL_PPO, "output_dir=out")
    assert "A third signal stops now" in capsys.readouterr().err


@pytest.mark.parametrize(("method", "is_replaced"), [("dpo", False), ("mdpo", False), ("dpo", True)])
def test_a_picture_that_vanishes_or_changes_stops_the_run_until_it_is_put_back(
    configure, monkeypatch, capsys, method, is_replaced
):
    rows = [pair | {"image": support.picture(number)} for number, pair in enumerate(pairs(count=4))]
    command = ["train", configure("llava", rows), f"method={method}", LORA, "train.batch_size=1", "data.shuffle=false"]

    def take_away():
        Path("3.png").rename("elsewhere.png")
        if is_replaced:
            Path(support.picture(9)).rename("3.png")

    at_update(monkeypatch, 1, take_away)
    assert forktune([*command, "output_dir=out"]) == 2
    assert re.search(r"line 4: image .*3.png.* Put .*back.\nThe run is saved at step 3", capsys.readouterr().err)
    Path("elsewhere.png").replace("3.png")
    assert forktune([*command, "output_dir=out"]) == forktune([*command, "output_dir=whole"]) == 0
    assert_same_run(Run("out"), Run("whole"))


@pytest.mark.parametrize(("failing", "step"), [(2, 2), (3, 3)], ids=["on the way", "the last"])
def test_an_evaluation_that_fails_is_repeated_without_its_step(train, monkeypatch, failing, step):
    settings, calls = ("llama", "data.eval=0.25", "train.steps=3", "train.eval_every=2"), itertools.count(1)
    support.before_each_call(
        monkeypatch, f"{OfflineMethod.__module__}.OfflineMethod.evaluate", lambda: 1 / (next(calls) - failing)
    )
    with pytest.raises(ZeroDivisionError, match=f"saved at step {step}"):
        train(*settings, "output_dir=out")
    with support.counted(OfflineMethod, "step") as steps:
        resumed = train(*settings, "output_dir=out")
    whole = train(*settings)
    assert_same_run(resumed, whole)
    assert steps.call_count == 3 - step and resumed.summary["eval_after"] == whole.summary["eval_after"]


@pytest.mark.parametrize(("save_every", "where"), [("auto", "starts again"), ("1", "goes back to step 1")])
def test_a_run_that_blew_up_goes_on_with_the_lower_rate_that_it_advises(
    configure, monkeypatch, capsys, save_every, where
):
    command = ["train", configure(), *SGD, "train.steps=4", f"train.save_every={save_every}", "output_dir=out"]
    step, calls = torch.optim.SGD.step, itertools.count(1)

    def ruinous(optimizer):
        step(optimizer)
        if next(calls) == 2:
            optimizer.param_groups[0]["params"][0].data.fill_(torch.inf)

    monkeypatch.setattr(torch.optim.SGD, "step", ruinous)
    assert forktune(command) == forktune(command) == 1  # its saved weights are of no use
    lower_rate = re.search(rf"such as (\S+), with which the run {where}", capsys.readouterr().err)[1]
    assert lower_rate == "train.learning_rate=0.001" and forktune([*command, lower_rate]) == 0
    first_rate = 0.001 if save_every == "auto" else 0.01
    assert [metrics["learning_rate"] for metrics in Run("out").metrics] == [first_rate, 0.001, 0.001, 0.001]
    changes = json.loads(Path("out/run.json").read_text())["learning_rate_changes"]
    assert changes == ([] if save_every == "auto" else [{"after_step": 1, "from": 0.01, "to": 0.001}])
    assert forktune([*command, "train.steps=5", "train.learning_rate=1e-4"]) == 2  # only after such a failure


@pytest.mark.parametrize("content", ['{"status": "done"}', "[1]", '{"format": 1}'])
def test_another_tools_run_json_or_sweep_json_is_not_overwritten(configure, capsys, content):
    for command, name in ((["train"], "run.json"), (["sweep", "--over", "seed", "1", "2"], "sweep.json")):
        path = Path(write_text(f"{command[0]}/{name}", content))
        assert forktune([command[0], configure(), f"output_dir={path.parent}", *command[1:]]) == 2
        assert f"its {name} would be overwritten" in capsys.readouterr().err and path.read_text() == content


def test_the_references_swap_allocates_nothing_and_is_exact(monkeypatch):
    monkeypatch.setattr("forktune.models.start_weights._SPARE_VALUES", 8)
    parameters = [torch.randn(5, 3), torch.randn(10, 2).T, torch.randn(11), torch.tensor(1.0)]
    at_start, start_weights = [one.clone() for one in parameters], StartWeights(parameters)
    trained = [one.add_(1).clone() for one in parameters]
    with torch.profiler.profile(profile_memory=True) as profile, start_weights.swapped_in():
        pass
    assert all(event.cpu_memory_usage <= 0 for event in profile.events())
    with pytest.raises(torch.OutOfMemoryError), start_weights.swapped_in():
        close(parameters, at_start, 0)
        raise torch.OutOfMemoryError
    close(parameters, trained, 0)


def test_a_swap_that_is_cut_short_stops_the_run_unsaved_and_uncached(train, monkeypatch):
    calls = itertools.count(1)
    swap = StartWeights._swap

    def cut_short(self):
        if next(calls) == 3:  # on the way in, in step 2
            self._pairs = [*self._pairs[:3], (None, None)]
        swap(self)

    with monkeypatch.context() as patched, pytest.raises(AttributeError, match="Step 1 could not be saved"):
        patched.setattr(StartWeights, "_swap", cut_short)
        train("llama", "output_dir=out")
    cached = [line for path in Path(".cache/scores").glob("*/*") for line in path.read_text().splitlines() if line]
    assert saved_steps() == [] and len(cached) == 4  # the rows of step 1


@pytest.mark.parametrize("where", ["sampling", "scoring", "the update"])
def test_a_group_of_samples_that_does_not_fit_in_memory_is_split(train, monkeypatch, capsys, where):
    settings = ("llama", *GRPO, *SGD, "rollout.samples_per_prompt=8", "train.batch_size=1", "train.steps=1")
    expected, forward, decode_step = train(*settings), ScoringModel.forward, ScoringModel.decode_step

    def limited_forward(self, forks, *more, **named):
        if torch.is_grad_enabled() == (where == "the update") and any(len(fork.answers) > 4 for fork in forks):
            raise torch.OutOfMemoryError
        return forward(self, forks, *more, **named)

    def limited_decode_step(self, network, arguments):
        if len(arguments["input_ids"]) > 4:
            raise torch.OutOfMemoryError
        return decode_step(self, network, arguments)

    monkeypatch.setattr(
        ScoringModel, *(("decode_step", limited_decode_step) if where == "sampling" else ("forward", limited_forward))
    )
    found = train(*settings)
    close(found.weights, expected.weights, 1e-6)
    assert [sample["response"] for sample in found.samples] == [sample["response"] for sample in expected.samples]
    assert "repeating the work" in capsys.readouterr().err


def test_a_reward_model_takes_fewer_texts_when_memory_runs_out_or_names_what_to_change(train, tiny, monkeypatch):
    settings = (
        "llama",
        *PPO,
        "train.steps=1",
        f"rewards=[{{type: classifier, name: {tiny('classifier')}, target: 1}}]",
    )
    kind = type(transformers.AutoModelForSequenceClassification.from_pretrained(tiny("classifier")))
    expected, forward, room = train(*settings), kind.forward, 1

    def limited(self, input_ids, **more):
        if len(input_ids) > room:
            raise torch.OutOfMemoryError
        return forward(self, input_ids, **more)

    monkeypatch.setattr(kind, "forward", limited)
    close(*([sample["reward"] for sample in one.samples] for one in (train(*settings), expected)))
    room = 0
    with pytest.raises(RunFailure, match=r"single input of the reward.*smaller reward model"):
        train(*settings)


def test_memory_that_runs_out_in_placing_names_what_to_change(train, monkeypatch):
    monkeypatch.setattr("forktune.models.placement.place", Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(RunFailure, match=r"Out of memory while loading the models.*train\.shard=true"):
        train("llama")


def test_a_full_disk_while_the_processor_is_saved_is_a_message_and_the_run_then_ends(configure, monkeypatch, capsys):
    command = ["train", configure(), "output_dir=out"]
    with monkeypatch.context() as patched:
        # The tokenizer's own error, which is neither an OSError nor a class of its own.
        patched.setattr(
            transformers.PreTrainedTokenizerBase,
            "save_pretrained",
            lambda tokenizer, folder, **options: tokenizer.backend_tokenizer.save("/dev/full"),
        )
        assert forktune(command) == 1 and "The disk is full" in capsys.readouterr().err
    with support.counted(OfflineMethod, "step") as steps:
        assert forktune(command) == 0
    assert not steps.called and [metrics["step"] for metrics in Run("out").metrics] == [1, 2]


def test_an_export_fills_a_mount_point(train, monkeypatch):
    finished, rename = train("llama"), Path.rename
    Path("disk/lost+found").mkdir(parents=True)

    def as_on_a_mount(source, target):
        if "disk" in (source.name, Path(target).name):
            raise OSError(errno.EBUSY, "Device or resource busy")
        if ("disk" in source.parts) != ("disk" in Path(target).parts):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", as_on_a_mount)
    assert forktune(["export", str(finished.path), "disk"]) == 0 and not list(Path("disk").glob(".*"))
    close(support.plain_model("disk").state_dict(), support.plain_model(finished.final).state_dict(), 0)


@pytest.mark.parametrize("method", [("method=reward",), (LORA,)], ids=str)
def test_a_truncated_final_is_named_and_can_be_written_again(configure, capsys, method):
    config = load_config(configure(), [*method, "output_dir=out", "data.eval=0.25", "train.eval_samples=0"])
    run(config)
    files = {path: path.read_bytes() for path in Path("out/final").iterdir()}
    unread = ("generation_config.json", "base_fingerprint.txt", "chat_template.jinja", "README.md")
    commands = itertools.cycle([["export", "out", "new"], ["generate", "out", "--prompt", "?"], ["evaluate", "out"]])
    for path in sorted(path for path in files if path.name not in unread):
        path.write_bytes(files[path][: len(files[path]) // 2])
        assert forktune(next(commands)) == 2 and f"{path} is damaged or cut short" in capsys.readouterr().err
        path.write_bytes(files[path])
    Path("out/final").rename("damaged")
    run(config)
    assert {path: path.read_bytes() for path in Path("out/final").iterdir()} == files


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_child_that_a_reward_forks_can_still_be_terminated(train):
    def judge(responses):
        context = multiprocessing.get_context("fork")
        is_running = context.Event()
        child = context.Process(target=lambda: is_running.set() or time.sleep(60), daemon=True)
        child.start()
        is_running.wait(60)
        child.terminate()
        child.join(30)
        return [child.exitcode] * len(responses)

    assert train("llama", *PPO, "train.steps=1", rewards=[judge]).metrics[0]["reward/judge"] == -signal.SIGTERM


def test_a_log_that_cannot_be_written_loses_no_step(train, monkeypatch):
    at_update(
        monkeypatch, 2, lambda: monkeypatch.setattr(RunFolder, "append", Mock(side_effect=OSError(errno.EIO, "I/O")))
    )
    with pytest.raises(OSError, match="saved at step 2"):
        train("llama", "train.steps=4")


def test_an_extended_run_that_blew_up_with_nothing_to_go_back_to_is_told_to_start_from_final(train, monkeypatch):
    settings = ("llama", "train.save_every=1", "train.keep_checkpoints=1", "output_dir=out")
    train(*settings, "train.steps=1")
    at_update(monkeypatch, 2, lambda: float("nan"))
    with pytest.raises(
        RunFailure, match=r"start a new run with a lower train\.learning_rate and model\.name=out/final"
    ):
        train(*settings, "train.steps=4")
