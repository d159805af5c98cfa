"""The contracts of tools and environments, and what happens when they fail."""

import asyncio
import contextlib
import gc
import signal
import sqlite3
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from forktune import load_config
from forktune.data.errors import InputError
from forktune.data.example import text_of
from forktune.engine import event_loop
from forktune.engine.errors import RunFailure
from forktune.engine.rollouts.trajectory import trajectories_of
from forktune.engine.rollouts.user_thread import CallFailed, UserThread, result_of
from tests import episodes, support
from tests.episodes import WITH_TOOLS, Counter, Game, add, calling, noise, speaking
from tests.steps import loop_for

SETTINGS = ("method=grpo", "rollout={samples_per_prompt: 2, max_new_tokens: 200}", "train.batch_size=1")
ADDING = calling("add", '{"a": 2, "b": 3}')


def paid(responses):
    return [len(text) for text in responses]


@pytest.fixture
def play(tiny):
    """Return a function that plays one batch, in which the model says `script`, and returns the trajectories."""

    def played(script, *overrides, family="llama", rows=({"prompt": "Go."},), rewards=(paid,), **code):
        settings = [*SETTINGS, WITH_TOOLS, "data.shuffle=false", *overrides]
        played.loop = loop = loop_for(load_config(support.config_writer(tiny)(family, rows), settings), rewards, **code)
        say = script if callable(script) else lambda turn, number: script[min(turn, len(script) - 1)]
        with speaking(loop.method.models.renderer, say):
            played.groups = next(loop.source)
        return trajectories_of(played.groups)

    return played


def said(trajectory):
    return [(message["role"], message["content"]) for message in trajectory.description()["messages"]]


async def add_later(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: One.
        b: The other.
    """
    await asyncio.sleep(0)
    return a + b


def test_each_call_of_a_turn_gets_its_result_and_a_turn_without_one_ends_the_episode(play):
    both = "Sure." + ADDING + calling("add_later", '{"a": "4", "b": 5}')
    first, _ = play([both, "Done."], tools=[add, add_later])
    assert said(first) == [("assistant", "Sure."), ("tool", "5"), ("tool", "9"), ("assistant", "Done.")]
    assert first.episode.messages[0]["tool_calls"][1]["function"] == {
        "name": "add_later",
        "arguments": {"a": 4, "b": 5},
    }
    bridge = first.prompt.renderer.text(first.turns[1].context_ids, special=True)
    assert bridge == "<|user|><tool_response>5</tool_response><tool_response>9</tool_response>\n<|assistant|>"
    assert first.total_reward == len("Done.")


def fails(how: str) -> str:
    """Fail.

    Args:
        how: In which way.
    """
    if how == "exit":
        sys.exit(3)
    if how == "hang":
        time.sleep(3)
    raise {"value": ValueError("no such port"), "stop": StopIteration(), "timeout": TimeoutError("theirs")}[how]


@pytest.mark.parametrize(
    ("call", "role", "text"),
    [
        (calling("subtract", "{}"), "tool", "Error: there is no tool named subtract. The tools are add, fails."),
        (calling("add", '{"a": 1}'), "tool", "Error: TypeError: add() missing 1 required positional argument: 'b'"),
        (calling("fails", '{"how": "value"}'), "tool", "Error: ValueError: no such port"),
        (calling("fails", '{"how": "exit"}'), "tool", "Error: SystemExit: 3"),
        (calling("fails", '{"how": "stop"}'), "tool", "Error: StopIteration: "),
        (calling("fails", '{"how": "timeout"}'), "tool", "Error: TimeoutError: theirs"),
        (calling("fails", '{"how": "hang"}'), "tool", "Error: fails did not answer within 0.5 seconds."),
        (calling("add", "{oops"), "user", "Error: the tool call cannot be read: json parser could not parse"),
        (calling("add", "[1, 2]"), "user", "Error: the tool call cannot be read: its name must be text"),
        (calling("add", '{"a": "\\ud83d"}'), "user", "Error: the tool call cannot be read: 'utf-8' codec"),
        ("<tool_call>{}</tool_call>", "user", "Error: the tool call cannot be read: it needs a name and arguments."),
    ],
)
def test_a_bad_call_goes_back_as_text_and_the_episode_goes_on(play, call, role, text):
    first, _ = play([call, ADDING, "Done."], "rollout.tool_timeout=0.5", tools=[add, fails])
    _, error, _, result, _ = said(first)
    assert (error[0], error[1][: len(text)], result) == (role, text, ("tool", "5"))
    metrics = play.loop.method._measured(play.groups)
    expected = {"episode/turns": 3, "episode/failed": 0, "tools/calls": 2, "tools/errors": 1}
    assert {key: metrics[key] for key in expected} == expected


def test_a_slow_tool_holds_up_only_its_own_episode(play):
    others_are_done = threading.Event()

    def wait(slow: bool, turn: int) -> bool:
        """Wait.

        Args:
            slow: Whether for long.
            turn: Which it is.
        """
        if turn == 2 and not slow:
            others_are_done.set()
        return others_are_done.wait(30) if slow else True

    def script(turn, number):
        return calling("wait", f'{{"slow": {str(number == 0).lower()}, "turn": {turn}}}') if turn < 3 else "Done."

    slow, _ = play(script, tools=[wait])
    assert said(slow)[1] == ("tool", "True")


def test_the_last_permitted_turns_calls_are_made_and_the_episode_is_not_cut(play):
    first, second = play([calling("increment", '{"by": 2}')], "rollout.max_turns=3", environment=Counter)
    assert (len(first.turns), first.is_truncated) == (3, False)
    assert first.rewards_by(play.loop.method.rewards.labels)["environment"] == 6
    assert [tool["function"]["name"] for tool in first.prompt.row.example.tools] == ["increment"]
    assert first.prompt is second.prompt  # the global generator was seeded alike for both


def test_resets_differ_by_row_step_and_seed_and_leave_the_global_generator_alone(play):
    def tasks(*overrides):
        rows = [{"id": 1}, {"id": 2}]
        play(["."], "train={batch_size: 2, steps: 2}", *overrides, environment=Counter, rows=rows)
        with speaking(play.loop.method.models.renderer, lambda turn, number: "."):
            return [group.prompt.row.example.prompt_text for group in play.groups + next(play.loop.source)]

    before = episodes.random.getstate()
    first = tasks()
    assert len({*first, *tasks("seed=1")}) == 8
    assert tasks() == first
    assert episodes.random.getstate() == before


def test_an_observation_is_limited_and_one_that_does_not_fit_ends_the_episode_as_cut(play):
    def talk() -> str:
        """Talk."""
        return "a" * 500 + "b" * 500 + "\ud83d"

    first, _ = play([calling("talk", "{}"), "."], "rollout.max_observation_chars=6", tools=[talk])
    assert said(first)[1] == ("tool", "aaa\n[995 characters are left out]\nbb?")
    first, _ = play([calling("talk", "{}"), "."], "data.max_length=1000", tools=[talk])
    assert (len(first.turns), first.is_truncated) == (1, True)


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda *values: values,
        lambda *values: (*values, {}),
        lambda shown, reward, is_done: (shown, reward, False, is_done, {}),
        lambda shown, reward, is_done: {"observations": [support.user(shown)], "reward": reward, "done": is_done},
        lambda shown, reward, is_done: SimpleNamespace(observation=shown, reward=reward, done=is_done),
    ],
    ids=["ours", "ms-swift", "Gymnasium", "SkyRL", "OpenEnv"],
)
def test_each_form_of_a_step_gives_the_same_episode(play, wrapped):
    class Echo:
        async def reset(self, word, seed=None):
            return f" Say {word}.", {}

        async def step(self, text):
            return wrapped(text.upper(), 0.25, text == "b")

    first, _ = play(["a", "b"], environment=Echo, rows=[{"prompt": "Go.", "word": "hi", "other": 1}], rewards=())
    assert first.prompt.row.example.prompt_text == "Go. Say hi."
    assert (said(first), first.total_reward) == ([("assistant", "a"), ("user", "A"), ("assistant", "b")], 0.5)


def test_an_object_keeps_its_thread_and_is_closed_after_the_rewards_or_else_used_again(play):
    events = []

    class Database(Counter):
        def __init__(self):
            self.connection = sqlite3.connect(":memory:")
            events.append("made")

        def get_reward(self):
            return self.connection.execute("select 7").fetchone()[0]

    class Closing(Database):
        def close(self):
            self.connection.close()
            events.append("closed")

    def reads(environments, **others):
        events.append("rewarded")
        return [one.count for one in environments]

    script = [calling("increment", '{"by": 2}'), "."]
    assert [one.total_reward for one in play(script, environment=Closing, rewards=[reads])] == [9, 9]
    assert events == ["made", "closed", "made", "made", "rewarded", "closed", "closed"]
    events.clear()
    play(script, "train.steps=2", environment=Database)
    with speaking(play.loop.method.models.renderer, lambda turn, number: "."):
        next(play.loop.source)
    assert events == ["made", "made"]


def test_rows_choose_their_environment_and_their_tools(play):
    rows = [
        {"environment": "count", "tools": [{"type": "function", "function": {"name": "increment"}}]},
        {"environment": "game"},
    ]
    code = {"environment": {"count": Counter, "game": Game}, "tools": [add]}
    count, _, game, _ = play([ADDING, "."], "train.batch_size=2", rows=rows, **code)
    assert said(count)[1] == ("tool", "Error: there is no tool named add. The tools are increment.")
    assert said(game)[1] == ("tool", "5")
    with pytest.raises(InputError, match=r'line 1: the column "environment" has .cuont.*Did you mean'):
        play(["."], rows=[{"environment": "cuont"}], **code)


def test_rewards_get_the_messages_the_ids_and_their_mask(play):
    seen = {}

    def ours(responses, messages, completion_ids, completion_mask, environments):
        seen.update(locals())
        return [0, 1]

    def trls(prompts, completions, word, **others):
        seen.update(completions=completions, prompts=prompts, word=word, others=others)
        return [0, 1]

    def look() -> list:
        """Look."""
        return [{"type": "image", "image": noise(1)}, {"type": "text", "text": "There."}]

    call = calling("look", "{}")
    rows = [{"prompt": "Go.", "word": "hi"}]
    first, _ = play([call, "Seen."], family="llava", tools=[look], rewards=[ours, trls], rows=rows)
    assert (seen["responses"], seen["environments"], seen["word"]) == (["Seen."] * 2, [None] * 2, ["hi"] * 2)
    assert seen["prompts"][0] == [support.user("Go.")]
    assert [message["role"] for message in seen["messages"][0]] == ["assistant", "tool", "assistant"]
    assert seen["completions"][0][1]["content"][0]["image"].tobytes() == noise(1).tobytes()
    assert seen["others"]["completion_ids"] == seen["completion_ids"]
    sampled = [
        token for token, is_on in zip(seen["completion_ids"][0], seen["completion_mask"][0], strict=True) if is_on
    ]
    assert first.prompt.renderer.text(sampled, special=True) == f"{call}</s>Seen.</s>"
    assert "There.</tool_response>" in first.prompt.renderer.text(seen["completion_ids"][0])


def test_a_picture_that_the_template_would_lose_in_a_result_moves_to_a_user_turn(play):
    def look():
        """Look."""
        return noise(1)

    template = support.write_text(
        "loses.jinja",
        "{{ tools | tojson if tools }}{% for m in messages %}<|{{ m.role }}|>{% for part in m.content %}"
        "{{ '<image>' if part.type == 'image' and m.role == 'user' else part.text }}{% endfor %}"
        "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
        "{{ eos_token }}{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}",
    )
    first, _ = play([calling("look", "{}"), "."], f"model.chat_template={template}", family="llava", tools=[look])
    bridge = first.prompt.renderer.text(first.turns[1].context_ids, special=True)
    assert bridge == f"<|tool|>It follows.</s><|user|>{'<image>' * 16}</s><|assistant|>"
    assert len(first.turns[1].media["pixel_values"]) == 1


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda: 1 / 0, r"step raised ZeroDivisionError: division by zero \(.*test_environments.py, line"),
        (lambda: time.sleep(2), "step took longer than rollout.tool_timeout, 0.3 seconds"),
        (lambda: "ok", r"step returned 'ok', and not \(observation, reward, done\). If it is a tool, rename it"),
        (lambda: ("ok", float("nan"), True), "step gave the reward nan"),
        (lambda: ("ok", True, 0.5), "step returned 0.5 where it is to say whether"),
        (lambda: (noise(0), 0, False), "a part of the type image, which the model does not take"),
    ],
)
def test_a_batch_of_mostly_failed_episodes_stops_with_the_cause(play, step, message):
    class Faulty(Game):
        def step(self, text):
            return step()

    rows = [{"prompt": "a"}, {"prompt": "b"}]
    with pytest.raises(RunFailure, match=f"failed in 4 of 4 episodes. The first was at .*line 1: .*{message}"):
        play(["."], "train.batch_size=2", "rollout.tool_timeout=0.3", environment=Faulty, rows=rows)


def test_what_cannot_be_played_is_refused_before_any_step(play):
    def untyped(a):
        """Do.

        Args:
            a: What.
        """

    with pytest.raises(InputError, match=r"The tool untyped cannot be described.*type hint"):
        play(["."], tools=[untyped])
    with pytest.raises(InputError, match="two are named add"):
        play(["."], tools=[add, add])
    with pytest.raises(InputError, match="dict has no method reset"):
        play(["."], environment=dict)
    with pytest.raises(InputError, match=r"does not write tools.*model.chat_template=with_tools"):
        play(["."], "model.chat_template=null", tools=[add])
    with pytest.raises(InputError, match="takes no chat of several turns"):
        play(["."], "model.chat_template=null", family="gpt2", environment=Game)


@pytest.mark.parametrize(("rounds", "taken"), [(0, "abc"), (1, "abcde"), (3, "abcdef")])
def test_refill_takes_the_next_rows_in_place_of_tied_groups(tiny, rounds, taken):
    def varies_on_vowels_and_f(prompts, completion_ids):
        return [sum(ids) * (prompt in "aef") for prompt, ids in zip(prompts, completion_ids, strict=True)]

    settings = ["method=dapo", "rollout={samples_per_prompt: 2, max_new_tokens: 3, mask_truncated: false}"]
    settings += [f"rollout.refill={rounds}", "train={batch_size: 3, steps: 2}", "data.shuffle=false"]
    rows = [{"prompt": letter} for letter in "abcdefghij"]
    loop = loop_for(load_config(support.config_writer(tiny)("llama", rows), settings), [varies_on_vowels_and_f])
    loop.step(1)
    samples = loop.monitor.note_finished_step.call_args.args[0]
    assert "".join(sample["prompt"] for sample in samples[::2]) == taken
    assert loop.state.cursor == (0, len(taken))
    assert next(loop.source)[0].prompt.row.example.prompt_text == "abcdefg"[len(taken)]


def test_only_dapo_refills_by_default():
    def refill(*overrides):
        return load_config({"model": {"name": "m"}}, overrides).rollout.refill

    assert [refill("method=dapo"), refill("method=grpo"), refill("method=dapo", "ppo.drop_tied_groups=false")] == [
        3,
        0,
        0,
    ]
    with pytest.raises(InputError, match=r"rollout.refill: this replaces the groups that ppo.drop_tied_groups"):
        refill("method=grpo", "rollout.refill=2")


@pytest.mark.parametrize("is_played", [False, True])
def test_the_tool_call_reward_compares_the_calls_in_any_order(play, is_played):
    other = calling("add", '{"b": 1.0, "a": 7}')
    texts = [ADDING + other, other + ADDING, ADDING, ADDING + other + other, calling("add", "{oops"), "5"]
    expected = [{"name": "add", "arguments": {"a": 2, "b": 3, "c": None}}, support.call("add", '{"a": 7, "b": 1}')]
    schemas = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]
    rows = [{"prompt": "Go.", "tools": schemas, "calls": calls} for calls in (expected, [])]
    played = play(
        lambda turn, number: "." if turn else texts[number],
        *("rewards=[{type: tool_call, column: calls}]", "rollout.samples_per_prompt=6", "train.batch_size=2"),
        "rollout.max_new_tokens=250",
        rows=rows,
        rewards=(),
        tools=[add] if is_played else [],
    )
    assert [one.total_reward for one in played] == [1, 1, 0, 0, 0, 0, *[0, 0, 0, 0, 0, 1]]


def test_an_episode_that_only_calls_tools_gets_nothing_from_step_nor_for_its_last_call(play):
    rows = [{"prompt": "Go.", "answer": "3"}]
    settings = ("rollout.max_turns=2", "rewards=[{type: match, column: answer}]")
    looping, _ = play([ADDING], *settings, environment=Game, tools=[add], rows=rows, rewards=())
    assert looping.rewards.tolist() == [0, 0]


def test_tools_that_need_the_main_thread_run_there(play):
    connection = sqlite3.connect(":memory:")

    def query() -> int:
        """Ask."""
        return connection.execute("select 7").fetchone()[0]

    class Doors(Counter):
        def close(self, door: int) -> str:
            """Close a door.

            Args:
                door: Which.
            """
            signal.signal(signal.SIGUSR2, signal.signal(signal.SIGUSR2, signal.SIG_IGN))
            return f"closed {door}"

    played = play([calling("query", "{}") + calling("close", '{"door": 2}'), "."], tools=[query], environment=Doors)
    assert [said(one)[1:3] for one in played] == [[("tool", "7"), ("tool", "closed 2")]] * 2


@pytest.mark.parametrize(
    ("family", "value", "text", "images"),
    [
        ("llama", lambda: 2**20000, "Error: the result cannot be shown: it cannot be printed", 0),
        ("llama", lambda: [support.user("hi")], "[{'role': 'user', 'content': 'hi'}]", 0),
        ("llava", lambda: noise(0).crop((0, 0, 0, 0)), "Error: the result cannot be shown: its image", 0),
        ("llava", lambda: ["Two:", noise(0), noise(1)], "Two:", 2),
        ("idefics3", lambda: ["<image><s>", noise(0)], "<\u2060image><\u2060s>", 1),
        ("qwen2_audio", lambda: {"type": "audio", "audio": episodes.tone(0)[:0]}, "Error: the result cannot be", 0),
    ],
)
def test_no_result_of_a_tool_fails_its_episode_or_loses_a_picture(play, family, value, text, images):
    def fetch():
        """Fetch."""
        return value()

    first, _ = play([calling("fetch", "{}"), "."], family=family, tools=[fetch])
    assert (first.failure, len(first.turns), len(first.episode.files.get("image", []))) == (None, 2, images)
    assert text_of(first.episode.messages[1]).startswith(text)


def test_failures_are_counted_over_a_step_with_its_refills(tiny):
    class SomeBroken(Game):
        def reset(self, number, seed):
            return 1 / 0 if number >= 3 else super().reset(seed)

    settings = ["method=dapo", "rollout={samples_per_prompt: 4, max_new_tokens: 3, refill: 1}", "data.shuffle=false"]
    config = load_config(support.config_writer(tiny)("llama", [{"number": n} for n in range(9)]), settings)
    groups = next(loop_for(config.updated("train", batch_size=4), environment=SomeBroken).source)
    assert [bool(group.succeeded) for group in groups] == [True, True, True, False, False]


def test_one_call_that_needed_the_main_thread_does_not_take_the_others_time_limit():
    def run_code(code):
        exec(code, {"signal": signal, "time": time})

    def call(code):
        return result_of(event_loop.start(UserThread().call(run_code, 0.5, code)))

    call("pass")
    call("signal.signal(signal.SIGUSR2, signal.getsignal(signal.SIGUSR2))")
    with pytest.raises(CallFailed):
        call("time.sleep(3)")


def test_a_thread_whose_last_call_raised_ends_with_its_environment():
    async def fail():
        thread = UserThread()
        own = await thread.call(threading.current_thread, None)
        with contextlib.suppress(CallFailed):
            await thread.call(int, None, "x")
        return own

    worker = result_of(event_loop.start(fail()))
    for _ in range(100):
        gc.collect()
        worker.join(0.05)
        if not worker.is_alive():
            break
    assert not worker.is_alive()
