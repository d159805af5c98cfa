"""Held-out rows are really held out: from this run, and from the run that it starts from."""

import datasets
import numpy as np
import pytest

from forktune import InputError, load_config
from forktune.data import split_groups
from forktune.engine.cli import main as forktune
from forktune.engine.inputs.splits import load_inputs
from tests.support import LORA, bot, pairs, picture, read_json, read_jsonl, user, write_jsonl


@pytest.fixture
def split(configure):
    def inputs(rows, *overrides, family="llama"):
        loaded = load_inputs(load_config(configure(family, rows), overrides))
        return list(loaded.train), list(loaded.held_out)

    return inputs


def prompts(rows):
    return {row.example.prompt_text for row in rows}


def test_a_groups_draw_is_uniform_and_changes_with_the_seed():
    first, second = (split_groups.draws(np.arange(20_000), seed) for seed in (0, 1))
    assert np.histogram(first, 10, (0, 1))[0] == pytest.approx([2000] * 10, abs=150)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.03


def test_every_method_model_and_instruction_holds_out_the_same_rows(split):
    rows = pairs(count=200)
    _, for_sft = split(rows, "method=sft", "data.eval=0.2")
    assert 25 < len(for_sft) < 55
    tied = [row | {"rejected": row["chosen"]} if n % 10 == 0 else row for n, row in enumerate(rows)]
    train, for_dpo = split(tied[::-1], "data.eval=0.2", family="gpt2")
    assert prompts(for_dpo) == prompts(for_sft) & prompts(train + for_dpo)
    _, asked = split(rows, "method=grpo", "data.eval=0.2", "data.prompt='{prompt} Think.'")
    assert {text.removesuffix(" Think.") for text in prompts(asked)} == prompts(for_sft)
    as_sampled = [row | {"prompt": row["prompt"] + " Think."} for row in rows]
    assert prompts(split(as_sampled, "data.eval=0.2", "data.prompt='{prompt} Think.'")[1]) == prompts(asked)


def test_no_image_is_on_both_sides_even_through_a_row_with_two(split):
    rows = [{"prompt": f"{n}?", "completion": "a", "images": [picture(n // 2)]} for n in range(24)]
    rows += [{"prompt": "Both?", "completion": "a", "images": [picture(n), picture(n + 6)]} for n in range(6)]
    train, held_out = (
        {digest for row in part for digest in row.example.media_digests}
        for part in split(rows, "method=sft", "data.eval=0.4", family="llava")
    )
    assert train and held_out and not train & held_out


def test_group_by_keeps_a_columns_values_apart_and_splits_rows_of_one_image(split):
    rows = [{"prompt": f"{n // 5} {n}", "completion": "a", "who": n // 5, "image": picture(0)} for n in range(40)]
    with pytest.raises(InputError, match=r"none can be held out.*data\.group_by"):
        split(rows, "method=sft", "data.eval=0.3", family="llava")
    parts = split(rows, "method=sft", "data.eval=0.3", "data.group_by=who", family="llava")
    train, held_out = ({text.split()[0] for text in prompts(part)} for part in parts)
    assert train and held_out and not train & held_out


def test_a_chat_and_its_beginning_stay_together_but_a_shared_example_ties_no_rows(split):
    chats = [[user(f"{n}?"), bot("a"), user("More?"), bot("b")] for n in range(20)]
    train, held_out = split(
        [{"messages": chat[:end]} for chat in chats for end in (2, 4)], "method=sft", "data.eval=0.5"
    )
    assert not prompts(train) & prompts(held_out)
    few_shot = [{"messages": [user("Example?"), bot("a"), user(f"{n}?"), bot("b")]} for n in range(20)]
    assert all(len(part) > 3 for part in split(few_shot, "method=sft", "data.eval=0.5"))


def test_a_later_stage_holds_out_nothing_that_any_stage_before_it_trained_on(train, split):
    rows = pairs(count=40)
    first = train("llama", "method=sft", LORA, "data.eval=0.3", "train.steps=1", rows=rows)
    never_trained = {
        record["prompt"] for record in read_jsonl(first.path / "held-out-scores.jsonl") if "prompt" in record
    }
    second = train("llama", f"model.name={first.path}", LORA, "train.steps=1", rows=pairs(count=44)[40:])
    trained, held_out = split(rows, f"model.name={second.path}", "data.eval=0.2", "seed=7")
    assert held_out and prompts(held_out) <= never_trained and len(trained) + len(held_out) == 40
    with pytest.raises(InputError, match="was trained on every row"):
        split(pairs(count=44)[40:], f"model.name={second.path}", "data.eval=0.5")


def test_trained_rows_of_a_held_out_file_give_no_figure_unless_asked_for_and_then_no_verdict(train, capsys):
    write_jsonl("mixed.jsonl", pairs(count=11)[5:])
    done = train("llama", "data.eval=mixed.jsonl")
    assert done.summary["rows_held_out"] == 3 and "3 row(s) of mixed.jsonl are left out" in capsys.readouterr().err
    evaluate = ["evaluate", str(done.path), "data.eval=run0.jsonl"]
    assert forktune(evaluate) == 2 and "--include-trained" in capsys.readouterr().err
    assert forktune([*evaluate, "--include-trained"]) == 0
    printed = capsys.readouterr()
    assert "8 were trained on" in printed.err and "with trained rows" in printed.out
    written = read_json(done.path / "evaluation.json")
    assert (written["trained_rows"], written["changes"]) == (8, {})
    assert [finding["kind"] for finding in written["findings"]] == ["note"]
    with pytest.raises(InputError, match="none is held out"):
        train("llama", "data.eval=run0.jsonl")


@pytest.mark.parametrize("path", ["set", "set/*.jsonl"])
def test_a_test_file_among_the_training_shards_is_refused(split, path):
    write_jsonl("set/part-0.jsonl", pairs(count=4))
    write_jsonl("set/test.jsonl", pairs(count=6)[4:])
    with pytest.raises(InputError, match=r"test.jsonl is named like held-out data.*data.train=\[set/part-0.jsonl\]"):
        split(None, f"data.train={path}", "data.eval=0.5")
    assert [len(part) for part in split(None, "data.train=[set/part-0.jsonl]", "data.eval=set")] == [4, 2]


def test_data_eval_takes_a_data_sets_held_out_split(split):
    parts = {"train": pairs(count=4), "test": pairs(count=6)[4:]}
    datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in parts.items()}).save_to_disk("set")
    _, held_out = split(None, "data.train=set", "data.eval=set")
    assert prompts(held_out) == {row["prompt"] for row in parts["test"]}
