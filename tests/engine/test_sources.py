"""Several sources in one run."""

from pathlib import Path

import pandas
import pytest

from forktune import InputError, load_config
from forktune.engine.cli import main as forktune
from forktune.engine.inputs.splits import load_inputs
from tests.support import LORA, PPO, SGD, VARIED_REWARD, close, pairs, ranked, read_json, write_jsonl

SAFE_RLHF = [{"prompt": f"p{n}", "response_0": "a", "response_1": "bb", "safer_id": n % 2} for n in range(4)]


def inputs_for(tiny, *overrides):
    return load_inputs(load_config({"model": {"name": tiny("llama")}}, overrides))


def test_a_list_trains_as_one_file_of_the_same_rows_would(train):
    with_pictures, text = pairs("llava", 4), pairs(count=9)[4:]
    write_jsonl("a.jsonl", with_pictures)
    write_jsonl(
        "b.jsonl", [{"ask": row["prompt"], "chosen": row["chosen"], "rejected": row["rejected"]} for row in text]
    )
    listed = "data.train=[a.jsonl, {path: b.jsonl, limit: 3, repeat: 2, columns: {prompt: ask}}]"
    run = train("llava", LORA, *SGD, listed)
    close(run.weights, train("llava", LORA, *SGD, rows=with_pictures + text[:3] * 2).weights, 1e-6)
    counts = {label: (source["rows_read"], source["rows"]) for label, source in run.summary["sources"].items()}
    assert counts == {"a.jsonl": (4, 4), "b.jsonl": (3, 6)} and run.summary["rows_used"] == 7
    assert "An epoch has 10 rows: 4 of a.jsonl, 6 of b.jsonl." in (run.path / "report.html").read_text()


@pytest.mark.parametrize(
    "method", [("loss.sft_weight=1", "data.pairs=all"), ("method=sft",), (*PPO, VARIED_REWARD)], ids=str
)
def test_each_source_has_the_held_out_figures_that_it_would_have_alone(train, method):
    write_jsonl("x/held.jsonl", pairs(count=11)[8:])
    write_jsonl("y/held.jsonl", ranked(count=14)[12:])
    run = train("llama", *method, "data.eval=[x/held.jsonl, y/held.jsonl]", "train.steps=1")
    figures = run.summary["eval_after"]
    assert list(run.summary["eval_sources"]) == ["held.jsonl", "held.jsonl_2"]
    assert run.summary["eval_data"]["rows_used"] == 5

    def evaluated(data):
        (run.path / "evaluation.json").unlink(missing_ok=True)
        (run.path / "evaluation.jsonl").unlink(missing_ok=True)
        assert forktune(["evaluate", str(run.path), f"data.eval={data}"]) == 0
        return read_json(run.path / "evaluation.json")["tuned"]

    prefix = "eval/sources/held.jsonl/"
    of_first = {f"eval/{key.removeprefix(prefix)}": value for key, value in figures.items() if key.startswith(prefix)}
    assert of_first == pytest.approx(evaluated("x/held.jsonl"), abs=1e-4)
    overall = {key: value for key, value in figures.items() if "/sources/" not in key}
    assert overall == pytest.approx(evaluated("'?/held.jsonl'"), abs=1e-4) and overall != pytest.approx(of_first)


def test_rows_are_held_out_before_they_are_repeated_and_each_copy_draws_its_own_numbers(tiny):
    write_jsonl("a.jsonl", pairs(count=8))
    write_jsonl("b.jsonl", pairs(count=12)[4:])  # half of its prompts are the other's too
    inputs = inputs_for(tiny, "data.train=[{path: a.jsonl, repeat: 3}, b.jsonl]", "data.eval=0.34")
    trained, held_out = ({row.example.prompt_text for row in rows} for rows in (inputs.train, inputs.held_out))
    assert trained and held_out and len(trained) + len(held_out) == len(trained | held_out) == 12
    of_a, of_b = (len(rows) for rows in inputs.held_out.by_source().values())
    assert len({row.index for row in inputs.train}) == len(inputs.train) == 3 * (8 - of_a) + 8 - of_b


def test_a_setting_must_suit_one_source_and_a_sources_own_must_suit_it(tiny):
    write_jsonl("a.jsonl", pairs())
    write_jsonl("b.jsonl", SAFE_RLHF)
    assert len(inputs_for(tiny, "data.train=[a.jsonl, b.jsonl]", "data.prefer_by=safer_id").train) == 12
    assert len(inputs_for(tiny, "data.train=[a.jsonl, {path: b.jsonl, prefer_by: safer_id}]").train) == 12
    for overrides in (
        ["data.train=[a.jsonl, {path: b.jsonl, prefer_by: safer_id}]", "data.prefer_by=safer_id"],
        ["data.train=[{path: a.jsonl, prefer_by: safer_id}, {path: b.jsonl, prefer_by: safer_id}]"],
        ["data.train=[{path: b.jsonl, prefer_by: safer_id}]", "data.prefer_by=safer_id"],
    ):
        with pytest.raises(InputError, match=r"prefer_by has no effect"):
            inputs_for(tiny, *overrides)


def test_resuming_refuses_another_repeat_but_takes_a_list_of_one(train):
    write_jsonl("a.jsonl", pairs())
    train("llama", "data.train=a.jsonl", "train.steps=1", "output_dir=out")
    with pytest.raises(InputError, match="training data had other content"):
        train("llama", "data.train={path: a.jsonl, repeat: 2}", "train.steps=2", "output_dir=out")
    assert train("llama", "data.train=[a.jsonl]", "train.steps=2", "output_dir=out").summary["steps"] == 2


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=[]", "data.train: expected .*at least 1 item"),
        ("data.train=[a, {path: b, limit: 0}]", r"data\.train\.1\.limit: expected greater"),
        (
            "data.train=[a, {path: b, repeats: 2}]",
            r"data\.train\.1\.repeats: there is no such key\. Did you mean repeat",
        ),
        ("data.train=[a, 0.5]", r"data\.train\.1: expected a path"),
        ("data.eval=[{path: b, repeat: 2}]", r"data\.eval\.0\.repeat: held-out rows are scored once"),
        ("data.train={path: b, columns: {label: ok}}", r"data\.train\.columns\.label: method dpo would ignore"),
    ],
)
def test_mistakes_in_a_list(override, message):
    with pytest.raises(InputError, match=message):
        load_config({"model": {"name": "m"}}, [override])


def test_a_frame_trains_as_its_file_does(train):
    rows = pairs(count=4)
    rows[0]["system"] = "Be brief."  # the frame has NaN in the other rows
    close(train("llama", train_data=pandas.DataFrame(rows)).weights, train("llama", rows=rows).weights, 0)
    with pytest.raises(InputError, match="not of one type"):
        train("llama", train_data=pandas.DataFrame([rows[0], rows[1] | {"chosen": 7}]))
    assert not Path("runs/run2").exists()
