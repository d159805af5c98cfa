"""A turn is what its template writes. tests/templates has a small template for each habit of the published ones."""

import datetime
import json
import re

import datasets
import pytest

from benchmarks.random_models import tokenizer
from benchmarks.templates import try_template
from forktune.data.errors import InputError
from forktune.data.rendering.options import RenderOptions
from forktune.data.rendering.renderer import Renderer
from forktune.migration.answers import OldWriter
from tests import support
from tests.support import TEMPLATES, bot, call, marked, prepared, renderer_for, template, user
from tests.tiny import MARKERS

QUESTION = user("Q?")
PLAIN, REASONED = bot("A."), bot("A.", reasoning_content="Why.")
INLINE = bot("<think>\nWhy.\n</think>\nA.")
CALLING = bot("", tool_calls=[call("tide", {"port": "Brest"})])
RESULT = {"role": "tool", "content": "5 m"}
SYSTEM = {"role": "system", "content": "Be brief."}
TOOLS = [{"type": "function", "function": {"name": "tide"}}]


def renderer_with(name, stops=(), special_think=False, **options):
    think = ("<think>", "</think>")
    special, words = ((*MARKERS, *think), ()) if special_think else (MARKERS, think)
    tokens = tokenizer(*special, words=words, chat_template=template(name), add_bos=False)
    return Renderer(tokens, 2048, RenderOptions(stop_ids=tuple(tokens.convert_tokens_to_ids(list(stops))), **options))


def rendered(renderer, *messages, **columns):
    (text,) = marked(renderer, prepared(renderer, [{"messages": list(messages), **columns}], "completion")[0])
    return text


def scored(renderer, *messages, **columns):
    return re.search("⟦(.*)⟧", rendered(renderer, *messages, **columns), re.DOTALL)[1]


@pytest.mark.parametrize("special_think", [False, True])
@pytest.mark.parametrize(
    ("name", "answer", "expected"),
    [
        ("channels", PLAIN, "<|via|>reply<|body|>A.</s>"),
        ("channels", REASONED, "<|via|>notes<|body|>Why.<|close|><|turn|>assistant<|via|>reply<|body|>A.</s>"),
        ("channels", CALLING, '<|via|>tide<|body|>{"port": "Brest"}<|invoke|>'),
        ("forgets_reasoning", PLAIN, "<think>\n\n</think>\nA.<|close|>"),
        ("forgets_reasoning", REASONED, "<think>\nWhy.\n</think>\nA.<|close|>"),
        ("forgets_reasoning", bot("A.", reasoning="Why."), "<think>\nWhy.\n</think>\nA.<|close|>"),
        ("forgets_reasoning", INLINE, "<think>\nWhy.\n</think>\nA.<|close|>"),
        ("opens_reasoning", PLAIN, "</think>A.<|close|>"),
        ("opens_reasoning", INLINE, "Why.</think>A.<|close|>"),
        ("skips_empty_reasoning", PLAIN, "\n</think>\nA.<|close|>"),
        ("skips_empty_reasoning", REASONED, "Why.\n</think>\nA.<|close|>"),
        ("skips_empty_reasoning", INLINE, "Why.\n</think>\nA.<|close|>"),
        ("never_closes_reasoning", INLINE, "Why.\n</think>\nA.<|close|>"),
        ("never_closes_reasoning", bot("<think></think>A."), "</think>A.<|close|>"),
        ("closes_reasoning_in_prompt", PLAIN, "A.<|close|>"),
        ("closes_reasoning_in_prompt", bot("<b>A.</b>"), "<b>A.</b><|close|>"),
        ("ends_no_turn", PLAIN, "A.</s>"),
        ("ends_no_turn", CALLING, 'tide {"port": "Brest"}</s>'),
        ("ends_the_chat", bot(" A. "), "A.<|close|>"),
        ("ends_with_two_tokens", PLAIN, "A.<|said|><|close|>"),
    ],
)
def test_a_turn_is_what_follows_the_generation_prompt_through_the_first_stop(name, answer, expected, special_think):
    renderer = renderer_with(name, special_think=special_think)
    row = prepared(renderer, [{"messages": [QUESTION, answer]}], "completion")[0]
    assert row.answers[0].ids == renderer.tokenizer.encode(expected, add_special_tokens=False)


def test_the_generation_config_says_which_tokens_stop():
    renderer = renderer_with("ends_no_turn", stops=["<|user|>", "<|tool|>"])
    assert scored(renderer, QUESTION, PLAIN) == "A.<|user|>"
    assert scored(renderer, QUESTION, CALLING).endswith("}<|tool|>")
    assert scored(renderer_with("ends_with_two_tokens", stops=["<|said|>"]), QUESTION, PLAIN) == "A.<|said|>"


def test_the_context_is_that_of_inference_where_the_finished_chat_differs():
    found = rendered(renderer_with("moves_the_system_prompt"), SYSTEM, QUESTION, PLAIN)
    assert found == "[ASK]Be brief. Q?[/ASK]⟦ A.</s>⟧"


def test_template_kwargs_move_the_empty_block_into_the_prompt():
    renderer = renderer_with("forgets_reasoning", template_kwargs={"enable_thinking": False})
    assert rendered(renderer, QUESTION, PLAIN).endswith("<|assistant|><think>\n\n</think>\n⟦A.<|close|>⟧")
    for answer in (REASONED, INLINE):
        with pytest.raises(InputError, match=r"leaves no room for it.*enable_thinking: true"):
            rendered(renderer, QUESTION, answer)


@pytest.mark.parametrize(
    ("name", "messages", "columns", "message"),
    [
        ("never_closes_reasoning", [QUESTION, PLAIN], {}, "does not say how to close it. Begin the answer with"),
        ("never_closes_reasoning", [QUESTION, CALLING, RESULT, INLINE], {}, "leaves out tool call 1 in message 2"),
        ("closes_reasoning_in_prompt", [QUESTION, REASONED], {}, "leaves no room for it"),
        ("ends_the_chat", [QUESTION, REASONED], {}, "leaves out the reasoning in message 2"),
        ("ends_the_chat", [QUESTION, REASONED, QUESTION, PLAIN], {}, "leaves out the reasoning in message 2"),
        ("ends_the_chat", [SYSTEM, QUESTION, PLAIN], {}, "leaves out the system prompt in message 1"),
        ("ends_the_chat", [QUESTION, PLAIN, RESULT, PLAIN], {}, "leaves out the tool's result in message 3"),
        ("ends_the_chat", [QUESTION, PLAIN], {"tools": TOOLS}, r"leaves out the tools.*data\.columns\.tools=null"),
        ("channels", [QUESTION, bot("", tool_calls=CALLING["tool_calls"] * 2)], {}, "leaves out tool call 2"),
        ("channels", [QUESTION, CALLING | {"content": "Wait."}], {}, "leaves out the assistant's text in message 2"),
        ("forgets_reasoning", [QUESTION, bot("One </think> two </think> three")], {}, "a part of the answer's text"),
        ("channels", [QUESTION, bot("", tool_calls=[call("tide", "[1]")])], {}, "arguments must be an object"),
        ("channels", [QUESTION, bot("", tool_calls=[call(None, {})])], {}, "needs a function with a name"),
    ],
)
def test_what_would_not_reach_the_model_makes_a_bad_row_that_names_it(name, messages, columns, message):
    with pytest.raises(InputError, match=f"row 1: .*{message}"):
        rendered(renderer_with(name), *messages, **columns)


def test_a_prompt_for_sampling_is_checked_too():
    with pytest.raises(InputError, match="leaves out the system prompt"):
        prepared(renderer_with("ends_the_chat"), [{"prompt": [SYSTEM, QUESTION]}], "prompt")


def test_reasoning_that_only_leaves_the_history_is_counted():
    renderer = renderer_with("forgets_reasoning")
    rows = prepared(renderer, [{"messages": [QUESTION, REASONED, QUESTION, PLAIN]}], "completion")
    assert "Why." not in marked(renderer, rows[0])[0]
    assert "1 have earlier reasoning" in "\n".join(rows.report.lines())


def test_reasoning_and_calls_as_parts_and_arguments_that_were_encoded_twice():
    renderer = renderer_with("forgets_reasoning")
    expected = rendered(renderer, QUESTION, CALLING | {"reasoning_content": "Why."})
    as_parts = [
        {"type": "reasoning", "value": "Why."},
        {"type": "tool_call", "value": '{"name": "tide", "arguments": {"port": "Brest"}}'},
    ]
    twice = [call("tide", json.dumps(json.dumps({"port": "Brest"})))]
    assert rendered(renderer, QUESTION, bot(as_parts)) == expected
    assert rendered(renderer, QUESTION, bot(None, tool_calls=twice, reasoning_content="Why.")) == expected


def test_bare_tools_are_wrapped_only_for_a_template_that_needs_it():
    assert rendered(renderer_with("ends_no_turn"), QUESTION, PLAIN, tools=[{"name": "tide"}]).startswith("Tool: tide\n")
    assert '[{"name": "tide"}]' in rendered(
        renderer_with("forgets_reasoning"), QUESTION, PLAIN, tools=[{"name": "tide"}]
    )


def test_unlike_tools_give_the_same_tokens_through_arrow():
    renderer = renderer_with("forgets_reasoning")
    rows = [
        {
            "messages": [QUESTION, bot("", tool_calls=[call(name, {key: value})])],
            "tools": [{"name": name, "parameters": {key: {"type": "any"}}}],
        }
        for name, key, value in (("tide", "port", "Brest"), ("add", "x", 3))
    ]
    datasets.Dataset.from_list(rows).to_parquet("rows.parquet")
    sources = (support.write_jsonl("rows.jsonl", rows), "rows.parquet", datasets.Dataset.from_list(rows))
    jsonl, *tables = ([marked(renderer, row) for row in prepared(renderer, source, "completion")] for source in sources)
    assert tables == [jsonl, jsonl] and "null" not in str(jsonl)
    assert "null" in scored(renderer, QUESTION, bot("", tool_calls=[call("tide", {"port": None})]))


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [QUESTION, PLAIN], "tools": [{"name": "a</s>b"}]},
        {"messages": [QUESTION, bot("", tool_calls=[call("tide", {"port": "a</s>b"})]), RESULT, PLAIN]},
        {"messages": [QUESTION, bot("", tool_calls=[call("tide", {"port": "a</s>b"})])]},
        {"messages": [QUESTION, bot("A.", reasoning_content="a</s>b")]},
    ],
)
def test_a_special_token_anywhere_in_a_row_stays_text_and_is_counted(row):
    renderer = renderer_with("forgets_reasoning")
    rows = prepared(renderer, [row], "completion")
    assert "a</s>b" in marked(renderer, rows[0])[0] and rows[0].answers[0].ids[-1] == renderer.end_of_turn
    assert renderer.tokenizer.eos_token_id not in rows[0].prompt_ids + rows[0].answers[0].ids
    assert rows.report.notes["contain a special token, which is read as plain text"] == 1


@pytest.mark.parametrize("family", ["llava", "idefics2", "idefics3"])
def test_a_special_token_that_a_processor_cannot_keep_as_text_is_refused_in_our_words(tiny, family):
    row = {"prompt": "a <s> b", "completion": "c", **support.media(family, 0)}
    with pytest.raises(InputError, match="row 1: the prompt's text contains one of the model's special tokens"):
        prepared(renderer_for(tiny(family)), [row], "completion")


def test_a_template_prints_the_date_that_it_is_given():
    for day in (3, 4):  # the second also shows that the cache knows the date
        renderer = renderer_with("channels", date=datetime.date(2031, 2, day))
        assert f"Today is {day} February 2031." in rendered(renderer, QUESTION, PLAIN)


def test_a_model_with_named_templates_uses_the_one_for_tools():
    named = {"default": template("ends_the_chat"), "tool_use": template("forgets_reasoning")}
    renderer = Renderer(tokenizer(*MARKERS, chat_template=named), 2048)
    assert scored(renderer, QUESTION, PLAIN) == "A.<|close|>"
    assert scored(renderer, QUESTION, PLAIN, tools=TOOLS) == "<think>\n\n</think>\nA.<|close|>"


@pytest.mark.parametrize("name", [path.stem for path in sorted(TEMPLATES.glob("*.jinja"))])
def test_the_survey_finds_nothing_wrong(name):
    verdicts = {chat: verdict for chat, (verdict, _) in try_template(template(name)).items()}
    assert "wrong" not in verdicts.values()
    assert verdicts["plain"] == ("refused" if name == "never_closes_reasoning" else "exact")


@pytest.mark.parametrize("name", ["channels", "forgets_reasoning", "opens_reasoning", "never_closes_reasoning"])
def test_the_survey_catches_the_first_releases_rule(name, monkeypatch):
    def first_release(tokens, max_length):
        return Renderer(tokens, max_length, RenderOptions(writer=OldWriter(True, False)))

    monkeypatch.setattr("benchmarks.templates.Renderer", first_release)
    assert try_template(template(name))["plain"][0] == "wrong"
