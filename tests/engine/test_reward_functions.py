"""Users' reward functions: TRL's signature, async ones, None, and dotted columns."""

import asyncio
import json

import pytest

from forktune import InputError
from forktune.data.formats.columns import lookup
from forktune.engine.cli import main as forktune
from forktune.engine.errors import RunFailure
from tests import support
from tests.support import bot, user

ONLINE = ("method=rloo", "rollout={max_new_tokens: 3, samples_per_prompt: 2}", "data.shuffle=false")


def test_a_function_that_declares_completions_is_called_as_trl_calls_it(train, capsys):
    calls = []

    def graded(prompts, completions, solution, level=None, log_extra=None, **kwargs):
        kwargs["log_metric"]("mine", 1)
        state = kwargs["trainer_state"]
        calls.append((prompts, completions, solution, level, kwargs, (state.global_step, state.max_steps)))
        assert log_extra is None
        return [0] * len(completions)

    chat = [{"role": "system", "content": "Be brief."}, user("Why?")]
    rows = [
        {"prompt": chat, "Solution": "a", "task": "x"},
        {"question": "How?", "system": "Be kind.", "level": 2},
        {"prompt": json.dumps([user("Who?")]), "solution": "c"},
    ]
    run = train("llama", *ONLINE, "train.batch_size=2", rows=rows, rewards=[graded])
    texts = [sample["response"] for sample in run.samples]
    (prompts, completions, solution, level, kwargs, state), second = calls
    assert prompts == [chat, chat, "How?", "How?"]
    assert completions == [[bot(texts[0])], [bot(texts[1])], *texts[2:4]]
    assert (solution, level, kwargs["task"]) == (["a", "a", None, None], [None, None, 2, 2], ["x", "x", None, None])
    assert [len(ids) for ids in kwargs["completion_ids"]] == [3] * 4
    assert (state, second[-1], second[0]) == ((0, 2), (1, 2), [[user("Who?")]] * 2)
    assert second[4]["task"] == [None, None]  # though no row of this batch has it
    assert "logs mine" in capsys.readouterr().err


def test_it_gets_pictures_and_can_be_a_margin(train):
    def wide(completions, image, completion_ids):
        return [
            one.width + len(text) + len(ids) for text, one, ids in zip(completions, image, completion_ids, strict=True)
        ]

    row = {"prompt": "?", "chosen": "abc", "rejected": "a", "image": support.picture(0, (5, 20))}
    first = train("llava", "method=modpo", "loss.weights=[1, 1]", rows=[row], rewards=[wide]).metrics[0]
    assert [first["rewards/chosen"], first["rewards/rejected"]] == [-(20 + 3 + 4), -(20 + 1 + 2)]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ("outputs", "missing a required argument: 'outputs'"),
        ("completions, /", "called as TRL calls it"),
        ("completions, answers, **kwargs", "has no such column. Did you mean answer?"),
    ],
)
def test_check_refuses_a_wrong_signature(configure, capsys, parameters, message):
    support.write_text("mine.py", f"def score({parameters}): ...")
    config = configure(rows=[{"prompt": "?", "answer": "7"}])
    for command in ("check", "train"):
        assert forktune([command, config, *ONLINE, "rewards=[{type: python, function: mine.py:score}]"]) == 2
        assert message in " ".join(capsys.readouterr().err.split())


def test_async_rewards_overlap_and_keep_their_loop_even_in_a_notebook(train):
    barrier = asyncio.Barrier(2)  # it is tied to the loop on which it is first used

    async def first(responses):
        await asyncio.wait_for(barrier.wait(), 30)
        return [1] * len(responses)

    class Second:
        async def __call__(self, completions, **kwargs):
            await asyncio.wait_for(barrier.wait(), 30)
            return [2] * len(completions)

    async def cell():
        return train("llama", *ONLINE, rewards=[first, Second()])

    assert [metrics["reward/mean"] for metrics in asyncio.run(cell()).metrics] == [3, 3]


@pytest.mark.parametrize(("error", "raised"), [(KeyError("x"), InputError), (SystemExit(0), RunFailure)])
def test_an_async_reward_that_raises_is_named(train, error, raised):
    async def broken(responses):
        raise error

    with pytest.raises(raised, match=f"line 4: the reward broken raised {type(error).__name__}"):
        train("llama", *ONLINE, rewards=[broken])


def test_none_adds_nothing_and_is_left_out_of_the_rewards_own_mean(train):
    def sometimes(prompts):
        return [4 if "Say 0" in prompt else None for prompt in prompts]

    run = train("llama", *ONLINE, rewards=[sometimes, lambda prompts: [1] * len(prompts)])
    first, second = run.metrics
    assert (first["reward/mean"], first["reward/sometimes"], first["unscored/sometimes"]) == (2, 4, 0.75)
    assert (second["reward/mean"], second["unscored/sometimes"]) == (1, 1) and "reward/sometimes" not in second
    assert run.samples[2]["rewards"] == {"sometimes": None, "lambda": 1}


@pytest.mark.parametrize(
    "row", [{"a": {"b": [7]}}, {"A": {"B": [7]}}, {"a": '{"b": [7]}'}, {"a.b.0": 7, "a": {"b": [8]}}], ids=str
)
def test_a_dotted_column(row):
    assert lookup(row, "a.b.0") == 7
    assert lookup(row, "a.c") is None and lookup({"a": "text"}, "a.b") is None
