import json
from pathlib import Path

import pytest

from forktune.engine.cli import main as forktune
from forktune.engine.commands.pareto import mark_non_dominated
from forktune.engine.distributed.run_models import FrozenModel
from forktune.engine.distributed.updater import Updater
from forktune.models.loaded_model import LoadedModel
from tests import support
from tests.support import LORA, close, counted, forks_of, summed_logprobs


def test_a_second_point_makes_no_reference_or_margin_pass(train, configure, monkeypatch):
    monkeypatch.setattr("forktune.engine.commands.pareto.judge_modpo", lambda *given: {"preference": 0})
    reward = f"rewards=[{{type: implicit, name: {train('llama', LORA, rows=support.pairs(count=1)).final}}}]"
    sweep = ["sweep", configure(), LORA, "method=modpo", reward, "data.eval=0.25", "--over", "loss.weights", "[1,1]"]
    with counted(LoadedModel, "as_frozen") as frozen_passes, counted(Updater, "step") as updates:
        assert forktune(sweep) == 0 and frozen_passes.called and updates.call_count == 2
        frozen_passes.reset_mock()
        assert forktune([*sweep, "[1,2]"]) == 0 and updates.call_count == 4
    assert not frozen_passes.called


def test_a_modpo_sweep_judges_every_objective_once(configure, tiny, capsys):
    held_out = [{"prompt": "?", "chosen": "yes", "rejected": "no", "c": 0, "r": 1}]
    rewards = "rewards=[{type: length, scale: 2}, {type: column, chosen: c, rejected: r, label: $safe$}]"
    file = configure("llama", [row | {"c": 0, "r": 1} for row in support.pairs()])
    sweep = [
        "sweep",
        file,
        "method=modpo",
        rewards,
        f"data.eval={support.write_jsonl('held.jsonl', held_out)}",
        "output_dir=front",
    ]
    sweep += ["--max-new-tokens", "3", "--over", "loss.weights", "[1,0,0]", "[1,1,1]"]
    assert forktune(sweep) == 0
    for run in json.loads(Path("front/sweep.json").read_text())["runs"]:
        forks = forks_of(tiny("llama"), held_out)
        (gains,) = summed_logprobs(f"front/{run['folder']}/final", forks) - summed_logprobs(tiny("llama"), forks)
        shift = (gains[0] - gains[1]).item()
        close(run["objectives"], {"preference": shift, "length": -6.0, "$safe$": -shift})
        assert run["non_dominated"]
    assert "data:image/png" in Path("front/report.html").read_text() and "non-dominated" in capsys.readouterr().out
    with counted(FrozenModel, "sequence_logprobs") as scored:
        assert forktune(sweep) == 0 and not scored.called


def test_any_key_can_be_swept(configure):
    assert forktune(["sweep", configure(), "output_dir=out", "--over", "train.learning_rate", "1e-3", "1e-2"]) == 0
    runs = json.loads(Path("out/sweep.json").read_text())["runs"]
    assert [support.Run(f"out/{run['folder']}").metrics[0]["learning_rate"] for run in runs] == [1e-3, 1e-2]


@pytest.mark.parametrize(
    "over",
    [
        ["loss.beta", "0.1", "0"],
        ["loss.beta", "0.1", "0.1"],
        ["loss.beta"],
        ["seed", "1", "--over", "seed", "2"],
        ["seed", "1", "train.steps=2"],
    ],
)
def test_a_mistake_in_any_value_stops_the_sweep_before_it_starts(configure, over):
    assert forktune(["sweep", configure(), "--over", *over]) == 2 and not Path("runs").exists()


def test_a_sweep_refuses_to_mix_two_versions_of_a_reward(configure, capsys):
    code = "def mine(responses):\n    return [{}] * len(responses)\n"
    support.write_text("mine.py", code.format(3))
    scored = ["eval_rewards=[{type: python, function: 'mine.py:mine'}]", "train.eval_max_new_tokens=1", "data.eval=0.5"]
    sweep = ["sweep", configure(), *scored, "output_dir=out", "--over", "seed", "1"]
    assert forktune(sweep) == 0
    support.write_text("mine.py", code.format(103))
    assert forktune([*sweep[:-1], "2", "1"]) == 2 and not Path("out/seed=2").exists()
    assert "mine.py has changed since it trained out/seed=1" in capsys.readouterr().err
    Path("out/seed=1").rename("old")
    assert forktune([*sweep, "2"]) == 0
    assert [run["eval"]["eval/generated/mine"] for run in support.read_json("out/sweep.json")["runs"]] == [103, 103]


def test_a_sweep_refuses_to_mix_two_versions_of_a_reward_model(train, configure, capsys):
    judge = ["llama", "method=reward", LORA, "output_dir=judge"]
    train(*judge, "train.steps=1")
    scored = ["eval_rewards=[{type: classifier, name: judge}]", "train.eval_max_new_tokens=1", "data.eval=0.5"]
    sweep = ["sweep", configure(), *scored, "output_dir=out", "--over", "seed", "1"]
    assert forktune(sweep) == 0
    train(*judge, "train.steps=2")
    assert forktune([*sweep, "2"]) == 2 and "two versions" in capsys.readouterr().err


def test_non_dominated_runs():
    runs = [{"objectives": {"a": a, "b": b}} for a, b in ((1, 3), (2, 2), (2, 1), (0, 0), (2, 2))]
    mark_non_dominated(runs)
    assert [run["non_dominated"] for run in runs] == [True, True, False, False, True]


def test_two_eval_rewards_are_the_axes_of_any_methods_front(configure):
    rewards = f"eval_rewards=[{{type: length, scale: 2}}, {support.CHECKSUM}]"
    settings = [rewards, "data.eval=0.5", "train.eval_max_new_tokens=4", "output_dir=front"]
    assert forktune(["sweep", configure(), *settings, "--over", "loss.beta", "0.1", "0.5"]) == 0
    for run in json.loads(Path("front/sweep.json").read_text())["runs"]:
        figures = support.Run(f"front/{run['folder']}").summary["eval_after"]
        length, checksum = figures["eval/generated/length"], figures["eval/generated/checksum"]
        assert run["objectives"] == {"generated/length": 2 * length, "generated/checksum": checksum}
    assert Path("front/front.png").exists() and "eval/generated/checksum" in Path("front/report.html").read_text()
