"""Rankings, votes and thumbs, in the layouts that their makers describe."""

import json

import datasets
import pandas
import pytest

from forktune.data.errors import InputError
from forktune.data.example import transcript
from forktune.data.formats.options import ReadOptions
from forktune.data.formats.reader import Reader
from forktune.data.sources.opening import from_rows
from tests.support import bot, prepared, renderer_for, user


def completion(text, overall, honesty):
    annotations = {"honesty": {"Rating": honesty, "Rationale": "."}, "helpfulness": {"Rating": "3"}}
    return {"model": "m", "response": text, "overall_score": overall, "annotations": annotations}


NECTAR = {
    "prompt": "\n\nHuman: Why?\n\nAssistant: ",
    "answers": [
        {"answer": text, "model": "m", "rank": rank} for text, rank in (("mid", 2.0), ("best", 1.0), ("worst", 3.0))
    ],
    "turns": 1,
}
ULTRAFEEDBACK = {
    "instruction": "Why?",
    "completions": [completion("worst", 2.0, "5"), completion("best", 9.0, "N/A"), completion("mid", 7.5, "1")],
}
SHP = {"history": "Why?", "human_ref_A": "worst", "human_ref_B": "best", "labels": 0, "score_A": 2, "score_B": 9}
ARENA = {
    "conversation_a": [user("Why?"), bot("worst")],
    "conversation_b": [user("Why?"), bot("best")],
    "winner": "model_b",
}
SUMMARIES = {
    "info": {"id": "t3", "post": "Why?", "title": "Hm", "subreddit": "ask", "article": None},
    "summaries": [{"text": "worst", "policy": "ref"}, {"text": "best", "policy": "sup"}],
    "choice": 1,
}
LAYOUTS = {
    "Nectar": NECTAR,
    "scored": {"prompt": "Why?", "answers": [{"answer": "worst", "score": -1}, {"answer": "best", "score": 0.5}]},
    "UltraFeedback": ULTRAFEEDBACK,
    "SHP": SHP,
    "SHP, A": SHP | {"human_ref_A": "best", "human_ref_B": "worst", "labels": 1},
    "Arena": ARENA,
    "Arena, A": {
        "conversation_a": ARENA["conversation_b"],
        "conversation_b": ARENA["conversation_a"],
        "winner": "model_a",
    },
    "summaries": SUMMARIES,
    "ms-swift": {"messages": [user("Why?"), bot("best")], "rejected_response": "worst"},
}


@pytest.fixture
def read(tiny):
    renderer = renderer_for(tiny("llama"))
    return lambda rows, need="pair", **options: prepared(renderer, rows, need, **options)


def texts(row):
    return [transcript(row.example.prompt), *(branch.text for branch in row.example.candidates)]


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_gives_every_method_what_it_needs_from_any_kind_of_file(read, name):
    row = LAYOUTS[name]
    prompt = "SUBREDDIT: r/ask\n\nTITLE: Hm\n\nPOST: Why?\n\nTL;DR:" if name == "summaries" else "Why?"
    for need, answers in (("pair", 2), ("labelled", 2), ("completion", 1), ("prompt", 0)):
        assert texts(read([row], need, pairs="extremes")[0]) == [prompt, "best", "worst"][: 1 + answers]
    (labelled,) = read([row], "labelled")  # by default too, KTO takes only the best and the worst
    assert (texts(labelled)[1:], labelled.example.labels) == (["best", "worst"], [True, False])
    datasets.Dataset.from_list([row]).to_parquet("a.parquet")
    cells = {key: json.dumps(value) if isinstance(value, list | dict) else value for key, value in row.items()}
    pandas.DataFrame([cells]).to_csv("a.csv", index=False)
    assert texts(read("a.parquet")[0]) == texts(read("a.csv")[0]) == texts(read([row])[0])


def test_all_pairs_leave_out_ties_and_equal_answers(read):
    ranks = {"a": 1, "b": 2, "c": 2}
    answers = [{"answer": text, "rank": rank} for text, rank in (*ranks.items(), ("a", 4))]
    rows = read([{"prompt": "?", "answers": answers}], pairs="all")
    assert texts(rows[0])[1:] == ["a", "b", "c", "a"] and rows[0].example.pairs == [(0, 1), (0, 2), (1, 3), (2, 3)]
    assert list(rows.report.notes) == ["have equal answers of different ranks, which are not compared with each other"]
    several = {"messages": [user("?"), bot("a")], "rejected_response": ["b", "c"]}
    assert read([several], pairs="all")[0].example.pairs == [(0, 1), (0, 2)]


def test_rows_of_one_scored_response_each_give_all_their_pairs_too(read):
    rows = [{"prompt": "?", "response": text, "stars": stars} for text, stars in (("b", 3), ("a", 5), ("c", 1))]
    found = read(rows, prefer_by="stars", pairs="all")
    assert texts(found[0])[1:] == ["a", "b", "c"] and len(found[0].example.pairs) == found.report.rows_used == 3
    assert read(rows, prefer_by="stars", pairs="extremes").report.skipped == {
        "neither the best nor the worst response to its prompt": 1
    }


def test_ultrafeedback_by_an_aspect(read):
    rows = read([ULTRAFEEDBACK, {"instruction": "?", "completions": []}], prefer_by="honesty")
    assert texts(rows[0])[1:] == ["worst", "mid"] and rows.report.rows_skipped == 1
    assert rows.report.notes == {"have an answer without a rating, which is left out": 1}
    with pytest.raises(InputError, match=r'no "honest"\. Set data\.prefer_by to one of: overall_score, honesty, help'):
        read([ULTRAFEEDBACK], prefer_by="honest")


def test_ties_are_skipped_and_counted(read):
    tied = [ARENA | {"winner": "tie"}, ARENA | {"winner": "tie (bothbad)"}]
    assert read([ARENA, *tied]).report.skipped == {"no answer is rated above another": 2}


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        (ARENA | {"winner": "left"}, {}, '"winner" must be one of model_a, model_b'),
        (SHP | {"labels": 2}, {}, '"labels" must be 0 or 1'),
        (NECTAR | {"answers": [*NECTAR["answers"], {"answer": "x"}]}, {}, r'"answers\.rank" is empty'),
        (NECTAR, {"prefer_by": "turns"}, "prefer_by has no effect"),
        (SUMMARIES | {"info": {"id": "t3"}}, {}, "a post or an article"),
    ],
)
def test_what_is_unclear_is_refused(read, row, options, message):
    with pytest.raises(InputError, match=message):
        read([row], **options)


def test_a_column_of_answers_that_is_no_ranking_is_left_alone(read):
    row = {"question": "?", "answer": "a", "answers": [{"text": "a", "answer_start": 3}]}
    assert read([row], "completion").report.unused_columns == ["answers"]


def with_labels(*labels):
    return [{"prompt": "?", "output": f"answer {n}", "label": label} for n, label in enumerate(labels)]


@pytest.mark.parametrize(
    ("bad", "good"),
    [(False, True), (0, 1), (-1, 1), ("0", "1"), ("FALSE", " True"), (0.0, 1.0), ("no", "yes"), ("Thumbs down", "👍")],
)
def test_a_thumb_down_is_a_bad_answer_for_kto_and_is_not_learned_by_sft(read, bad, good):
    rows = with_labels(bad, good)
    assert [row.example.labels for row in read(rows, "labelled")] == [[False], [True]]
    for_sft = read(rows, "completion", columns={"label": "label"})
    assert [texts(row)[1] for row in for_sft] == ["answer 1"] and for_sft.report.unused_columns == []
    assert len(read(rows, "completion", columns={"label": None})) == len(read(rows, "prompt")) == 2


@pytest.mark.parametrize("rows", [with_labels(0, 1), [{"messages": [user("?"), bot("a")], "label": True}]])
def test_a_pair_method_on_thumbs_points_to_kto(read, rows):
    with pytest.raises(InputError, match=r"row 1: this row has one answer, labelled good or bad.*method: kto"):
        read(rows, skip_bad=True)


@pytest.mark.parametrize("labels", [(0, 1, "n/a"), ("good", "bad"), (1, 1), ("no", "yes"), ("FALSCH", "WAHR"), ("👎",)])
def test_sft_obeys_true_and_false_and_asks_what_any_other_label_means(read, labels):
    assert [texts(row)[1] for row in read(with_labels(False, "true"), "completion")] == ["answer 1"]
    with pytest.raises(InputError, match=r"row 1: .* may be a class.*data\.columns\.label=label.*ignore=\[label\]"):
        read(with_labels(*labels), "completion", skip_bad=True)
    assert len(read(with_labels(*labels), "completion", ignore=["label"])) == len(labels)


def test_a_label_that_is_neither_good_nor_bad_is_a_malformed_row(read):
    for need, columns in (("labelled", {}), ("completion", {"label": "label"})):
        with pytest.raises(InputError, match=r'row 4: "label" must be true, 1, yes or good for a good answer'):
            read(with_labels(0, 1, 0, 2), need, columns=columns)
    with pytest.raises(InputError, match=r"data\.columns\.label=NAME"):
        read([{"prompt": "?", "completion": "a", "liked": True}], "labelled")
    assert len(read([{"prompt": "?", "completion": "a", "liked": True}], "labelled", columns={"label": "liked"})) == 1


def test_a_text_model_refuses_video_unless_it_is_left_out_by_name(read):
    row = {"messages": [user("<video>What happens?"), bot("It falls.")], "videos": ["kite.mp4"]}
    with pytest.raises(InputError, match=r"has videos, but the model takes none.*data\.columns\.videos=null"):
        read([row], "completion", skip_bad=True)
    assert (
        len(read([row], "completion", columns={"videos": None})) == len(read([row | {"videos": []}], "completion")) == 1
    )


def test_thumbs_can_be_paired_by_their_prompt_and_a_broken_pair_is_no_thumb(read):
    assert texts(read(with_labels(False, True), prefer_by="label")[0])[1:] == ["answer 1", "answer 0"]
    pair = {"prompt": "?", "chosen": "a", "rejected": "b", "label": 1}
    assert read([pair, pair | {"chosen": None}], skip_bad=True).report.skipped == {"malformed": 1}


def test_another_sources_prefer_by_does_not_reverse_a_format_with_its_own_order():
    reader = Reader(ReadOptions("pair", prefer_by="rank"))
    ((_, example, _),) = reader.read(from_rows([NECTAR], "rows"))
    assert [candidate.text for candidate in example.candidates] == ["best", "mid", "worst"]


def test_sft_by_a_score_keeps_a_lone_answer_if_its_score_is_in_the_upper_half(read):
    scored = [("a", "worse", 1), ("a", "better", 4), ("b", "alone", 3), ("c", "poor", 2), ("d", "x", 3), ("d", "y", 3)]
    rows = [{"prompt": prompt, "completion": text, "score": score} for prompt, text, score in scored]
    assert [texts(row)[1] for row in read(rows, "completion", prefer_by="score")] == ["better", "alone", "x"]
