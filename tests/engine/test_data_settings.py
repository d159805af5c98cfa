"""data.prompt, data.system, data.map, data.ignore and data.max_pixels, and the defaults of a config."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from forktune import InputError, load_config, run
from forktune.data.example import text_of
from forktune.engine.cli import main as forktune
from forktune.engine.inputs.splits import load_inputs
from tests.support import (
    LORA,
    ROOT,
    TEMPLATES,
    Run,
    bot,
    call,
    clip,
    close,
    pairs,
    picture,
    ranked,
    read_jsonl,
    user,
    write_jsonl,
    write_text,
)

BRIEF = {"role": "system", "content": "Be brief."}


@pytest.fixture
def rows_of(configure):
    def loaded(rows, *overrides, family="llama"):
        return load_inputs(load_config(configure(family, rows), ["method=sft", *overrides])).train

    return loaded


def said(row):
    return [text_of(message) for message in row.example.messages]


def test_sft_scores_every_turn_and_dpo_every_pair_by_default(rows_of):
    chat = [user("Tide?"), bot("", tool_calls=[call("tide", {})]), {"role": "tool", "content": "5"}, bot("5 m.")]
    assert rows_of([{"messages": chat}], f"model.chat_template={TEMPLATES}/forgets_reasoning.jinja")[
        0
    ].example.candidates[0].scored == [0, 2]
    assert len(rows_of(ranked(count=1), "method=dpo")[0].example.pairs) == 5
    modpo = {"method": "modpo", "model": {"name": "x"}, "loss": {"weights": [1, 1]}}
    config = load_config(modpo | {"rewards": [{"type": "column", "chosen": "a", "rejected": "b"}]})
    assert config.data.pairs == "extremes"


def test_a_prompt_is_formatted_over_the_columns(rows_of):
    row = {"Question": "Which?", "choices": ["a", "b"], "info": {"n": 2}, "hint": None, "answer": "a"}
    template = "data.prompt='{question} {choices} {choices[1]} {info.n:02d}{hint} {{x}}'"
    assert said(rows_of([row], template)[0]) == ["Which? ['a', 'b'] b 02 {x}", "a"]
    with pytest.raises(InputError, match=r"line 1: data.prompt has \{boxed\}.*write \{\{boxed\}\}"):
        rows_of([row], "data.prompt='{question} {boxed}'")
    with pytest.raises(InputError, match=r"the row has no question\.__class__"):
        rows_of([row], "data.prompt='{question.__class__}'")
    with pytest.raises(InputError, match=r"override: data.prompt: \{\} names no column"):
        rows_of([row], "data.prompt='{question} boxed{}'")


def test_prompt_stands_for_the_rows_own_turn_which_a_template_may_not_drop(rows_of):
    forms = [
        {"instruction": "Why?", "output": "So."},
        {"messages": [user("Why?"), bot("So.")]},
        {"chosen": [user("Why?"), bot("So.")], "rejected": [user("Why?"), bot("No.")]},
        {"prompt": "Why? Think.", "completion": "So."},  # as `sample` wrote it
    ]
    assert [said(row) for row in rows_of(forms, "data.prompt='{prompt} Think.'")] == [["Why? Think.", "So."]] * 4
    with pytest.raises(InputError, match=r"leaves out the row's own prompt.*add instruction to data.ignore"):
        rows_of(forms[:1], "data.prompt=Think.")
    assert said(rows_of(forms[:1], "data.prompt=Think.", "data.ignore=[instruction]")[0]) == ["Think.", "So."]


def test_a_column_that_the_template_already_added_is_not_added_again(rows_of):
    rows = [{"prompt": prompt, "context": "In 1931.", "completion": "So."} for prompt in ("When?", "When? (In 1931.)")]
    assert [said(row)[0] for row in rows_of(rows, "data.prompt='{prompt} ({context})'")] == ["When? (In 1931.)"] * 2


def test_advice_for_a_key_says_that_the_source_has_its_own(rows_of):
    rows = [{"prompt": "When?", "context": "In 1931.", "completion": "So."}]
    with pytest.raises(InputError, match=r"(?s)data\.ignore=\[hint, context\].*has its own ignore"):
        rows_of(rows, "data.train={path: run0.jsonl, ignore: [hint]}")
    assert said(rows_of(rows, "data.train={path: run0.jsonl, ignore: [hint, context]}")[0]) == ["When?", "So."]


def test_a_speech_set_needs_only_a_constant_prompt(rows_of):
    settings = ("data.prompt=Transcribe.", "data.columns.completion=sentence")
    (found,) = rows_of([{"audio": clip(0), "sentence": "Seven."}], *settings, family="qwen2_audio")
    (expected,) = rows_of([{"audio": clip(0), "prompt": "Transcribe.", "completion": "Seven."}], family="qwen2_audio")
    assert found.answers_content() == expected.answers_content()


def test_the_system_prompt_goes_to_the_rows_that_have_none_and_a_source_may_have_its_own(rows_of):
    rows = [{"prompt": "Why?", "completion": "So."}, {"messages": [BRIEF, user("Why?"), bot("So.")]}]
    assert [said(row)[0] for row in rows_of(rows, "data.system=Be kind.")] == ["Be kind.", "Be brief."]
    both = "data.train=[run0.jsonl, {path: run0.jsonl, limit: 1, system: Be bold., prompt: '{prompt}!'}]"
    found = [said(row)[:2] for row in rows_of(rows, "data.system=Be kind.", both)]
    assert found == [["Be kind.", "Why?"], ["Be brief.", "Why?"], ["Be bold.", "Why?!"]]


def test_max_pixels_reaches_the_model(configure):
    rows = [{"prompt": "?", "completion": "a", "images": [picture(0, (200, 100))]}]
    inputs = load_inputs(load_config(configure("llava", rows), ["method=sft", "data.max_pixels=800"]))
    assert inputs.renderer.media_of(inputs.train[0])["image"][0].size == (20, 40)


@pytest.mark.parametrize("setting", ["data.max_pixels=800", "data.media_root=.", "data.group_by=speaker"])
def test_a_setting_that_matches_no_row_is_refused(rows_of, setting):
    with pytest.raises(InputError, match=setting.partition("=")[0]):
        rows_of(pairs(), setting, "data.eval=0.5")


MAP = """
from pathlib import Path

def convert(row):
    suffix = Path("suffix.txt").read_text()
    return [{"prompt": row["q"], "completion": text + suffix} for text in row["texts"]] or None
"""


def test_map_gives_any_number_of_rows_and_is_never_stale(rows_of):
    write_text("prepare.py", MAP)
    raw = [{"q": "A?", "texts": ["a", "b"]}, {"q": "B?", "texts": []}]
    config = "data.map=prepare.py:convert", "data.train=run0.jsonl"
    for suffix in "!?":
        write_text("suffix.txt", suffix)
        rows = rows_of(raw, *config)
        assert [said(row) for row in rows] == [["A?", f"a{suffix}"], ["A?", f"b{suffix}"]]
    assert rows[1].place == "run0.jsonl, line 1, item 2" and rows.report.skipped == {"left out by data.map": 1}
    with pytest.raises(InputError, match=r"line 1: prepare.py:convert raised KeyError: 'q' \(.*prepare.py, line 6\)"):
        rows_of([{"texts": ["a"]}], config[0])


def test_templates_and_the_example_functions_convert_published_data_sets(tiny):
    page = (ROOT / "docs/data.md").read_text(encoding="utf-8")
    instruction = "method: sft\n" + re.search(r"^```text\n(data:\n  system.*?)^```", page, re.S | re.M)[1]
    speech = "{method: sft, data: {prompt: Transcribe this clip., columns: {completion: sentence}}}"
    mmau = '{method: sft, data: {prompt: "{question}\\nChoose one of: {choices}", columns: {audios: audio_id}}}'
    trees, label_studio = (f"data: {{map: '{ROOT}/examples/converting.py:{name}'}}" for name in ("rankings", "votes"))

    def loaded(settings, rows, family="llama"):
        overrides = [f"model.name={tiny(family)}", f"data.train={write_jsonl('raw.jsonl', rows)}"]
        return [said(row) for row in load_inputs(load_config(write_text("a.yaml", settings), overrides)).train]

    dolly = {"instruction": "When?", "context": "In 1931.", "response": "1931", "category": "qa"}
    assert loaded(instruction, [dolly]) == [["Answer from the passage.", "In 1931.\n\nWhen?", "1931"]]
    spoken = {"audio": clip(0), "sentence": "Seven."}
    assert loaded(speech, [spoken], "qwen2_audio") == [["Transcribe this clip.", "Seven."]]
    question = {"id": "a", "audio_id": clip(0), "question": "Who?", "choices": ["Man", "Robot"], "answer": "Man"}
    assert loaded(mmau, [question], "qwen2_audio") == [["Who?\nChoose one of: ['Man', 'Robot']", "Man"]]

    def node(role, text, rank=None, *replies):
        return {"role": role, "text": text, "rank": rank, "replies": list(replies)}

    later = node("prompter", "More?", None, node("assistant", "d", 1), node("assistant", "c", 0))
    tree = node("prompter", "Hi?", None, node("assistant", "b", 1), node("assistant", "a", 0, later))
    assert loaded(trees, [{"prompt": tree}]) == [["Hi?", "a", "b"], ["Hi?", "a", "More?", "c", "d"]]
    votes = [{"result": [{"type": "pairwise", "value": {"selected": "right"}}]}, {"result": []}]
    task = {"id": 1, "data": {"prompt": "Hi?", "answer1": "a", "answer2": "b"}, "annotations": votes}
    assert loaded(label_studio, [task]) == [["Hi?", "b", "a"]]


def test_another_users_map_runs_only_with_consent_and_is_never_inherited(configure, capsys):
    write_text("prepare.py", "def same(row):\n    open('ran', 'w').close()\n    return row\n")
    config = configure()
    run(load_config(config, ["data.map=prepare.py:same", "data.eval=0.25", "train.steps=1"]))
    shutil.rmtree(".state")
    Path("ran").unlink()
    assert forktune(["evaluate", "runs/run0"]) == forktune(["generate", "runs/run0", "--data", "run0.jsonl"]) == 2
    assert forktune(["generate", "runs/run0", "--prompt", "?", "--max-new-tokens", "1"]) == 0
    assert load_config(config).data.map is None and not Path("ran").exists()
    assert forktune(["evaluate", "runs/run0", "--trust-code"]) == 0 and Path("ran").exists()


def test_generate_asks_as_the_run_did(train):
    rows = [{"question": f"{n}?", "answer": "a"} for n in range(4)]
    done = train("llama", "method=sft", "data.prompt='{question} Think.'", "data.system=Be kind.", rows=rows)
    assert forktune(["generate", str(done.path), "--prompt", "Why?", "--max-new-tokens", "1", "--out", "a.jsonl"]) == 0
    assert read_jsonl("a.jsonl")[0]["prompt"] == "system: Be kind.\n\nuser: Why? Think."


def test_a_resumed_run_keeps_its_own_value_for_each_key_that_is_left_out(configure, train):
    own = (LORA, "loss.beta=0.3", "data.system=Be kind.", "train.schedule=constant", "seed=5")
    config = configure()
    run(load_config(config, [*own, "train.steps=1"]))
    run(load_config(config, ["train.epochs=2"]))
    close(Run("runs/run0").weights, train("llama", *own, "train.epochs=2").weights, 0)
    with pytest.raises(InputError, match=r"loss.beta was 0.3, and is now 0.2"):
        run(load_config(config, ["loss.beta=0.2", "train.steps=9"]))


def test_a_second_stage_inherits_the_template_settings(tiny, train):
    source = Path(tiny("llama"), "chat_template.jinja").read_text()
    write_text("own.jinja", "{{ opening }}{{ closing }}" + source)
    first = train(
        "llama", "method=sft", "model.chat_template=own.jinja", "model.chat_template_kwargs={opening: A, closing: B}"
    )
    assert forktune(["export", str(first.path), "exported"]) == 0
    for start in (first.path, first.final, first.path / "checkpoints/step-2", "./exported"):
        config = load_config(
            "run0.yaml", [f"model.name={start}", "output_dir=new", "model.chat_template_kwargs.closing=C"]
        )
        inputs = load_inputs(config)
        assert inputs.renderer.text(inputs.train[0].prompt_ids).startswith("AC")


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        (["ppo.clip=0.1"], "ppo.clip"),
        (["ppo.clip_high=0.5"], "ppo.clip_high"),
        (["train.steps=3", "train.epochs=2"], "train.epochs"),
        (["rollout.max_sampler_gap=1"], "rollout.max_sampler_gap"),
        (["kl.coef=0.1", "kl.horizon=500"], "kl.horizon"),
        (["model.reference=other"], "model.reference"),
        (["method=dpo", "rewards=[]", "loss.name=simpo", "model.reference=other"], "model.reference"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(overrides, key):
    with pytest.raises(InputError, match=f"override: {key}: "):
        load_config({"method": "dapo", "model": {"name": "x"}, "rewards": [{"type": "length"}]}, overrides)


def test_grpo_is_rloo_with_standardised_advantages_and_an_override_of_the_length_replaces_the_files():
    given = {"model": {"name": "x"}, "train": {"epochs": 3}}
    grpo = load_config(given | {"method": "grpo"}, ["train.steps=5"])
    assert (grpo.rollout.max_new_tokens, grpo.rollout.samples_per_prompt, grpo.kl.coef) == (512, 8, 0)
    assert (grpo.ppo.epochs, grpo.ppo.minibatch_size, grpo.ppo.advantage) == (1, None, "standardized")
    assert (grpo.train.steps, grpo.train.epochs) == (5, 1)
    assert load_config(given | {"method": "ppo"}).rollout.max_new_tokens == load_config(given).eval_answer_tokens == 512


def test_a_python_object_in_a_config_is_refused_by_its_key():
    assert load_config({"model": {"name": Path("x")}, "seed": np.int64(3)}).seed == 3
    with pytest.raises(InputError, match=r"rewards\.0: expected text.*but found a builtin_function"):
        load_config({"model": {"name": "x"}, "rewards": [len]})
