"""Episodes through the commands: check, train, evaluate, generate, and sample with what then learns from it."""

from pathlib import Path

import pytest

from forktune import load_config, run
from forktune.data.errors import InputError
from forktune.engine.cli import main as forktune
from forktune.engine.errors import RunFailure
from forktune.engine.inputs.splits import load_inputs
from tests import support
from tests.episodes import WITH_TOOLS, Game, calling, sampled_turns, speaking
from tests.support import ROOT, Run, read_jsonl, write_text

EPISODES = ROOT / "tests/episodes.py"
ONLINE = ("method=grpo", "rollout={samples_per_prompt: 3, max_new_tokens: 4}", "train={batch_size: 2, steps: 2}")


def test_check_plays_an_episode_and_marks_its_trained_tokens(configure, capsys):
    code = [f"environment={EPISODES}:Counter", "method=dapo", "data.train=null"]
    assert forktune(["check", configure(), *code]) == 2
    assert "Set model.chat_template=with_tools" in capsys.readouterr().err
    assert forktune(["check", configure(), *code, WITH_TOOLS]) == 0
    shown = capsys.readouterr().out
    call = calling("increment", '{"by": 1}')
    assert f"⟦{call}</s>⟧<|user|><tool_response>1</tool_response>\n<|assistant|>⟦An example answer.</s>⟧" in shown
    assert "The environment's reward for it is 1.0." in shown


def test_check_says_when_an_episode_ends_at_once_and_plays_the_turns_that_it_is_given(configure, capsys):
    check = ["check", configure(), "method=dapo", "data.train=null"]
    safe = f"environment={support.ROOT}/examples/agents/safe.py:Safe"
    assert forktune([*check, safe]) == 0
    assert "It ended after one turn" in capsys.readouterr().out
    assert forktune([*check, safe, "--turn", "look", "--turn", "0"]) == 0
    shown = capsys.readouterr().out
    assert "⟦look</s>⟧<|user|>The note says" in shown and "⟦0</s>⟧" in shown and "reward for it is 0.2" in shown
    assert forktune(["check", configure(), "--turn", "look"]) == 2
    assert "plays no episodes" in capsys.readouterr().err


def test_check_refuses_an_environment_that_breaks(configure, capsys):
    write_text("game.py", "class Game:\n    def reset(self): pass\n    def step(self, text): return int(text)\n")
    assert forktune(["check", configure(), "method=ppo", "environment=game.py:Game"]) == 2
    assert "the environment failed: step raised ValueError" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["tools=[a.py:f]"], "method dpo would ignore this"),
        (["method=grpo", "tools=[a.py]"], "tools.0: write this as file.py:function"),
        (["method=grpo", "environment=gone.py:Game"], "gone.py was not found"),
        (["method=grpo", f"tools=['{EPISODES}:add']"], "needs at least one"),
        (["method=grpo", support.VARIED_REWARD, "rollout.max_turns=3"], "rollout.max_turns: this is for episodes"),
    ],
)
def test_mistakes_in_the_config_are_named(configure, capsys, overrides, message):
    assert forktune(["train", configure(), *overrides]) == 2
    assert message in capsys.readouterr().err


def test_a_run_without_data_is_evaluated_logged_and_reported_by_whole_episodes(configure, capsys):
    settings = [*ONLINE, f"environment={EPISODES}:PictureGame", "data={train: null, eval: 0.006}", "output_dir=out"]
    settings += ["eval_rewards=[{type: length}]"]
    assert forktune(["train", configure("llava"), *settings]) == 0
    trained = Run("out")
    held_out = trained.summary["eval_after"]
    assert 1 < held_out["eval/episode/turns"] < 3
    assert held_out["eval/reward/environment"] == pytest.approx(held_out["eval/reward/mean"])
    assert held_out["eval/generated/length"] < -4  # more than one turn's tokens
    assert trained.summary["eval_changes"]["eval/reward/mean"]["low"] is not None

    longest = max(trained.samples, key=lambda sample: len(sample["messages"]))
    assert [message["role"] for message in longest["messages"]] == ["assistant", "user"] * 2 + ["assistant"]
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert page.count("Look.") > 2 and page.count('<img src="data:image/jpeg') > 2 and "episode/turns" in page

    assert forktune(["evaluate", "out"]) == 0
    assert support.read_json("out/evaluation.json")["tuned"] == pytest.approx(held_out, abs=1e-4)
    assert all("messages" in row["tuned"] for row in read_jsonl("out/evaluation.jsonl"))
    data = support.write_jsonl("new.jsonl", [{"prompt": f"Go {number}."} for number in range(3)])
    assert forktune(["generate", "out", "--data", data, "--max-new-tokens", "4"]) == 0
    assert any("\nuser: [image] Look.\nassistant: " in row["tuned"] for row in read_jsonl("out/generations.jsonl"))


def test_a_run_whose_environment_came_from_python_is_not_measured_without_it(train, capsys):
    trained = train("llama", *ONLINE, "data.eval=0.3", environment=Game)
    for command in (["evaluate"], ["generate", "--prompt", "Go."]):
        assert forktune([*command, str(trained.path)]) == 2
        assert "The run got Game from Python" in capsys.readouterr().err
    assert forktune(["evaluate", str(trained.path), f"environment={EPISODES}:Game"]) == 0
    found = support.read_json(trained.path / "evaluation.json")["tuned"]
    assert found == pytest.approx(trained.summary["eval_after"], abs=1e-4)


def test_an_environment_that_goes_down_stops_the_run_saved_and_it_resumes(train):
    class Remote(Game):
        is_down = False

        def step(self, text):
            return 1 / 0 if self.is_down else super().step(text)

    whole = train("llama", *ONLINE, environment=Remote)
    with pytest.raises(RunFailure, match="failed in 6 of 6 episodes") as stop:
        train("llama", *ONLINE, "output_dir=out", environment=Remote, on_step=lambda *_: setattr(Remote, "is_down", 1))
    assert "saved at step 1" in stop.value.__notes__[0]
    Remote.is_down = False
    support.assert_same_run(train("llama", *ONLINE, "output_dir=out", environment=Remote), whole)


def test_an_environment_without_rewards_needs_one(configure):
    with pytest.raises(InputError, match="neither step nor get_reward"):
        run(load_config(configure(), ONLINE), environment=type("Silent", (), {"reset": lambda self: None}))


@pytest.mark.parametrize(("keep", "method"), [("best", "sft"), ("pairs", "dpo"), ("all", "dpo")])
@pytest.mark.parametrize(
    ("family", "environment"), [("llama", "Counter"), ("llava", "PictureGame"), ("qwen2_audio", "SoundGame")]
)
def test_sampled_episodes_train_with_the_tokens_and_media_that_were_sampled(
    configure, tiny, family, environment, keep, method
):
    def script(turn, number):
        is_call = environment == "Counter" and turn < 2
        return calling("increment", f'{{"by": {number + 1}}}') if is_call else f"go {number}{turn}"

    rows = [{key: row[key] for key in row if key not in ("chosen", "rejected")} for row in support.pairs(family, 2)]
    settings = [f"environment={EPISODES}:{environment}", WITH_TOOLS, "rollout.samples_per_prompt=3"]
    with sampled_turns() as turns, speaking(support.renderer_for(tiny(family)), script):
        assert forktune(["sample", configure(family, rows), "out.jsonl", *settings, "--keep", keep]) == 0

    config = load_config(configure(family), [f"method={method}", WITH_TOOLS, "data.train=out.jsonl"])
    inputs = load_inputs(config)
    assert len(inputs.train) == 2
    last_turns = {
        (*fork.prompt, *completion.ids): (fork, own) for own in turns.values() for fork, completion in own[-1:]
    }
    for row in inputs.train:
        for fork in inputs.renderer.forks(row):
            for answer in fork.answers:
                context, own = last_turns[(*fork.prompt, *answer.ids)]
                assert answer.scored_ids == [token for _, completion in own for token in completion.ids]
                support.close(*({name: one.media[name].flatten() for name in one.media} for one in (fork, context)))
    if keep != "all":
        run(config)
        assert Run(config.output_dir).metrics[0]["grad_norm"] > 0
