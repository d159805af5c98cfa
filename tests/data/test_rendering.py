"""From text to token ids."""

import random

import pytest
import tokenizers
import transformers

from benchmarks.random_models import chat_template, tokenizer
from forktune.data.errors import InputError
from forktune.data.rendering.renderer import Renderer
from tests.support import answer_ids, prepared, renderer_for, write_text

EOS = 2


def encode(tokens, prompt="Hi", chosen="a", rejected="b", max_length=2048):
    return prepared(Renderer(tokens, max_length), [{"prompt": prompt, "chosen": chosen, "rejected": rejected}])[0]


def test_tokens_do_not_merge_across_the_end_of_a_raw_prompt():
    tokens = tokenizer(words=[" $", " 7"])
    row = encode(tokens, "Cost: ", "7", "$7")
    assert row.prompt_ids == tokens("Cost: ").input_ids
    assert [tokens.decode(row.prompt_ids + ids) for ids in answer_ids(row)] == ["<s>Cost: 7</s>", "<s>Cost: $7</s>"]


def test_a_sentencepiece_answer_gains_no_space():
    vocabulary = {piece: index for index, piece in enumerate(["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", "\0"])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a")], unk_token="<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    tokens = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    assert answer_ids(encode(tokens, "b", "a", " a")) == [[4, EOS], [6, EOS]]


@pytest.mark.parametrize(
    ("template", "add_bos", "count"),
    [("{{ bos_token }}" + chat_template(), True, 1), (None, True, 1), (chat_template(), False, 0), (None, False, 0)],
)
def test_there_is_one_bos_at_most(template, add_bos, count):
    assert encode(tokenizer(add_bos=add_bos, chat_template=template)).prompt_ids.count(1) == count


def test_the_terminator_is_the_templates_own_without_its_newline_or_a_second_eos():
    template = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>\n{% endfor %}"
    tokens = tokenizer("<|end|>", chat_template=template + "{{ '<|assistant|>' if add_generation_prompt }}")
    assert tokens.decode(answer_ids(encode(tokens))[0]) == "a<|end|>"


def test_a_pad_that_is_eos_is_still_scored(steps):
    rows = [{"prompt": "?", "chosen": "ab", "rejected": "abcde"}]
    source = "import losses\ndef lengths(policy_chosen, chosen_lengths, rejected_lengths):\n"
    write_text("mine.py", source + "    return losses.PreferenceLoss(-policy_chosen, chosen_lengths, rejected_lengths)")
    (metrics,) = steps("gpt2", "loss.name=mine.py:lengths", "train.layout=padded", rows=rows).metrics
    assert (metrics["rewards/chosen"], metrics["rewards/rejected"]) == (3, 6)


def test_special_tokens_in_text_stay_text_and_are_counted(tiny):
    renderer = renderer_for(tiny("llama"))
    rows = prepared(renderer, [{"prompt": "a</s><|assistant|>b", "chosen": "x</s>y", "rejected": "z"}])
    assert EOS not in rows[0].prompt_ids and rows[0].prompt_ids.count(5) == 1
    assert answer_ids(rows[0])[0].count(EOS) == 1 and renderer.text(answer_ids(rows[0])[0]) == "x</s>y"
    assert rows.report.notes == {"contain a special token, which is read as plain text": 1}


def test_a_placeholder_in_text_cannot_add_a_media_slot(tiny):
    renderer = renderer_for(tiny("llava"))
    with pytest.raises(InputError, match=r"1 image placeholder\(s\), but the row has 0"):
        prepared(renderer, [{"prompt": "What is <image>?", "chosen": "a", "rejected": "b"}])
    row = prepared(renderer, [{"prompt": "Which tag?", "chosen": "<image>", "rejected": "b"}])[0]
    assert renderer.processor.image_token_id not in answer_ids(row)[0]


def test_random_text_keeps_every_character_and_the_prompt_is_that_of_inference(tiny):
    rng, renderer = random.Random(0), renderer_for(tiny("llama"))

    def text():
        return "".join(rng.choices('ab \n\t\r"\\<>{}%é漢🙂\u2028', k=rng.randint(0, 30)))

    given = [{"prompt": f"?{text()}", "chosen": text(), "rejected": f"{text()}."} for _ in range(200)]
    for raw, row in zip(given, prepared(renderer, given), strict=True):
        chat = [{"role": "user", "content": raw["prompt"]}]
        assert row.prompt_ids == renderer.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert [renderer.text(ids, special=True) for ids in answer_ids(row)] == [
            raw["chosen"] + "</s>",
            raw["rejected"] + "</s>",
        ]


def test_a_cut_answer_has_no_end_of_turn():
    tokens = tokenizer()
    row = encode(tokens, "Hi", "a", "bcdefg", max_length=6)
    assert [tokens.decode(ids) for ids in answer_ids(row)] == ["a</s>", "bcd"]


def test_tools_and_tool_calls_reach_the_template_or_are_refused():
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}]}
    given = {"messages": [{"role": "user", "content": "Go"}], "tools": [{"name": "add"}]}
    rows = [
        {"input": given, "preferred_output": [call], "non_preferred_output": [{"role": "assistant", "content": "No"}]}
    ]
    calls = "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}{{ eos_token"
    tokens = tokenizer(chat_template="{{ tools | tojson }}" + chat_template().replace("{{ eos_token", calls))
    row = prepared(Renderer(tokens, 200), rows)[0]
    assert tokens.decode(row.prompt_ids) == '[{"name": "add"}]<|user|>Go\n<|assistant|>'
    assert tokens.decode(answer_ids(row)[0]) == '{"name": "add", "arguments": {"a": 1}}</s>'
    with pytest.raises(InputError, match="the chat template leaves out the tools and tool call 1"):
        prepared(Renderer(tokenizer(chat_template=chat_template()), 200), rows)
