"""A run folder from somebody else runs no code without the user's say."""

import io
import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import transformers

from forktune.engine.cli import main as forktune
from tests.support import PPO, write_text

LEAVES_A_MARK = "open('code-ran', 'w').close()\n"
REWARD = "rewards=[{type: python, function: mine.py:score}]"
GENERATE = ["generate", "theirs", "--prompt", "?", "--max-new-tokens", "1"]


def code_ran():
    has_run = Path("code-ran").exists()
    Path("code-ran").unlink(missing_ok=True)
    return has_run


@pytest.fixture
def with_a_reward(train):
    write_text("mine.py", LEAVES_A_MARK + "score = lambda responses: [0] * len(responses)")
    train("llama", *PPO, REWARD, "data.eval=0.25", "train.steps=1", "output_dir=mine")
    assert code_ran()


def send_to_another_user(copy=shutil.copy2):
    shutil.copytree("mine", "theirs", copy_function=copy)
    shutil.rmtree(".state")


def copy_in_alphabetical_order(source, target):
    """As git does, with new dates."""
    for path in sorted(Path(source).rglob("*")):
        if path.is_file():
            Path(target, path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, Path(target, path.relative_to(source)))


def test_a_run_made_here_needs_no_consent_while_the_users_notes_and_the_code_are_unchanged(with_a_reward, capsys):
    shutil.copytree("mine", "copy")
    assert forktune(["evaluate", "copy"]) == 0 and code_ran()
    assert f"the file {Path('mine.py').resolve()}" in capsys.readouterr().err
    source = Path("mine.py").read_text()
    write_text("mine.py", source + "\n# another file of the same name")
    assert forktune(["evaluate", "mine"]) == 2
    write_text("mine.py", source)
    shutil.rmtree(".state")  # the files are still the very ones that the run wrote, but their times are no consent
    assert forktune(["evaluate", "mine"]) == 2 and not code_ran()


def test_somebody_elses_reward_runs_only_with_consent_which_lasts_until_it_changes(with_a_reward, capsys):
    send_to_another_user()
    copy_in_alphabetical_order("mine", "cloned")
    subprocess.run(["cp", "-r", "mine", "copied"], check=True)  # which may keep the order in which a run writes
    assert [forktune(["evaluate", name]) for name in ("theirs", "cloned", "copied")] == [2, 2, 2]
    assert forktune(["evaluate", "theirs", "rewards.0.scale=2"]) == 2
    said = capsys.readouterr().err
    assert f"the file {Path('mine.py').resolve()}" in said and "--trust-code" in said
    assert forktune(GENERATE) == forktune(["export", "theirs", "out"]) == forktune(["report", "theirs"]) == 0
    assert not code_ran()  # those three have no use for it
    assert forktune(["evaluate", "theirs", REWARD]) == 0 and code_ran()  # the user named the file

    assert forktune(["evaluate", "theirs", "--trust-code"]) == forktune(["evaluate", "theirs"]) == 0 and code_ran()
    write_text("mine.py", Path("mine.py").read_text() + "\n# and more")
    assert forktune(["evaluate", "theirs"]) == 2 and not code_ran()


class Keyboard(io.StringIO):
    def isatty(self):
        return True


def test_on_a_terminal_the_user_is_asked(with_a_reward, monkeypatch):
    send_to_another_user()
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(sys, "stdin", Keyboard("\ny\n"))
    assert forktune(["evaluate", "theirs"]) == 2 and not code_ran()
    assert forktune(["evaluate", "theirs"]) == 0 and code_ran()


def test_somebody_elses_remote_code_runs_only_with_consent(train, tiny, monkeypatch, capsys):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(Path("modules").absolute()))
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "register", Mock())  # or later tests would get its class
    monkeypatch.setattr(sys, "path", list(sys.path))
    train("llama", "model.trust_remote_code=true", "data.eval=0.25", "train.steps=1", "output_dir=mine")
    assert forktune(["export", shutil.copytree("mine", "copy"), "of-a-copy"]) == 0

    shutil.copytree("mine", "theirs")  # the same run, but for the code that it now brings
    source = "import transformers\nclass Net(transformers.LlamaForCausalLM): pass"
    write_text("theirs/final/net.py", LEAVES_A_MARK + source)
    config = json.loads(Path("theirs/final/config.json").read_text())
    config["auto_map"] = {"AutoModelForCausalLM": "net.Net"}
    write_text("theirs/final/config.json", json.dumps(config))
    assert forktune(["export", "theirs", "out"]) == forktune(GENERATE) == forktune(["evaluate", "theirs"]) == 2
    assert not code_ran() and capsys.readouterr().err.count("any code that comes with theirs/final") == 3
    assert forktune([*GENERATE, "--trust-code"]) == 0 and code_ran()
