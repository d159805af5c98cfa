"""Two real processes on loopback against one."""

import contextlib
import functools
import gc
import itertools
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch

from forktune.data.fork import Fork
from forktune.engine import interruptions, load_config, run
from forktune.engine.cli import main as forktune
from forktune.engine.distributed.process_group import ProcessGroup
from forktune.engine.distributed.updater import Updater
from forktune.engine.errors import PeerFailure, Stopped
from forktune.engine.store import checkpoints
from forktune.engine.store.folder import saved_steps
from forktune.models.placement import local
from tests import support
from tests.engine.ranks import free_port, on_two_ranks
from tests.engine.test_precision import starting_at
from tests.support import (
    GRPO,
    LORA,
    MODPO,
    PPO,
    ROOT,
    SGD,
    VARIED_REWARD,
    Run,
    assert_same_run,
    close,
    plain_model,
    write_text,
)

pytestmark = pytest.mark.slow

# Seven rows train in batches of 3, 3 and 1: some ranks get only text, fewer micro-batches, or nothing at all.
COMMON = [*SGD, "train.batch_size=3", "train.micro_batch_tokens=40", "data.eval=0.3"]
CASES = {
    "dpo": ("llava", "model.train_projector=true", "model.train_encoder=true", "train.max_grad_norm=0.5"),
    "mdpo": ("idefics2", "method=mdpo", LORA, "train.layout=padded"),
    "modpo": ("llama", *MODPO, LORA, "train.gradient_checkpointing=true"),
    "sft": ("gpt2", "method=sft"),
    "reward": ("llava", "method=reward", LORA),
    "ppo": ("qwen2_audio", *PPO, VARIED_REWARD, LORA, "model.train_projector=true"),
    "grpo": ("llama", *GRPO, "rollout.max_new_tokens=24"),
    # At the usual rate this twin makes rounding a hundred times larger in two steps, in either layout.
    "hybrid": ("qwen3_5_text", *GRPO, LORA, "train.gradient_checkpointing=true", "train.learning_rate=1e-3"),
    "experts": ("mixtral", "model.lora={r: 4, experts: true}"),
    "tokens": ("llama3", "model.lora={r: 4, use_dora: true, tokens: [y, '</s>']}", "train.gradient_checkpointing=true"),
    "tower": ("llava", "model.lora={r: 4, encoder: true, tokens: [y]}"),
}


def write_cases(configure):
    files = {
        name: (configure(family, support.pairs(family, 10)), [*COMMON, *own]) for name, (family, *own) in CASES.items()
    }
    files["adam"] = configure(), ["train.schedule=constant", "train.batch_size=3", "train.learning_rate=1e-4"]
    files["kto"] = configure(rows=support.labelled(count=10)), [*COMMON, "method=kto", "train.learning_rate=0.1"]
    files["rankings"] = configure(rows=support.ranked(count=10)), [*COMMON, "data.pairs=all"]
    return files


def train_all(configs, rank):
    """Also note how much of the weights this rank held."""
    step = Updater.step

    def noting(self, loss):
        parameters = list(self.policy.scorer.parameters())
        share = sum(local(p).numel() for p in parameters) / sum(p.numel() for p in parameters)
        Path(config.output_dir, f"held-by-{rank}").write_text(str(share))
        return step(self, loss)

    Updater.step = noting
    for config in configs:
        run(config)
        gc.freeze()  # as in conftest.py


@pytest.fixture(
    scope="module",
    params=[pytest.param(name == "fsdp", id=name, marks=pytest.mark.xdist_group(name)) for name in ("ddp", "fsdp")],
)
def trained_on_two(request, tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("ranks")
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patched:
        patched.setenv("FORKTUNE_CACHE", str(folder / ".cache"))
        patched.setenv("XDG_STATE_HOME", str(folder / ".state"))
        files = write_cases(support.config_writer(tiny))
        sharding = f"train.shard={json.dumps(request.param)}"
        configs = [
            load_config(file, [*overrides, sharding, f"output_dir=two/{name}"])
            for name, (file, overrides) in files.items()
        ]
        assert on_two_ranks(functools.partial(train_all, configs)) == [0, 0]
    return folder, files, request.param


@pytest.mark.parametrize("name", [*CASES, "adam", "kto", "rankings"])
def test_two_processes_match_one_and_resume_on_one(trained_on_two, name, monkeypatch):
    folder, files, shard = trained_on_two
    monkeypatch.chdir(folder)
    file, overrides = files[name]
    run(load_config(file, [*overrides, f"output_dir=one/{name}"]))
    one, two = Run(f"one/{name}"), Run(f"two/{name}")
    close(two.weights, one.weights, 1e-5)
    close(plain_model(two.final).state_dict(), plain_model(one.final).state_dict(), 1e-5)
    for found, expected in zip(two.metrics, one.metrics, strict=True):
        # An accuracy is a comparison of two numbers that are equal, up to rounding, before the first update.
        assert {k: v for k, v in found.items() if "accuracies" not in k} == pytest.approx(
            {k: v for k, v in expected.items() if "accuracies" not in k}, abs=1e-4, rel=1e-4
        )
    assert [s["response"] for s in two.samples] == [s["response"] for s in one.samples]
    held = [float((two.path / f"held-by-{rank}").read_text()) for rank in (0, 1)]
    assert held == pytest.approx([0.5, 0.5] if shard else [1, 1], abs=0.02)
    for where in ("one", "two"):
        run(load_config(file, [*overrides, "train.steps=4", f"output_dir={where}/{name}"]))
    close(two.weights, one.weights, 1e-5)


ADAM = [
    "train.shard=true",
    "train.schedule=constant",
    "train.learning_rate=1e-4",
    "train.steps=4",
    "train.save_every=1",
]


def test_a_sharded_run_that_is_killed_in_a_save_resumes_on_one_rank_and_on_two(configure, monkeypatch):
    monkeypatch.setattr("forktune.engine.store.shards._BYTES_A_FILE", 100_000)
    file = configure()

    def killed_in_the_third_save(rank):
        run(load_config(file, [*ADAM, "output_dir=whole"]))
        digest_of = checkpoints._digest_of

        def dying(path):
            if ".step-3." in str(path):
                os.kill(os.getpid(), signal.SIGKILL)
            return digest_of(path)

        checkpoints._digest_of = dying
        run(load_config(file, [*ADAM, "output_dir=two"]))

    assert on_two_ranks(killed_in_the_third_save) == [-signal.SIGKILL] * 2
    assert list(Path("two/checkpoints").glob(".step-3.*.partial/shard-*"))
    saved = Path("two/checkpoints/step-2")
    assert json.loads((saved / "state.json").read_text())["format"] == 2
    sizes = [sum(path.stat().st_size for path in saved.glob(f"shard-0000{rank}-*")) for rank in (1, 2)]
    half = 12 * sum(weight.numel() for weight in Run("whole").weights.values()) / 2
    assert len(list(saved.iterdir())) > 3 and sizes == pytest.approx([half, half], rel=0.1)

    shutil.copytree("two", "one")
    assert on_two_ranks(lambda rank: run(load_config(file, [*ADAM, "output_dir=two"]))) == [0, 0]
    assert_same_run(Run("two"), Run("whole"))
    run(load_config(file, [*ADAM, "output_dir=one"]))
    close(Run("one").weights, Run("whole").weights, 1e-6)
    assert not list(Path().rglob("*.partial"))


@pytest.mark.parametrize(("stored", "shard"), [("format-1", "true"), ("format-1", "false"), ("format-2", "true")])
def test_a_stored_run_resumes_on_two_ranks(stored, shard):
    shutil.copytree(ROOT / "tests/stored" / stored, ".", dirs_exist_ok=True)
    config = load_config("run/config.yaml", ["train.steps=4", f"train.shard={shard}"])
    assert on_two_ranks(lambda rank: run(config)) == [0, 0]
    support.assert_same_metrics(Run("run").metrics, support.read_jsonl("metrics-of-four-steps.jsonl"))


FAILS_ON_RANK_1 = """
import itertools, os
calls = itertools.count(1)
def score(responses):
    if next(calls) == 3 and os.environ["RANK"] == "1" and os.path.exists("judge-is-down"):
        raise ConnectionError("the judge is down")
    return [sum(map(ord, text)) % 7 for text in responses]
"""


@pytest.mark.parametrize("shard", ["false", "true"])
def test_a_reward_that_fails_on_one_rank_loses_no_step(configure, shard, capfd):
    write_text("mine.py", FAILS_ON_RANK_1)
    settings = [configure(), *PPO, "rewards=[{type: python, function: mine.py:score}]", "train.steps=3"]
    settings.append(f"train.shard={shard}")
    write_text("judge-is-down", "")
    statuses = on_two_ranks(lambda rank: sys.exit(forktune(["train", *settings, "output_dir=out"])))
    said = capfd.readouterr().err
    assert statuses == [1, 2] and "the judge is down" in said and "saved at step 2" in said
    assert saved_steps(Path("out/checkpoints")) == [2]
    Path("judge-is-down").unlink()
    configs = [load_config(settings[0], [*settings[1:], f"output_dir={name}"]) for name in ("out", "whole")]
    assert on_two_ranks(lambda rank: [run(config) for config in configs]) == [0, 0]
    assert_same_run(Run("out"), Run("whole"))


def test_a_signal_to_one_rank_saves_and_stops_both(configure, monkeypatch):
    support.at_update(monkeypatch, 2, lambda: os.environ["RANK"] == "1" and signal.raise_signal(signal.SIGTERM))
    command = ["train", configure(), "train.shard=true", "train.steps=4", "output_dir=out"]
    assert on_two_ranks(lambda rank: sys.exit(forktune(command))) == [128 + signal.SIGTERM] * 2
    assert saved_steps(Path("out/checkpoints")) == [2]


def test_torchrun_starts_it(configure):
    launcher = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    done = support.command(
        *launcher, "-m", "forktune", "train", configure(), "train.shard=true", "output_dir=out", timeout=300
    )
    assert done.returncode == 0, done.stderr[-6000:]
    assert (Run("out").summary["processes"], Run("out").summary["sharded"]) == (2, True)


def test_second_signals_that_find_one_rank_in_a_reward_and_one_in_an_exchange_save_the_run(configure):
    config = load_config(configure(), [*PPO, "train.shard=true", "train.steps=4", "output_dir=out"])

    def stopped(rank):
        interruptions._ECHO_SECONDS = 0
        calls, reduce = itertools.count(1), ProcessGroup._reduce

        def signal_twice():
            for _ in range(2):
                signal.raise_signal(signal.SIGTERM)

        def signalled_on_return(*args, **kwargs):
            ProcessGroup._reduce = reduce
            result = reduce(*args, **kwargs)
            signal_twice()
            return result

        def judge(responses):
            if next(calls) == 3:
                signal_twice() if rank == 0 else setattr(ProcessGroup, "_reduce", signalled_on_return)
            return [0] * len(responses)

        with pytest.raises((Stopped, PeerFailure), match="saved at step 2"):
            run(config, rewards=[judge])

    assert on_two_ranks(stopped) == [0, 0]


def test_in_bfloat16_sharded_weights_are_gathered_in_it_and_trained_in_float32(configure):
    cases = {name: CASES[name] for name in ("dpo", "tokens", "reward", "ppo")}
    files = {name: configure(family, support.pairs(family, 4)) for name, (family, *_) in cases.items()}

    def configs(folder, *overrides):
        settings = [*SGD, "train.epochs=2", "model.dtype=bfloat16", *overrides]
        return [
            load_config(files[name], [*settings, *cases[name][1:], f"output_dir={folder}/{name}"]) for name in cases
        ]

    def work(rank):
        dtypes = set()

        def note(layer, inputs):
            if isinstance(layer, torch.nn.Linear):
                dtypes.add((layer.out_features == 1, layer.weight.dtype))

        with support.counted(Updater, "__init__") as updaters:
            for config in configs("two", "train.shard=true"):
                run(config)
                policy = updaters.call_args.args[1]
                with torch.no_grad():
                    for layer in policy.scorer.modules():
                        layer.register_forward_pre_hook(note)  # after FSDP's own, which gathers
                    policy.score([Fork([1, 20], support.answers([30, 2]))])
        assert dtypes == {(False, torch.bfloat16), (True, torch.float32)}  # the second is the scalar head

    assert on_two_ranks(work) == [0, 0]
    for name, config in zip(cases, configs("one"), strict=True):
        run(config)
        one, two = Run(f"one/{name}"), Run(f"two/{name}")
        assert {weight.dtype for weight in two.weights.values()} == {torch.float32}
        assert two.metrics[0]["loss"] == pytest.approx(one.metrics[0]["loss"], abs=0.02)
        if name != "ppo":  # whose samples differ with the rounding
            assert two.metrics[0]["grad_norm"] == pytest.approx(one.metrics[0]["grad_norm"], rel=0.1)


@pytest.mark.parametrize("shard", ["false", "true"])
def test_in_float16_the_ranks_lower_their_loss_scale_together(configure, shard):
    file, settings = configure(), [*SGD, "train.learning_rate=1e-3", LORA]
    run(load_config(file, [*settings, "output_dir=one"]))
    config = load_config(file, [*settings, "model.dtype=float16", f"train.shard={shard}", "output_dir=two"])
    with starting_at(2.0**24):
        assert on_two_ranks(lambda rank: run(config)) == [0, 0]
    one, two = ([line["grad_norm"] for line in Run(name).metrics] for name in ("one", "two"))
    assert two == pytest.approx(one, rel=0.02)
    assert support.read_json("two/checkpoints/step-2/state.json")["loss_scale"][0] < 2**24
