"""The sample command, and generate's options."""

import functools
import re
from pathlib import Path

import pytest
import transformers

from forktune.engine.cli import main as forktune
from forktune.engine.rollouts import generator
from tests import support
from tests.engine.ranks import on_two_ranks
from tests.rewards import checksum
from tests.support import LORA, VARIED_REWARD, bot, call, pairs, read_jsonl, user

ROLLOUT = "rollout={samples_per_prompt: 3, max_new_tokens: 4}"


def sample(config, out, *arguments):
    assert forktune(["sample", config, out, ROLLOUT, *arguments]) == 0
    return read_jsonl(out)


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
    monkeypatch.setitem(generator._SAMPLES_A_CALL, "cpu", 6)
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
    support.write_text("r.py", f"{FAILS_ONCE}# mended")
    assert sample(config, "out.jsonl", reward) == expected and len(Path("calls").read_text()) == 4 * 3
    assert "the first 4 prompts keep the scores of the old" in capsys.readouterr().err
    assert not list(Path().glob(".*partial")) and forktune(["sample", config, "out.jsonl"]) == 2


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
        (["out.jsonl", "rewards=[{type: length}]", "rollout.max_new_tokens=1", "--keep", "pairs"], "all score alike"),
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
