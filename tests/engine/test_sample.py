"""The sample command, and generate's options."""

import functools
import re
import shutil
import string
from pathlib import Path

import pytest
import transformers

from forktune import load_config
from forktune.data.rendering.renderer import Renderer
from forktune.engine.cli import main as forktune
from forktune.engine.commands.keeping import SampleFilter
from forktune.engine.config.reward_schema import labels_of
from forktune.engine.rollouts.local_sampler import LocalSampler
from forktune.engine.rollouts.source import _SAMPLES_A_CALL
from tests import support
from tests.engine.ranks import on_two_ranks
from tests.rewards import checksum
from tests.support import LORA, VARIED_REWARD, bot, call, pairs, read_jsonl, user
from tests.tiny import tokenizer

# A random model hardly ever ends its turn, and a cut answer is left out.
ROLLOUT = f"rollout={{samples_per_prompt: 3, max_new_tokens: 60, stop: {list(string.ascii_lowercase)}}}"


def sample(config, out, *arguments):
    assert forktune(["sample", config, out, ROLLOUT, *arguments]) == 0
    return read_jsonl(out)


def test_the_advice_works_where_every_answer_is_cut(configure, capsys):
    config = configure()
    settings = ["data.eval=0.25", "rollout={samples_per_prompt: 1, max_new_tokens: 1}"]
    assert forktune(["sample", config, "out.jsonl", *settings]) == 2
    shutil.rmtree(re.search(r"kept in (\S+), .*higher rollout.max_new_tokens, remove", capsys.readouterr().err)[1])
    assert sample(config, "out.jsonl", "data.eval=0.25") and read_jsonl("out-held-out.jsonl")


def test_all_best_and_pairs_are_of_the_same_answers_and_train(configure, capsys):
    config = configure(rows=[row | {"id": number, "label": False, "answer": "x"} for number, row in enumerate(pairs())])
    everything, best, paired = (
        sample(config, f"{keep}.jsonl", VARIED_REWARD, "--keep", keep) for keep in ("all", "best", "pairs")
    )
    assert "source_chosen, source_label, source_rejected" in capsys.readouterr().err
    for row, of_best, source in zip(everything, best, pairs(), strict=True):
        texts = [one["answer"] for one in row["answers"]]
        assert [one["score"] for one in row["answers"]] == checksum(texts) == sorted(checksum(texts), reverse=True)
        assert (of_best["prompt"], of_best["completion"], of_best["answer"]) == (source["prompt"], texts[0], "x")
    untied = [row for row in everything if row["answers"][0]["score"] > row["answers"][-1]["score"]]
    expected = [(row["id"], row["answers"][0]["answer"], row["answers"][-1]["answer"]) for row in untied]
    assert [(row["id"], row["chosen"], row["rejected"]) for row in paired] == expected and len(untied) > 4

    for method, file, rows in (("sft", "best", 8), ("dpo", "pairs", len(untied)), ("dpo", "all", len(untied))):
        out = f"output_dir={method}-{file}"
        assert forktune(["train", config, f"method={method}", f"data.train={file}.jsonl", out, "train.steps=1"]) == 0
        assert support.Run(f"{method}-{file}").summary["rows_used"] == rows


def kept(keep, rewards, *answers):
    """Each answer is its text, the score of each reward, and whether it finished. Return the rows and the notes."""
    config = load_config({"method": "rloo", "model": {"name": "m"}, "rewards": rewards})
    keeper = SampleFilter(keep, config.rewards, Renderer(tokenizer(), 64))
    labels = labels_of(config.rewards)
    sampled = [
        {"answer": text, "score": sum(filter(None, scores)), "rewards": dict(zip(labels, scores, strict=True))}
        | {"finished": finished}
        for text, *scores, finished in answers
    ]
    return keeper.columns_for(sampled), "\n".join(keeper.summary())


OWN, MATCH, LENGTH = {"type": "python", "function": "r.py:own"}, {"type": "match", "column": "a"}, {"type": "length"}


def test_cut_unscored_and_empty_answers_are_neither_the_best_nor_the_worst():
    answers = [("cut", -1, False), ("unscored", None, True), ("<think>only</think>", -1, True), ("cut too", -9, False)]
    answers += [("bad", -4, True), ("good", -2, True)]
    assert kept("best", [OWN], *answers)[0] == [{"completion": "good", "score": -2}]
    assert kept("pairs", [OWN], *answers)[0] == [
        {"chosen": "good", "rejected": "bad", "chosen_score": -2, "rejected_score": -4}
    ]
    (row,), notes = kept("all", [OWN], *answers)
    assert [one["answer"] for one in row["answers"]] == ["good", "bad"]
    assert re.search(r"5 answers' mean score is -3.4.*2 answer.s. are cut.*1 answer.s. have no score", notes, re.S)


@pytest.mark.parametrize(
    ("rewards", "short", "long", "best"),
    [
        ([MATCH, LENGTH], (0, -2), (1, -9), "long"),
        ([MATCH, LENGTH], (1, -2), (1, -9), "short"),
        ([MATCH, LENGTH], (0, -2), (0, -9), None),
        ([MATCH, LENGTH], (None, -2), (None, -9), None),
        ([OWN, LENGTH], (0, -2), (0, -9), None),
        ([OWN], (1,), (1,), "short"),
        ([OWN], (0,), (-1,), "short"),
        ([OWN | {"scale": -1}], (0,), (0,), "short"),
        ([LENGTH], (-2,), (-9,), "short"),
    ],
)
def test_best_is_a_right_answer_or_none(rewards, short, long, best):
    rows, notes = kept("best", rewards, ("short", *short, True), ("long", *long, True))
    assert [row["completion"] for row in rows] == ([best] if best else [])
    assert ("no right answer" in notes) == (best is None)


def test_half_a_character_in_another_column_is_refused_before_any_sampling(configure, capsys):
    config = configure(rows=[{"prompt": "Hi", "note": "é \ud83d"}])
    with support.counted(LocalSampler, "__init__") as built:
        assert forktune(["sample", config, "out.jsonl"]) == 2
    assert "line 1" in capsys.readouterr().err and not built.called


def test_the_written_rows_have_the_prompts_that_were_sampled_from(configure, tiny):
    picture = {"type": "image"}
    rows = [
        {"question": "Plain?", "image": support.picture(0), "system": "Be brief."},
        {"prompt": "Before <image> after", "images": [f"data:image/png;base64,{support.base64_picture(1)}"]},
        {"messages": [user([picture, {"type": "text", "text": "A"}]), bot("B"), user("C"), bot("D")], "image": "2.png"},
        {"chosen": "\n\nHuman: Hi\n\nAssistant: Yes", "rejected": "\n\nHuman: Hi\n\nAssistant: No"},
        {"prompt": [user('[{"role": "user", "content": "text that looks like a chat"}]')]},
        {"instruction": "Add", "input": "1 and 2", "history": [["Hello", "Hi"]], "output": "3"},
    ]
    support.picture(2)
    rows[0]["corrupted_images"] = ["2.png"]
    config = configure("llava", rows)
    written = sample(config, "elsewhere/out.jsonl", "rollout.samples_per_prompt=1")
    renderer = support.renderer_for(tiny("llava"))
    before, after = (support.prepared(renderer, file, "prompt") for file in ("run0.jsonl", "elsewhere/out.jsonl"))
    assert list(before.index["prompt_hash"]) == list(after.index["prompt_hash"]) and len(after) == 6
    assert written[0]["prompt"] == "Plain?" and Path(written[0]["corrupted_images"][0]).samefile("2.png")


def test_tools_and_calls_come_along(configure):
    tools = [{"type": "function", "function": {"name": "f"}}]
    chat = [user("Go"), bot("", tool_calls=[call("f", {"a": 1})]), {"role": "tool", "content": "done"}]
    template = f"model.chat_template={support.TEMPLATES}/forgets_reasoning.jinja"
    (row,) = sample(configure(rows=[{"prompt": chat, "tools": tools}]), "out.jsonl", template, VARIED_REWARD)
    assert row["tools"] == tools and row["prompt"][1]["tool_calls"] == chat[1]["tool_calls"]


FAILS_ONCE = """
import os
def score(prompts, responses):
    open("calls", "a").write("x" * len(prompts))
    if "Say 5" in prompts and os.path.exists("down"):
        raise ValueError("down")
    return list(map(len, responses))
"""


def test_it_resumes_without_scoring_a_finished_batch_again(configure, monkeypatch, capsys):
    monkeypatch.setitem(_SAMPLES_A_CALL, "cpu", 6)
    config, reward = (
        configure(),
        f"rewards=[{{type: python, function: '{support.write_text('r.py', FAILS_ONCE)}:score'}}]",
    )
    expected = sample(config, "whole.jsonl", reward)
    Path("down").touch()
    assert forktune(["sample", config, "out.jsonl", ROLLOUT, reward]) == 2 and not Path("out.jsonl").exists()
    with Path(".out.jsonl.partial/answers.jsonl").open("a") as file:
        file.write('{"answers": [{"ans')  # as a kill leaves it
    Path("down").unlink()
    assert forktune(["sample", config, "out.jsonl", ROLLOUT, reward, "seed=1"]) == 2
    assert "before a change of the seed" in capsys.readouterr().err
    Path("calls").unlink()
    assert sample(config, "out.jsonl", reward) == expected and len(Path("calls").read_text()) == 4 * 3
    assert not list(Path().glob(".*partial")) and forktune(["sample", config, "out.jsonl"]) == 2


def test_a_mended_reward_scores_the_earlier_answers_again(configure, monkeypatch):
    monkeypatch.setitem(_SAMPLES_A_CALL, "cpu", 6)
    config, reward = configure(), "rewards=[{type: python, function: 'r.py:score'}, {type: length, scale: 0.5}]"
    support.write_text("r.py", FAILS_ONCE)
    Path("down").touch()
    assert forktune(["sample", config, "out.jsonl", ROLLOUT, reward]) == 2
    assert len(support.read_jsonl(".out.jsonl.partial/answers.jsonl")) == 4
    support.write_text("r.py", "def score(completion_ids):\n    return [ids[0] % 5 or None for ids in completion_ids]")
    assert sample(config, "out.jsonl", reward) == sample(config, "whole.jsonl", reward)


def sample_on_a_rank(config, rank):
    sample(config, "two.jsonl", VARIED_REWARD, "data.eval=0.25")


def test_two_ranks_write_the_file_of_one_and_held_out_prompts_are_set_aside(configure, train):
    config = configure()
    assert on_two_ranks(functools.partial(sample_on_a_rank, config)) == [0, 0]
    rows = sample(config, "one.jsonl", VARIED_REWARD, "data.eval=0.25")
    assert rows == read_jsonl("two.jsonl")
    held_out = read_jsonl("one-held-out.jsonl")
    assert held_out == [row for row in pairs() if row["prompt"] not in {one["prompt"] for one in rows}]
    of_training = {sample["prompt"] for sample in train("llama", "data.eval=0.25").samples}
    assert of_training == {row["prompt"] for row in held_out}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["out.csv"], r"ends in \.jsonl"),
        (["out.jsonl", "--keep", "best"], "needs rewards"),
        (["out.jsonl", "train.steps=3"], "sample would ignore it"),
        (["out.jsonl", "rewards=[{type: length}]", "rollout.samples_per_prompt=1", "--keep", "pairs"], "two answers"),
        (["out.jsonl", "rewards=[{type: length}]", "rollout.max_new_tokens=1"], "cut at rollout.max_new_tokens"),
        (["out.jsonl", ROLLOUT, "rewards=[{type: match, column: chosen}]", "--keep", "pairs"], "all score alike"),
        (["out.jsonl", ROLLOUT, "rewards=[{type: match, column: chosen}]", "--keep", "best"], "8 prompt.* no right"),
    ],
)
def test_mistakes(configure, capsys, arguments, message):
    assert forktune(["sample", configure(), *arguments]) == 2 and re.search(message, capsys.readouterr().err)


def test_a_long_prompt_does_not_shorten_the_others_answers(train, tiny):
    trained = train("gpt2", LORA, "train.steps=1")
    context = transformers.AutoConfig.from_pretrained(tiny("gpt2")).n_positions
    file = support.write_jsonl("prompts.jsonl", [{"prompt": "a" * (context - 2)}, {"prompt": "b"}])
    assert forktune(["generate", str(trained.path), "--data", file, "--max-new-tokens", "8", "--tuned-only"]) == 0
    long, short = read_jsonl(trained.path / "generations.jsonl")
    renderer = support.renderer_for(trained.final)
    long_fork, short_fork = (row.forks[0] for row in support.prepared(renderer, file, "prompt"))
    assert short["tuned"] == support.likeliest_text(trained.final, short_fork, 8) and "start" not in short
    assert long["tuned"] == support.likeliest_text(trained.final, long_fork, context - len(long_fork.prompt))
