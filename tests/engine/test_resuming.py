"""A run is never lost, and never overwritten."""

import errno
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from forktune.engine import InputError, load_config, run
from forktune.engine import train as train_command
from forktune.engine.commands import parsing
from forktune.engine.errors import RunFailure, Stopped
from forktune.engine.store import checkpoints
from forktune.engine.store.folder import RunFolder
from forktune.models.scoring.scorer import ScoringModel
from tests import support
from tests.support import GRPO, LORA, MODPO, PPO, SGD, Run, assert_same_run, at_update, close, pairs

STATEFUL_PPO = (*PPO, "ppo.scale_scores=true", "kl.horizon=10", "rewards=[{type: python, function: mine.py:score}]")
METHODS = {
    "dpo": ("llama", "model.lora={dropout: 0.2}"),
    "mdpo": ("llava", "method=mdpo", LORA, "model.train_projector=true"),
    "modpo": ("llama", *MODPO),
    "ppo": ("qwen2_audio", *STATEFUL_PPO, LORA),
}
CONSTANT = ("train.schedule=constant", "train.batch_size=3")


@pytest.fixture(autouse=True)
def reward_file():
    support.write_text("mine.py", "def score(responses):\n    return [sum(map(ord, text)) % 7 for text in responses]")


@pytest.mark.parametrize(
    "method", [*METHODS.values(), ("llama", *GRPO), ("llama", "method=sft"), ("llama", "method=reward")], ids=str
)
def test_two_and_two_steps_equal_four(train, method):
    train(*method, *CONSTANT, "train.steps=2", "output_dir=out")
    assert_same_run(
        train(*method, *CONSTANT, "train.steps=4", "output_dir=out"), train(*method, *CONSTANT, "train.steps=4")
    )


def run_until_killed(config, calls, counts):
    """Die by SIGKILL at a given call, among those whose code `counts`."""

    def count(frame, event, argument):
        nonlocal calls
        if counts(frame.f_code) and not (calls := calls - 1):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.settrace(count)
    run(config)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("name", METHODS)
def test_killed_at_arbitrary_moments_a_run_ends_with_the_same_bits(configure, name, monkeypatch):
    family, *overrides = METHODS[name]
    file, settings = (
        configure(family),
        [*overrides, "train.steps=6", "train.save_every=2", "data.eval=0.25", "train.encoder_cache_gb=0"],
    )
    run(load_config(file, [*settings, "output_dir=whole"]))
    monkeypatch.setenv("FORKTUNE_CACHE", str(Path("cold").absolute()))
    config, rng, kills = load_config(file, [*settings, "output_dir=out"]), random.Random(name), 0
    engine = str(Path(train_command.__file__).parent)
    plan = [(2, lambda code: code is checkpoints.save_file.__code__)]  # between a checkpoint's two files
    plan += [(rng.randint(100, 500) * n, lambda code: code.co_filename.startswith(engine)) for n in range(1, 60)]
    for calls, counts in plan:
        process = multiprocessing.get_context("fork").Process(target=run_until_killed, args=(config, calls, counts))
        process.start()
        process.join()
        if not kills:
            assert list(Path("out/checkpoints").glob(".step-2.*.partial/*")), "the first kill should be in mid-save"
        kills += process.exitcode == -signal.SIGKILL
        if Path("out/summary.json").exists():
            break
    assert kills >= 3
    assert_same_run(Run("out"), Run("whole"))
    assert not list(Path("out").rglob("*.partial"))
    assert {path.name for path in Path("whole/checkpoints").iterdir()} == {"step-4", "step-6"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_and_stops(train, monkeypatch, number, request):
    before = signal.signal(number, signal.default_int_handler)  # the tests may be running under nohup
    request.addfinalizer(lambda: signal.signal(number, before))
    at_update(monkeypatch, 2, lambda: signal.raise_signal(number))
    with pytest.raises(Stopped, match="saved at step 2"):
        train("llama", "train.steps=4", "output_dir=out")
    assert Path("out/checkpoints/step-2").exists() and not Path("out/final").exists()
    assert_same_run(train("llama", "train.steps=4", "output_dir=out"), train("llama", "train.steps=4"))


def test_refusals_leave_the_folder_as_it_was(train, tiny):
    def contents():
        return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file() and path.name != ".lock"}

    train("llama", "output_dir=out")
    before, longer = contents(), ("llama", "output_dir=out", "train.epochs=2")
    with pytest.raises(InputError, match="finished after 2 steps"):
        train("llama", "output_dir=out")
    with pytest.raises(InputError, match=r"loss\.beta was None, and is now 0\.2"):
        train(*longer, "loss.beta=0.2")
    with pytest.raises(InputError, match="training data had other content"):
        train(*longer, rows=pairs()[::-1])
    with pytest.raises(InputError, match="starting model's weights had other content"):
        train(*longer, f"model.name={tiny('dropout')}")
    with RunFolder("out").locked(), pytest.raises(InputError, match="Another run is using out"):
        train(*longer)
    with pytest.raises(InputError, match="is not a run"):
        train("llama", f"output_dir={Path(support.write_text('mine/config.yaml', 'x')).parent}")
    assert contents() == before


def test_training_from_the_saved_config_repeats_the_run(train):
    first = train("llava", "method=mdpo", LORA)
    run(load_config(first.path / "config.yaml", ["output_dir=again"]))
    assert_same_run(Run("again"), first)


def test_a_damaged_checkpoint_is_passed_over(train, capsys):
    settings = ("llama", *CONSTANT, "train.save_every=1")
    train(*settings, "train.steps=3", "output_dir=out")
    weights = Path("out/checkpoints/step-3/weights.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + b"oops")
    assert_same_run(train(*settings, "train.steps=4", "output_dir=out"), train(*settings, "train.steps=4"))
    assert "step-3 is damaged" in capsys.readouterr().err
    for state in Path("out/checkpoints").glob("*/state.json"):
        state.write_text(json.dumps({"format": 3}))
    with pytest.raises(InputError, match=r"has format 3.*Upgrade"):
        train(*settings, "train.steps=5", "output_dir=out")


def test_a_full_disk_and_a_loss_that_is_not_finite_leave_the_last_checkpoint(train, configure, monkeypatch, capsys):
    settings, save_file = ["train.steps=4", "train.save_every=1", "output_dir=out"], checkpoints.save_file

    def until_full(tensors, path):
        if "step-2" in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")
        save_file(tensors, path)

    with monkeypatch.context() as patched:
        patched.setattr(checkpoints, "save_file", until_full)
        assert parsing.exit_status(train_command.main, [configure(), *settings]) == 1
        assert "The disk is full" in capsys.readouterr().err
    at_update(monkeypatch, 2, lambda: float("nan"))
    with pytest.raises(RunFailure, match="The loss is nan"):
        train("llama", *settings)
    assert_same_run(train("llama", *settings), train("llama", "train.steps=4"))


@pytest.mark.parametrize("with_gradient", [True, False])
@pytest.mark.parametrize("method", [(), (*PPO, "ppo.minibatch_size=4")], ids=["dpo", "ppo"])
def test_out_of_memory_halves_the_micro_batch_or_names_a_setting(train, monkeypatch, capsys, method, with_gradient):
    expected, forward, room = train("llama", *method, *SGD), ScoringModel.forward, 45
    shutil.rmtree(".cache")

    def limited(self, forks, *more, **named):
        if torch.is_grad_enabled() == with_gradient and sum(fork.tokens for fork in forks) > room:
            raise torch.OutOfMemoryError
        return forward(self, forks, *more, **named)

    monkeypatch.setattr(ScoringModel, "forward", limited)
    close(train("llama", *method, *SGD).weights, expected.weights, 1e-6)
    assert "repeating the work" in capsys.readouterr().err
    room = 5
    if with_gradient:
        with pytest.raises(RunFailure, match=r"on a single row.*gradient_checkpointing"):
            train("llama", *method)


def test_resuming_notices_other_rewards(train, capsys):
    settings = ("llama", *STATEFUL_PPO, "output_dir=out")
    train(*settings, rewards=[lambda prompts: [0] * len(prompts)])
    with pytest.raises(InputError, match="reward functions from Python"):
        train(*settings, "train.steps=3")
    support.write_text("mine.py", "def score(responses):\n    return [1] * len(responses)")
    train(*settings, "train.steps=3", rewards=[lambda prompts: [0] * len(prompts)])
    assert "The code in mine.py has changed" in capsys.readouterr().err


def test_a_models_folder_is_no_output_dir(train, tiny):
    with pytest.raises(InputError, match="is a model's folder"):
        train("llama", f"output_dir={shutil.copytree(tiny('llama'), 'model')}")


def test_a_step_is_not_repeated_when_memory_runs_out_in_the_optimizer(train, monkeypatch):
    out_of_memory = Mock(side_effect=torch.OutOfMemoryError)
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda self: out_of_memory())
    with pytest.raises(RunFailure, match="outside the forward and backward passes"):
        train("llama")
    assert out_of_memory.call_count == 1


def test_a_run_may_name_the_dtype_that_it_left_to_the_device(train):
    train("llama", "train.steps=1", "output_dir=out")
    assert train("llama", "train.steps=2", "output_dir=out", "model.dtype=bfloat16").summary["steps"] == 2
    with pytest.raises(InputError, match=r"model\.dtype was 'bfloat16'"):
        train("llama", "train.steps=3", "output_dir=out", "model.dtype=float32")


def test_a_checkpoint_that_cannot_be_read_now_is_not_passed_over(train, monkeypatch):
    settings = ("llama", *CONSTANT, "train.save_every=1", "output_dir=out")
    train(*settings, "train.steps=2")
    monkeypatch.setattr("forktune.engine.store.checkpoints._digest_of", Mock(side_effect=OSError(errno.EIO, "NFS")))
    with pytest.raises(OSError, match="NFS"):
        train(*settings, "train.steps=3")


def test_the_keys_that_a_config_takes_from_its_run_are_named(train, configure, capsys):
    train("llama", "train.max_grad_norm=7", "output_dir=out")
    load_config(configure(), ["output_dir=out"])
    assert "out holds a run, so these keep its values: train.max_grad_norm." in capsys.readouterr().err
