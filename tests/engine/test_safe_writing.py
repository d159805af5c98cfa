"""Commands overwrite and delete nothing of the user's, and a rerun clears what a kill left."""

import multiprocessing
import signal
import sys
from pathlib import Path

import pytest

from forktune.engine.cli import main as forktune
from forktune.engine.rollouts.local_sampler import LocalSampler
from tests import support
from tests.support import LORA, before_each_call, close, plain_model, read_jsonl, write_text

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
AFTER_THE_WEIGHTS = "forktune.models.io.original_files.restore"
ROLLOUT = "rollout={max_new_tokens: 400, samples_per_prompt: 1}"


def litter():
    return [path for path in Path().rglob(".*") if path.name.endswith((".partial", ".old"))]


def killed(arguments, number, in_call=None, before_renaming_to=None):
    """Run a command in a process that gets a signal at that point, and return its exit status."""

    def work():
        patches = pytest.MonkeyPatch()
        if in_call:
            before_each_call(patches, in_call, lambda: signal.raise_signal(number))

        def renaming(rename):
            def interrupted(source, target):
                if Path(target).absolute() == Path(before_renaming_to).absolute():
                    signal.raise_signal(number)
                return rename(source, target)

            return interrupted

        for name in ("rename", "replace") if before_renaming_to else ():
            patches.setattr(Path, name, renaming(getattr(Path, name)))
        sys.exit(forktune(arguments))

    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join(300)
    return process.exitcode


def assert_is_export_of(run):
    close(plain_model("out").state_dict(), plain_model(run.final).state_dict(), 0)
    assert not litter()


@pytest.mark.parametrize("is_there", [False, True], ids=["new", "empty"])
@pytest.mark.parametrize("name", ["mine.txt", "README.md"])
def test_what_appears_at_out_during_an_export_stays(train, monkeypatch, capsys, is_there, name):
    run = train("llama")
    if is_there:
        Path("out").mkdir()
    before_each_call(monkeypatch, AFTER_THE_WEIGHTS, lambda: write_text(f"out/{name}", "mine"))
    assert forktune(["export", str(run.path), "out"]) == 2 and "Move it away" in capsys.readouterr().err
    assert {path.name: path.read_text() for path in Path("out").iterdir()} == {name: "mine"} and not litter()


@pytest.mark.parametrize("is_there", [False, True], ids=["new", "empty"])
def test_of_two_exports_to_one_place_the_second_is_refused(train, is_there):
    first, second = train("llama"), train("llama", "train.steps=1")
    if is_there:
        Path("out").mkdir()
    statuses = []

    def meanwhile():
        monkeypatch.undo()
        statuses.append(forktune(["export", str(second.path), str(out)]))

    out = Path("out").absolute()
    with pytest.MonkeyPatch.context() as monkeypatch:
        before_each_call(monkeypatch, AFTER_THE_WEIGHTS, meanwhile)
        assert forktune(["export", str(first.path), "out"]) == 0 and statuses == [2]
    assert_is_export_of(first)


@pytest.mark.parametrize("made", ["never", "before", "between"])
def test_a_rerun_clears_a_killed_exports_draft(train, made):
    command = ["export", str((run := train("llama")).path), "out"]
    if made == "before":
        Path("out").mkdir()
    assert killed(command, signal.SIGKILL, AFTER_THE_WEIGHTS) == -signal.SIGKILL and litter()
    if made == "between":
        Path("out").mkdir()
    assert forktune(command) == 0
    assert_is_export_of(run)


def test_a_terminated_export_leaves_nothing(train):
    command = ["export", str(train("llama").path), "out"]
    assert killed(command, signal.SIGTERM, AFTER_THE_WEIGHTS) == 128 + signal.SIGTERM
    assert not litter() and not Path("out").exists()
    Path("out").mkdir()
    assert killed(command, signal.SIGTERM, before_renaming_to="out/config.json") == 128 + signal.SIGTERM
    assert not list(Path("out").iterdir())


def test_an_export_that_was_killed_while_it_filled_a_folder_can_be_repeated(train):
    command = ["export", str((run := train("llama")).path), "out"]
    Path("out").mkdir()
    assert killed(command, signal.SIGKILL, before_renaming_to="out/config.json") == -signal.SIGKILL
    card = Path("out/README.md")
    card.write_text("mine now")
    assert forktune(command) == 2 and card.read_text() == "mine now"
    card.unlink()
    assert Path("out/model.safetensors").exists() and forktune(command) == 0
    assert_is_export_of(run)


def test_the_users_files_in_final_outlive_a_kill_while_it_is_replaced(configure):
    command = ["train", configure(), LORA, "output_dir=out"]
    assert forktune(command) == 0
    mine = ["notes.txt", "adapter_notes.txt", "model-q4.safetensors", "backup/adapter_model.safetensors"]
    for name in mine:
        write_text(f"out/final/{name}", "mine")
    command.append("train.steps=3")
    assert killed(command, signal.SIGKILL, before_renaming_to="out/final") == -signal.SIGKILL
    assert not Path("out/final").exists() and forktune(command) == 0
    assert [Path("out/final", name).read_text() for name in mine] == ["mine"] * 4 and not litter()
    assert support.read_json("out/final/forktune.json")["step"] == 3


def test_a_rerun_of_sample_clears_its_draft_and_takes_its_own_held_out_file(configure):
    command = ["sample", configure(), "out.jsonl", ROLLOUT, "data.eval=0.25"]
    assert killed(command, signal.SIGKILL, before_renaming_to="out.jsonl") == -signal.SIGKILL
    assert Path("out-held-out.jsonl").exists() and forktune(command) == 0
    assert read_jsonl("out.jsonl") and not litter()


@pytest.mark.parametrize("name", ["out.jsonl", "out-held-out.jsonl"])
def test_sample_keeps_a_file_that_appears_meanwhile_and_its_own_answers(configure, name):
    command = ["sample", configure(), "out.jsonl", ROLLOUT, "data.eval=0.25"]
    with pytest.MonkeyPatch.context() as patches:
        before_each_call(patches, "forktune.engine.commands.sampling._resume", lambda: write_text(name, "mine"))
        assert forktune(command) == 2
    assert Path(name).rename("moved").read_text() == "mine"
    with support.counted(LocalSampler, "sample") as rollouts:
        assert forktune(command) == 0 and not rollouts.called
    assert not litter()
