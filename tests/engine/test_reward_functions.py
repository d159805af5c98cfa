"""Users' reward functions: TRL's signature, async ones, None, and dotted columns."""

import asyncio
import subprocess
import sys

import pytest
import torch

from forktune import InputError
from forktune.data.column_names import lookup
from forktune.engine.cli import main as forktune
from forktune.engine.errors import RunFailure
from forktune.engine.rewards.combined import scaled_scores
from tests import support
from tests.rewards import checksum
from tests.support import PPO, SGD, bot, close, user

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
        {"prompt": [user("Who?")], "solution": "c"},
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


def test_it_gets_pictures_and_can_be_a_margin(steps):
    def wide(completions, image, completion_ids):
        return [
            one.width + len(text) + len(ids) for text, one, ids in zip(completions, image, completion_ids, strict=True)
        ]

    row = {"prompt": "?", "chosen": "abc", "rejected": "a", "image": support.picture(0, (5, 20))}
    first = steps("llava", "method=modpo", "loss.weights=[1, 1]", rows=[row], rewards=[wide]).metrics[0]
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


def test_async_rewards_overlap_and_keep_their_loop_even_in_a_notebook(steps):
    barrier = asyncio.Barrier(2)  # it is tied to the loop on which it is first used

    async def first(responses):
        await asyncio.wait_for(barrier.wait(), 30)
        return [1] * len(responses)

    class Second:
        async def __call__(self, completions, **kwargs):
            await asyncio.wait_for(barrier.wait(), 30)
            return [2] * len(completions)

    async def cell():
        return steps("llama", *ONLINE, rewards=[first, Second()])

    assert [metrics["reward/mean"] for metrics in asyncio.run(cell()).metrics] == [3, 3]


@pytest.mark.parametrize(("error", "raised"), [(KeyError("x"), InputError), (SystemExit(0), RunFailure)])
def test_an_async_reward_that_raises_is_named(train, error, raised):
    async def broken(responses):
        raise error

    with pytest.raises(raised, match=f"line 4: the reward broken raised {type(error).__name__}"):
        train("llama", *ONLINE, rewards=[broken])


def test_a_transcript_has_its_tool_calls(steps):
    calls = [support.call("weather", {"city": "Zürich"}), support.call("time", {})]
    chat = [user("Go"), bot("Wait.", tool_calls=calls), {"role": "tool", "content": "Sun"}]
    seen = []

    def noting(prompts):
        seen.extend(prompts)
        return range(len(prompts))

    run = steps("reasoning", *ONLINE, rows=[{"prompt": chat}], rewards=[noting])
    expected = 'user: Go\n\nassistant: Wait.\ntool call: weather({"city": "Zürich"})\ntool call: time({})\n\ntool: Sun'
    assert {*seen, run.samples[0]["prompt"]} == {expected}


def test_a_cancelled_reward_is_named(train):
    async def waiting(responses):
        task = asyncio.ensure_future(asyncio.sleep(60))
        task.cancel()
        await task

    def in_its_own_loop(responses):
        return asyncio.run(waiting(responses))

    with pytest.raises(RunFailure, match=r"waiting raised CancelledError, .*line 1"):
        train("llama", *ONLINE, rewards=[waiting])
    with pytest.raises(InputError, match="in_its_own_loop raised CancelledError"):
        train("llama", *ONLINE, rewards=[in_its_own_loop])


def test_a_score_too_large_to_compute_with_is_refused_and_the_largest_is_not(train):
    with pytest.raises(InputError, match=r"line 1: the reward lambda returned 1e\+39"):
        train("llama", *ONLINE, rewards=[cycling(1e39, 0)])
    with pytest.raises(InputError, match="Times its scale"):
        train("llama", *ONLINE, "rewards=[{type: length, scale: 1.0e+30}]")
    run = train("llama", *ONLINE, "ppo.advantage=standardized", rewards=[cycling(1e15, -1e15)])
    close(run.weights, train("llama", *ONLINE, "ppo.advantage=standardized", rewards=[cycling(1e3, -1e3)]).weights)


LEAVES = """
import atexit, concurrent.futures, sys, time
from forktune.engine import cli
from forktune.engine.commands import parsing
parsing._SECONDS_FOR_THREADS = 0.1
{}
sys.argv[1:] = ["recipes", "unknown"]
sys.exit(cli.main())
"""


@pytest.mark.parametrize(
    ("work", "printed"),
    [
        ("concurrent.futures.ThreadPoolExecutor().submit(time.sleep, 600)", ""),
        ("atexit.register(lambda: time.sleep(0.5) or print('saved'))", "saved\n"),
    ],
)
def test_a_failed_command_waits_for_exit_handlers_but_not_for_a_hung_thread_pool(work, printed):
    done = subprocess.run([sys.executable, "-c", LEAVES.format(work)], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (2, printed)


def test_a_reward_that_does_not_apply_to_a_prompt_counts_as_its_mean_over_the_step(steps):
    def sometimes(prompts):
        return [4 if "Say 0" in prompt else None for prompt in prompts]

    run = steps("llama", *ONLINE, rewards=[sometimes, lambda prompts: [1] * len(prompts)])
    first, second = run.metrics
    assert (first["reward/mean"], first["reward/sometimes"], first["unscored/sometimes"]) == (5, 4, 0.75)
    assert (second["reward/mean"], second["unscored/sometimes"]) == (1, 1) and "reward/sometimes" not in second
    assert run.samples[2]["rewards"] == {"sometimes": None, "lambda": 1} and "unscored/lambda" not in first


def cycling(*scores):
    return lambda responses: list(scores) * (len(responses) // len(scores))


@pytest.mark.parametrize("method", ["dapo", "rloo", "dr_grpo"])
def test_an_unscored_response_trains_as_one_with_its_groups_mean_would(steps, method):
    settings = [*ONLINE, *SGD, f"method={method}", "rollout.samples_per_prompt=4", "rollout.mask_truncated=false"]
    run = steps("llama", *settings, rewards=[cycling(None, -2, -3, -4)])
    close(run.weights, steps("llama", *settings, rewards=[cycling(-3, -2, -3, -4)]).weights, 1e-6)
    assert (run.metrics[0]["reward/mean"], run.metrics[0]["unscored/lambda"]) == (-3, 0.25)
    assert run.metrics[0]["grad_norm"] > 0


def test_an_unscored_response_ties_with_others_that_tie():
    scores = (torch.arange(1, 101) / 10).view(100, 1, 1).repeat(1, 8, 1)  # [prompts, responses, rewards]
    with_failures = scores.index_fill(1, torch.tensor([3]), torch.nan)
    assert torch.equal(scaled_scores(with_failures, torch.ones(1)), scores)


@pytest.mark.parametrize(("last", "learns"), [(0, False), (0.001, True)])
def test_totals_that_differ_only_by_rounding_are_a_tie(steps, last, learns):
    assert torch.tensor(0.1) + 0.6 != torch.tensor(0.7)
    rewards = [cycling(0.1, 0.7), cycling(0.6, last)]
    first = steps("llama", *ONLINE, "rollout.samples_per_prompt=2", "train.steps=1", rewards=rewards).metrics[0]
    assert (first["reward/tied_groups"], first["grad_norm"] > 0) == (float(not learns), learns)


def test_a_prompt_without_scores_is_in_neither_the_mean_nor_the_ties(steps):
    run = steps("llama", *ONLINE, "train.steps=1", rewards=[cycling(None, None, None, 8, 1, 3, 0, 2)])
    assert [run.metrics[0][f"reward/{name}"] for name in ("mean", "tied_groups")] == pytest.approx([14 / 5, 1 / 3])


def test_ppo_learns_from_the_scored_responses_as_if_the_others_had_not_been_sampled(steps):
    def by_row(rows):
        return [row["worth"] for row in rows]

    rows = [{"prompt": f"Say {number}", "worth": worth} for number, worth in enumerate([-1, -7, None, None])]
    settings = [*PPO, *SGD, "rewards=[]", "data.shuffle=false", "train.steps=3", "rollout.max_new_tokens=2"]
    settings += ["ppo={minibatch_size: null, average: responses, scale_scores: true}", "kl.target=null"]
    # The unscored half still counts in the average, which halves the gradient.
    found = steps("llama", *settings, rows=rows, rewards=[by_row])
    expected = steps(
        "llama", *settings, "train.batch_size=2", "train.learning_rate=5e-3", rows=rows[:2], rewards=[by_row]
    )
    close(found.weights, expected.weights, 1e-6)
    assert found.metrics[0]["reward/mean"] == -4 and found.metrics[0]["grad_norm"] > 0


def test_a_margin_that_is_missing_for_one_answer_favours_neither(steps):
    row = {"prompt": "?", "chosen": "a", "rejected": "b"}
    first = steps("llama", "method=modpo", "loss.weights=[1, 1]", rows=[row], rewards=[cycling(None, 5)]).metrics[0]
    assert first["rewards/chosen"] == first["rewards/rejected"] == -5


@pytest.mark.parametrize("method", [ONLINE, (*PPO, "rewards=[]", "data.shuffle=false")], ids=["rloo", "ppo"])
def test_a_step_without_a_score_stops_the_run_and_is_taken_on_resuming(train, method):
    def flaky(prompts, responses):
        return [None] * len(prompts) if is_down and "Say 5" in prompts else checksum(responses)

    is_down = True
    with pytest.raises(RunFailure, match=r"any response of step 2, which starts at .*line 5.*\n.*saved at step 1"):
        train("llama", *method, "output_dir=out", rewards=[flaky])
    is_down = False
    resumed = train("llama", *method, "output_dir=out", rewards=[flaky])
    support.assert_same_run(resumed, train("llama", *method, rewards=[flaky]))


@pytest.mark.parametrize("method", ["dapo", "rloo"])
def test_ten_steps_from_the_start_without_a_gradient_stop_the_run_even_across_a_resume(train, method, capsys):
    def pays(responses):
        return checksum(responses) if is_mended else [0] * len(responses)

    is_mended = False
    settings = [
        *ONLINE,
        f"method={method}",
        "rollout.mask_truncated=false",
        "train.schedule=constant",
        "output_dir=out",
    ]
    train("llama", *settings, "train.steps=6", rewards=[pays])
    with pytest.raises(RunFailure, match=r"None of the first 10 steps had a gradient.*\n.*saved at step 9"):
        train("llama", *settings, "train.steps=25", rewards=[pays])
    is_mended = True
    train("llama", *settings, "train.steps=10", rewards=[pays])
    is_mended = False  # once it has learned, ties may only mean that it has solved the task
    run = train("llama", *settings, "train.steps=21", rewards=[pays])
    assert [metrics["step"] for metrics in run.metrics if metrics["grad_norm"]] == [10] and len(run.metrics) == 21
    assert "each of the last 10 steps" in " ".join(capsys.readouterr().err.split())


def test_ten_steps_whose_responses_are_all_masked_stop_the_run_too(train):
    settings = ["method=dapo", "rollout.max_new_tokens=1", "train.steps=10", "train.batch_size=1"]
    with pytest.raises(RunFailure, match=r"10 steps.*cut at rollout\.max_new_tokens.*new output_dir.*\n.*step 9"):
        train("llama", *ONLINE, *settings, rewards=[cycling(0, 1)])


def test_with_one_prompt_a_step_it_is_the_second_without_a_score_that_stops_the_run(train):
    def of_known_rows(rows, responses):
        return checksum(responses) if rows[0]["is_known"] else [None] * len(rows)

    rows = [{"prompt": f"Say {number}", "is_known": known} for number, known in enumerate([0, 1, 0, 0, 1])]
    settings = [*ONLINE, "train.batch_size=1", "output_dir=out"]
    others = [row | {"prompt": row["prompt"] + "!"} for row in rows]
    with pytest.raises(RunFailure, match="saved at step 3"):
        train("llama", *settings, rows=rows, eval_data=others, rewards=[of_known_rows])
    run = train("llama", *settings, rows=rows, eval_data=others, rewards=[of_known_rows])
    assert ["reward/mean" in metrics for metrics in run.metrics] == [False, True, False, False, True]
    assert run.metrics[0]["ppo/updates"] == 0
    assert run.summary["eval_after"]["eval/unscored/of_known_rows"] == pytest.approx(0.6)


@pytest.mark.parametrize(
    "row", [{"a": {"b": [7]}}, {"A": {"B": [7]}}, {"a": '{"b": [7]}'}, {"a.b.0": 7, "a": {"b": [8]}}], ids=str
)
def test_a_dotted_column(row):
    assert lookup(row, "a.b.0") == 7
    assert lookup(row, "a.c") is None and lookup({"a": "text"}, "a.b") is None


def test_a_reward_that_expects_messages_is_told_how_to_get_them(train):
    def of_chats(completions, **_):
        return [len(completion[0]["content"]) for completion in completions]

    with pytest.raises(InputError, match="give the prompt as a list of messages"):
        train("llama", *support.GRPO, "train.steps=1", rewards=[of_chats])
    chats = [{"prompt": [support.user(row["prompt"])]} for row in support.pairs()]
    assert (
        "reward/of_chats" in train("llama", *support.GRPO, "train.steps=1", rows=chats, rewards=[of_chats]).metrics[0]
    )
