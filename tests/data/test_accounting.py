"""Whatever a row says either reaches the model or stops the run, with advice that works."""

import base64
import io
import json
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image

from forktune import InputError
from forktune.data.example import text_of
from forktune.data.formats.options import ReadOptions
from forktune.data.formats.reader import Reader
from forktune.data.rendering.renderer import Renderer
from forktune.data.sources.opening import from_rows
from tests.support import (
    bot,
    call,
    clip,
    marked,
    picture,
    prepared,
    renderer_for,
    template,
    user,
    write_jsonl,
    write_text,
)
from tests.tiny import tokenizer

PLAIN = {"prompt": "Why?", "completion": "So."}


@pytest.fixture
def read(tiny):
    def rows_of(rows, need="completion", family="llama", **options):
        return prepared(renderer_for(tiny(family)), [rows] if isinstance(rows, dict) else rows, need, **options)

    return rows_of


@pytest.fixture
def read_with_tools(tiny):
    tokenizer = renderer_for(tiny("llama")).tokenizer
    tokenizer.chat_template = template("forgets_reasoning")
    return lambda row, need="completion": prepared(Renderer(tokenizer, 2048), [row], need)


def said(row):
    return [(message["role"], text_of(message)) for message in row.example.messages]


def png():
    buffer = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (9, 9), np.uint8)).save(buffer, "PNG")
    return buffer.getvalue()


def test_metadata_passes_without_a_setting(read):
    of_row = {"id": 3, "source": "web", "category": "qa", "url": "https://example.org/a", "score": 4.5, "context": ""}
    of_row |= {"text": "### Why? So.", "question": "Why?", "rating": 5, "weight": 1, "meta": {"split": "a"}}
    chat = [user("Why?", id="m1", timestamp=5, language="en", refusal=None), bot("So.", annotations=[], model="x")]
    (expected,) = read(PLAIN)
    assert (
        read(PLAIN | of_row)[0].answers_content()
        == read({"messages": chat})[0].answers_content()
        == expected.answers_content()
    )


@pytest.mark.parametrize(
    ("columns", "advice"),
    [
        ({"context": "In 1931."}, r'prompt: "\{prompt\}\\n\\n\{context\}"'),
        ({"choices": ["red", "blue"]}, "a part of the question"),
        ({"options": [12, 14.5]}, "a part of the question"),
        ({"A": "red", "B": "blue", "C": "green"}, "a part of the question"),
        ({"system_message": "Be brief."}, "data.columns.system=system_message"),
        ({"reasoning": "Because."}, "a part of the answer"),
        ({"feedback": "thumbs_down"}, "data.columns.label=feedback"),
        ({"is_correct": False}, "data.columns.label=is_correct"),
        ({"weight": 0.5}, "weigh the row"),
        ({"chat_template_kwargs": {"reasoning_effort": "low"}}, "model.chat_template_kwargs"),
        ({"dialog": [user("Hi."), bot("Hello."), user("Why?")]}, "data.columns.messages=dialog"),
        ({"blob": png()}, "data.columns.images=blob"),
        ({"picture": "data:image/png;base64,AAAA"}, "data.columns.images=picture"),
        ({"encoded": base64.b64encode(png()).decode()}, "data.columns.images=encoded"),
        ({"photo": "IMG_1.HEIC"}, "data.columns.images=photo"),
        ({"image_url": "https://example.org/photo?id=3"}, "data.columns.images=image_url"),
        ({"speech": {"array": [0.1], "sampling_rate": 8000}}, "data.columns.audios=speech"),
        ({"recording": "a.m4a"}, "data.columns.audios=recording"),
        ({"clip": "v.mp4"}, "data.columns.videos=clip"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_column_that_could_change_the_meaning_stops_the_run_until_it_is_used_or_ignored(read, columns, advice):
    names = [name.lower() for name in columns]
    with pytest.raises(InputError, match=rf"(?s)row 1: .*{advice}.*data\.ignore=\[{', '.join(names)}\]"):
        read(PLAIN | columns, skip_bad=True)
    assert read(PLAIN | columns, ignore=names)[0].answers_content() == read(PLAIN)[0].answers_content()


@pytest.mark.parametrize(
    ("answer", "key"),
    [
        (bot("So.", learn=False), "learn"),
        (bot("So.", refusal="I cannot."), "refusal"),
        (bot([{"type": "text", "text": "So.", "loss": 0}]), "loss"),
    ],
)
def test_a_key_of_a_message_that_nothing_reads_stops_the_run_until_it_is_ignored(read, answer, key):
    row = {"messages": [user("Why?"), answer]}
    with pytest.raises(InputError, match=rf'the key "{key}".*data\.ignore=\[{key}\]'):
        read(row)
    assert read(row, ignore=[key])[0].answers_content() == read(PLAIN)[0].answers_content()


@pytest.mark.parametrize(
    "mark", [{"loss_mask": 0}, {"step_loss_mask": 0}, {"loss_scale": 0}, {"masked": True}, {"train": "no"}], ids=str
)
def test_a_turn_that_is_marked_as_unwanted_is_not_learned(read, mark):
    row = {"messages": [user("Capital?"), bot("Quito.", **mark), user("Again."), bot("Lima.", masked=False)]}
    assert [text_of(turn.message) for turn in read(row, train_on="all")[0].example.scored_turns()] == ["Lima."]


def test_a_weight_must_be_one_that_the_method_can_apply(read):
    assert read({"messages": [user("?"), bot("a", weight=0.5, loss_scale="3")]})[0].example.messages[1]["weight"] == 1.5
    for mark in ({"weight": -1}, {"weight": "n/a"}, {"loss": 0.3}):
        with pytest.raises(InputError, match=r"a turn's .* must be"):
            read({"messages": [user("?"), bot("a", **mark)]})
    with pytest.raises(InputError, match="only SFT can apply"):
        read({"prompt": "?", "chosen": [bot("a", weight=2)], "rejected": "b"}, "pair")


def test_the_lowest_rank_is_the_best_unless_a_sign_says_otherwise(read):
    rows = [{"prompt": "Bird?", "response": text, "rank": n} for n, text in enumerate(("heron", "duck", "teapot"), 1)]
    assert [branch.text for branch in read(rows, "pair", prefer_by="rank")[0].example.candidates] == [
        "heron",
        "duck",
        "teapot",
    ]
    assert said(read(rows, prefer_by="rank")[0])[-1] == ("assistant", "heron")
    assert said(read(rows, prefer_by="+rank")[0])[-1] == ("assistant", "teapot")
    with pytest.raises(InputError, match=r"row 2: .*would learn the worst too.*data\.prefer_by=rank"):
        read(rows)


def test_scored_chats_are_compared_only_where_all_before_the_last_answer_is_the_same(read):
    def row(question, answer, score):
        return {"messages": [user("Hi."), bot("Hello."), user(question), bot(answer)], "score": score}

    rows = read(
        [row("1?", "a", 1), row("1?", "b", 2), row("2?", "c", 4), row("2?", "d", 3)], prefer_by="score", train_on="all"
    )
    assert [said(one)[-1][1] for one in rows] == ["b", "c"]


@pytest.mark.parametrize(("score", "message"), [("", '"score" is empty'), ("4,5", "with a decimal point")])
def test_a_score_that_is_no_number_is_named(read, score, message):
    write_text("a.csv", f"prompt;response;score\nHi;a;{score}\nHi;b;1\nHi;c;2\n")
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        read("a.csv", "pair", prefer_by="score")


def test_a_short_prompt_does_not_hide_the_chat_beside_it(read):
    system = {"role": "system", "content": "One number."}
    for prompt in ("One number.", "Legs?"):
        (row,) = read({"prompt": prompt, "messages": [system, user("Legs?")]}, "prompt")
        assert said(row) == [("system", "One number."), ("user", "Legs?")]
    chat = [user("Hi."), bot("Hello."), user("Legs?")]
    assert (
        len(
            read({"question": "Legs?", "conversations": chat, "chosen": "8", "rejected": "6"}, "pair")[0].example.prompt
        )
        == 3
    )
    assert said(read({"prompt": "Hi.", "messages": [*chat, bot("8")]}, "prompt")[0]) == [("user", "Hi.")]
    with pytest.raises(InputError, match=r"holds a chat that the prompt does not.*data\.columns\.prompt=null"):
        read({"prompt": "Count.", "messages": chat}, "prompt")
    assert len(said(read({"prompt": "Count.", "messages": chat}, "prompt", columns={"prompt": None})[0])) == 3


@pytest.mark.parametrize("column", ["question", "problem", "task"])
def test_a_short_answer_does_not_hide_the_worked_one(read, column):
    row = {column: "6 times 7?", "answer": "42", "messages": [user("6 times 7?"), bot("35 and 7, so 42.")]}
    with pytest.raises(InputError, match=r"data\.columns\.completion=null"):
        read(row)
    assert said(read(row, columns={"completion": None})[0])[-1] == ("assistant", "35 and 7, so 42.")


@pytest.mark.parametrize(
    "form",
    [
        lambda path: {"messages": [user("Why?", images=[path]), bot("So.")]},
        lambda path: {"messages": [user("<image>Why?", image=path), bot("So.")]},
        lambda path: {"query": f"<img>{path}</img>Why?", "response": "So."},
    ],
)
def test_an_image_is_found_in_a_message_or_between_tags(read, form):
    found, expected = (read(row, family="llava")[0] for row in (form(picture(0)), PLAIN | {"images": [picture(0)]}))
    assert (found.answers_content(), found.example.media) == (expected.answers_content(), expected.example.media)


def test_a_text_model_learns_without_a_messages_image_once_it_is_left_out(read):
    as_part = {"messages": [user([{"type": "image"}, {"type": "text", "text": "Why?"}]), bot("So.")]}
    for row in (as_part | {"images": [picture(0)]}, {"messages": [user("Why?", images=[picture(0)]), bot("So.")]}):
        with pytest.raises(InputError, match=r"data\.columns\.images=null"):
            read(row)
        assert read(row, columns={"images": None})[0].answers_content() == read(PLAIN)[0].answers_content()


def test_a_value_of_the_wrong_type_is_passed_on_or_refused_by_its_row(read):
    assert said(read({"messages": [user("Why?", type=["a"]), bot("So.")]})[0]) == said(read(PLAIN)[0])
    with pytest.raises(InputError, match=r'row 1: .*needs a numeric "array"'):
        read(PLAIN | {"audio": {"array": 3, "sampling_rate": 8000}}, family="qwen2_audio")


def test_html_stays_text_and_a_messages_image_joins_those_of_a_column(read):
    html = '<img src="a.png"> and <img>alt text</img>'
    assert said(read(PLAIN | {"prompt": html}, family="llava")[0])[0] == ("user", html)
    row = {
        "messages": [user("<image>A?"), bot("B."), user("C?", images=[picture(1)]), bot("D.")],
        "images": [picture(0)],
    }
    assert [file.path for file in read(row, family="llava")[0].example.media["image"]] == [picture(0), picture(1)]


def test_a_clip_is_found_as_a_turn_or_under_audio_url_and_a_stretch_of_one_is_refused(read):
    plain = PLAIN | {"audio": clip(0)}
    as_turn = [{"from": "User", "type": "audio", "value": clip(0)}, {"from": "User", "type": "text", "value": "Why?"}]
    as_part = [user([{"type": "audio", "audio_url": clip(0)}, {"type": "text", "text": "Why?"}])]
    encoded = {"data": base64.b64encode(Path(clip(0)).read_bytes()).decode(), "format": "wav"}
    as_openai = [user([{"type": "input_audio", "input_audio": encoded}, {"type": "text", "text": "Why?"}])]
    for asked in (as_turn, as_part, as_openai):
        assert (
            read({"messages": [*asked, bot("So.")]}, family="qwen2_audio")[0].answers_content()
            == read(plain, family="qwen2_audio")[0].answers_content()
        )
    assert len(read(plain | {"duration": 0.5, "file": f"/corpus/{clip(0)}"}, family="qwen2_audio")) == 1
    with pytest.raises(InputError, match="a stretch of the file"):
        read(plain | {"start": 0.1, "end": 0.2}, family="qwen2_audio")


def test_placeholders_for_boxes_are_not_learned(read):
    row = {"prompt": "Find the <ref-object>", "completion": "<bbox>", "objects": {"bbox": [[1, 1, 5, 5]]}}
    with pytest.raises(InputError, match='in place of the column "objects"'):
        read(row)


def test_rejected_images_are_corrupted_ones_for_mdpo_and_refused_by_a_method_that_has_no_use_for_them(read):
    row = {"prompt": "?", "chosen": "a", "rejected": "b", "images": [picture(0)], "rejected_images": [picture(1)]}
    with pytest.raises(InputError, match="Use method dpo, mdpo or reward"):
        read(row, "pair", "llava")
    assert read(row, "pair", "llava", use_corrupted=True)[0].example.corrupted["image"][0].path == picture(1)


def test_a_rejected_response_replaces_all_after_the_last_user_turn(read_with_tools):
    read = read_with_tools

    def episode(port):
        return [bot("", tool_calls=[call("tide", {"port": port})]), {"role": "tool", "content": "5"}, bot("5 m.")]

    (found,) = read({"messages": [user("Tide?"), *episode("Brest")], "rejected_response": episode("Oslo")}, "pair")
    (expected,) = read({"prompt": "Tide?", "chosen": episode("Brest"), "rejected": episode("Oslo")}, "pair")
    assert found.answers_content() == expected.answers_content() and [
        branch.scored for branch in found.example.candidates
    ] == [[0, 2], [0, 2]]


def test_openais_older_function_call_is_a_tool_call(read_with_tools):
    read = read_with_tools
    schema = {"name": "tide", "parameters": {"type": "object"}}
    older = bot(None, function_call={"name": "tide", "arguments": '{"port": "Brest"}'})
    newer = bot("", tool_calls=[call("tide", {"port": "Brest"})])
    (found,) = read({"messages": [user("?"), older], "functions": [schema]})
    (expected,) = read({"messages": [user("?"), newer], "tools": [{"type": "function", "function": schema}]})
    assert found.answers_content() == expected.answers_content()


@pytest.mark.parametrize("need", ["completion", "prompt"])
def test_an_answer_that_the_prompt_begins_is_refused(read, need):
    with pytest.raises(InputError, match="cannot be continued"):
        read({"prompt": [user("A river?"), bot("Gladly: the")], "completion": " Loire."}, need)


@pytest.mark.parametrize(
    "text",
    ['{"role": "assistant", "content": "Hi"}', '{"from": "Ann", "value": 30}', '{"role": "a", "content": "x"} Valid?'],
)
def test_text_that_looks_like_a_message_stays_text(read, text):
    assert said(read(write_jsonl("a.jsonl", [{"prompt": text, "completion": text}]))[0]) == [
        ("user", text),
        ("assistant", text),
    ]


def test_a_string_that_could_be_a_chat_or_text_is_refused(read):
    text = json.dumps([bot("Hi")])
    with pytest.raises(InputError, match="holds a chat as JSON"):
        read(PLAIN | {"completion": text})
    assert said(read(PLAIN | {"completion": [bot(text)]})[0])[-1] == ("assistant", text)


def test_a_prompt_in_the_models_own_template_is_not_templated_again(tiny, read):
    renderer = renderer_for(tiny("llama"))
    for chat in ([user("Hi.")], [{"role": "system", "content": "Be brief."}, user("Hi."), bot("Yes?"), user("Bye.")]):
        whole, prompt = (
            renderer.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=turns is chat)
            for turns in ([*chat, bot("Ahoy!")], chat)
        )
        found = read({"prompt": prompt, "completion": whole.removeprefix(prompt)})[0]
        assert marked(renderer, found) == marked(renderer, read({"prompt": chat, "completion": "Ahoy!"})[0])


@pytest.mark.parametrize(
    "prompt",
    [
        "[INST] Hi. [/INST]",
        "A chat. USER: Hi. ASSISTANT:",
        "<start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n",
    ],
)
def test_a_prompt_in_another_template_is_refused_unless_the_model_has_none(read, prompt):
    with pytest.raises(InputError, match="already in a chat template"):
        read(PLAIN | {"prompt": prompt})
    assert len(read(PLAIN | {"prompt": prompt}, family="gpt2")) == len(read(PLAIN | {"prompt": [user(prompt)]})) == 1
    assert len(read(PLAIN | {"prompt": f"Explain this: {prompt} Why?"})) == 1


def test_half_a_character_in_a_column_that_is_kept_is_named(read):
    write_text("a.jsonl", json.dumps(PLAIN | {"note": ["x \ud83d"]}))
    with pytest.raises(InputError, match='line 1: the column "note" holds half of a character'):
        read("a.jsonl", keep_columns=True)


def test_tools_and_arguments_as_text_count_toward_the_limits(read):
    with pytest.raises(InputError, match="over the limit"):
        read(PLAIN | {"tools": [{"name": "a", "description": "x" * 5_000_000}]})
    deep = call("a", '{"a":' * 600 + "1" + "}" * 600)
    with pytest.raises(InputError, match="levels deep"):
        read({"messages": [user("?"), bot("", tool_calls=[deep])]})


def test_a_templated_prompt_may_lack_the_first_token_before_its_system_prompt(tiny):
    template = (
        "{{ bos_token }}{% for m in messages %}{{ {'user': 'USER: ', 'assistant': 'ASSISTANT: '}.get(m.role, '') }}"
        "{{ m.content }}{{ eos_token if m.role == 'assistant' else ' ' }}{% endfor %}"
        "{{ 'ASSISTANT:' if add_generation_prompt }}"
    )
    renderer = Renderer(tokenizer(chat_template=template), 256)
    (row,) = prepared(renderer, [{"prompt": "A chat. USER: Hi. ASSISTANT:", "completion": "Yes."}], "completion")
    assert said(row) == [("system", "A chat."), ("user", "Hi."), ("assistant", "Yes.")]


@pytest.mark.parametrize("more", [{"input": "Once upon"}, {"input": 12}, {"table": {"total": 12}}], ids=str)
def test_a_part_of_the_question_is_not_lost_for_being_a_number_or_quoted_in_the_answer(read, more):
    with pytest.raises(InputError, match="not in the prompt"):
        read({"question": "Go on.", "completion": "Once upon a time there were 12."} | more)


def test_numbers_beside_a_choices_text_are_metadata(read):
    more = {"options": [{"id": 1, "text": "red", "correct": True}], "context": {"user_id": 17}}
    assert len(read({"question": "Is it red?", "completion": "Yes."} | more)) == 1


def test_an_input_of_zero_is_a_part_of_the_prompt(read):
    assert said(read({"instruction": "Double it.", "input": 0, "output": "0"})[0])[0] == ("user", "Double it.\n\n0")


def test_a_null_in_json_text_is_kept_in_a_table_too():
    function = {"name": "plan", "parameters": {"type": "object", "properties": {"due": {"default": None}}}}
    calls = [{"type": "function", "function": {"name": "plan", "arguments": '{"due": null}'}}]
    row = {"messages": [user("Plan."), bot("", tool_calls=calls)], "tools": json.dumps([{"function": function}])}
    ((_, example, _),) = Reader(ReadOptions("completion")).read(from_rows(datasets.Dataset.from_list([row]), "rows"))
    assert example.messages[-1]["tool_calls"][0]["function"]["arguments"] == {"due": None}
    assert example.tools == [{"function": function}]


def test_a_reward_gets_an_ignored_image_as_it_was(read):
    mask = Image.fromarray(np.arange(6, dtype=np.uint8).reshape(2, 3))
    (row,) = read(PLAIN | {"mask": mask}, ignore=["mask"], keep_columns=True)
    assert np.array(row.example.columns["mask"]).tolist() == [[0, 1, 2], [3, 4, 5]]
