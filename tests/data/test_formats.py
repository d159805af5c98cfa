"""The same pair, in every layout, gives the same ids."""

import json

import datasets
import pytest
from PIL import Image

from forktune.data.errors import InputError
from tests.support import answer_ids, bot, picture, prepared, renderer_for, user


def parts(text, key="text"):
    return [{"type": "text", key: text}]


Q, YES, GLADLY = "Coming?", "Yes", "Yes, gladly"
ANSWERS = {"chosen": YES, "rejected": GLADLY}
SHAREGPT_ANSWERS = {name: {"from": "gpt", "value": text} for name, text in ANSWERS.items()}
WHOLE_CHATS = {name: [user(Q), bot(text)] for name, text in ANSWERS.items()}
LAYOUTS = {
    "ours": [{"prompt": Q, **ANSWERS}],
    "message lists": [{"prompt": [user(Q)], "chosen": [bot(YES)], "rejected": [bot(GLADLY)]}],
    "text prompt, message answers": [{"prompt": Q, "chosen": [bot(YES)], "rejected": [bot(GLADLY)]}],
    "hh-rlhf": [{name: f"\n\nHuman: {Q}\n\nAssistant: {text}" for name, text in ANSWERS.items()}],
    "trl-lib ultrafeedback": [WHOLE_CHATS],
    "H4 ultrafeedback": [{"prompt": Q, "messages": WHOLE_CHATS["chosen"], **WHOLE_CHATS, "score_chosen": 8.0}],
    "orca": [{"system": "", "question": Q, **ANSWERS}],
    "sharegpt": [{"conversations": [{"from": "human", "value": Q}], **SHAREGPT_ANSWERS}],
    "newer LLaMA-Factory": [
        {f"{name}_messages": [user(parts(Q, "value")), bot(parts(text, "value"))] for name, text in ANSWERS.items()}
    ],
    "OpenAI": [
        {
            "input": {"messages": [user(Q)], "tools": []},
            "preferred_output": [bot(YES)],
            "non_preferred_output": [bot(GLADLY)],
        }
    ],
    "chats in text cells": [{name: json.dumps(chat) for name, chat in WHOLE_CHATS.items()}],
}
PKU = [{"prompt": Q, "response_0": GLADLY, "response_1": YES, "better_response_id": 1, "safer_response_id": 0}]
HELPSTEER = [
    {"prompt": Q, "response": GLADLY, "helpfulness": 1, "verbosity": 3},
    {"prompt": Q, "response": YES, "helpfulness": 4, "verbosity": 0},
]


def written(renderer, rows):
    return [[renderer.text(ids, special=True) for ids in (row.prompt_ids, *answer_ids(row))] for row in rows]


EXPECTED = [f"<|user|>{Q}\n<|assistant|>", f"{YES}</s>", f"{GLADLY}</s>"]


@pytest.fixture
def renderer(tiny):
    return renderer_for(tiny("llama"))


@pytest.mark.parametrize(("need", "kept"), [("pair", 3), ("completion", 2), ("prompt", 1)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_text_layouts(renderer, layout, need, kept):
    assert written(renderer, prepared(renderer, LAYOUTS[layout], need)) == [EXPECTED[:kept]]


@pytest.mark.parametrize(
    ("rows", "one", "other"),
    [(PKU, "better_response_id", "safer_response_id"), (HELPSTEER, "helpfulness", "verbosity")],
)
def test_layouts_that_need_a_choice(renderer, rows, one, other):
    with pytest.raises(InputError, match=f"Set data.prefer_by to .*{one}, {other}"):
        prepared(renderer, rows)
    assert written(renderer, found := prepared(renderer, rows, prefer_by=one)) == [EXPECTED]
    assert found.report.rows_read == len(rows)
    assert written(renderer, prepared(renderer, rows, prefer_by=other)) == [[EXPECTED[0], EXPECTED[2], EXPECTED[1]]]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": Q, "completion": YES},
        {"messages": [user(Q), bot(YES)]},
        {"instruction": Q, "input": "", "output": YES},
    ],
)
def test_sft_layouts(renderer, row):
    assert written(renderer, prepared(renderer, [row], "completion")) == [EXPECTED[:2]]


def test_system_prompts_and_earlier_turns(renderer):
    turns = [{"from": who, "value": text} for who, text in (("human", "Hi"), ("gpt", "Ho"), ("human", Q))]
    rows = prepared(renderer, [{"system": "Be brief.", "conversations": turns, **SHAREGPT_ANSWERS}])
    assert written(renderer, rows) == [
        ["<|system|>Be brief.\n<|user|>Hi\n<|assistant|>Ho</s>" + EXPECTED[0], *EXPECTED[1:]]
    ]


def test_transcripts_that_part_early_are_scored_from_there_and_an_empty_answer_is_kept(renderer):
    parted = {name: f"\n\nHuman: a\n\nAssistant: {text}\n\nHuman: b\n\nAssistant: c" for name, text in ANSWERS.items()}
    empty = {"chosen": "\n\nHuman: a\n\nAssistant: ", "rejected": "\n\nHuman: a\n\nAssistant: b"}
    rows = prepared(renderer, [parted, empty])
    assert [branch.scored for branch in rows[0].example.candidates] == [[0, 2], [0, 2]]
    assert rows.report.notes == {"have an empty answer": 1} and answer_ids(rows[1])[0] == [2]


def test_vision_layouts(tiny):
    renderer, path = renderer_for(tiny("llava")), picture(0)
    slot = {"type": "image", "text": None}
    formatted = {"prompt": [user([slot, *parts(Q)])], **{name: [bot(parts(text))] for name, text in ANSWERS.items()}}
    forms = [
        [{"prompt": Q, "images": [path], **ANSWERS}],
        [{"prompt": Q, "image_path": path, **ANSWERS}],
        [{"prompt": f"<image>{Q}", "img_path": path, **ANSWERS}],
        [{"conversations": [{"from": "human", "value": f"<image>{Q}"}], "images": [path], **SHAREGPT_ANSWERS}],
        [{"question": Q, "image": Image.open(path), "image_path": "only/a/label.jpg", **ANSWERS}],
        datasets.Dataset.from_list([{"images": [Image.open(path)], **formatted}]),
    ]
    forks = [renderer.forks(prepared(renderer, form)[0])[0] for form in forms]
    assert renderer.text(forks[0].prompt, special=True).endswith(f"<|user|>{'<image>' * 16}{Q}\n<|assistant|>")
    assert len({fork.digest for fork in forks}) == 1


def test_an_unknown_column_is_refused_with_its_fix(tiny):
    renderer, row = renderer_for(tiny("llava")), {"ask": Q, "photo": picture(0), **ANSWERS}
    with pytest.raises(InputError, match=r"data\.columns\.prompt=NAME"):
        prepared(renderer, [row])
    with pytest.raises(InputError, match=r"data\.columns\.images=photo"):
        prepared(renderer, [row], columns={"prompt": "ask"})
    with pytest.raises(InputError, match=r'data\.columns\.system is "typo"'):
        prepared(renderer, [row], columns={"prompt": "ask", "images": "photo", "system": "typo"})
    assert prepared(renderer, [row], columns={"prompt": "ask", "images": "photo"})[0].example.media
    assert prepared(renderer, [row], columns={"prompt": "ask", "images": None}).report.unused_columns == ["photo"]


def test_media_with_a_text_model_is_an_error_even_when_skipping(renderer):
    with pytest.raises(InputError, match="the model takes none"):
        prepared(renderer, [*LAYOUTS["ours"], {"prompt": Q, "images": [picture(0)], **ANSWERS}], skip_bad=True)


def test_sft_takes_the_answer_that_the_data_means(renderer):
    assert written(
        renderer,
        prepared(renderer, [{"prompt": Q, "gold": YES, "chosen": "a"}], "completion", columns={"completion": "gold"}),
    ) == [EXPECTED[:2]]
    rows = [
        {"prompt": Q, "messages": [user(Q), bot(YES)]},
        {"instruction": Q, "output": YES, "history": [["Hi", "Ho"]]},
        {"messages": [user(Q), bot("bad") | {"weight": 0}]},
        {"prompt": Q, "completion": "bad", "label": False},
    ]
    found = prepared(renderer, rows, "completion")
    assert written(renderer, found) == [EXPECTED[:2], ["<|user|>Hi\n<|assistant|>Ho</s>" + EXPECTED[0], EXPECTED[1]]]
    assert found.report.rows_skipped == 2


def test_a_second_column_of_pictures_is_not_dropped(tiny):
    with pytest.raises(InputError, match=r'"image2" seems to hold images.*data\.ignore=\[image2\]'):
        prepared(renderer_for(tiny("llava")), [{"prompt": Q, "image": picture(0), "image2": picture(1), **ANSWERS}])
