"""A turn's weight multiplies its tokens' loss in SFT, and the divisor is the sum of the tokens' weights."""

import json

import pytest
import torch
import transformers

from forktune.data.example import Candidate, Example, text_message
from forktune.data.row import Row
from forktune.engine import load_config, run
from tests.engine.ranks import on_two_ranks
from tests.engine.test_turns import ALL, ONE_STEP, assert_one_sgd_step, turn_logprobs
from tests.support import Run, bot, close, plain_model, renderer_for, user, write_jsonl

CHATS = [
    [user("One?"), bot("Yes.", weight=0.25), user("Two?"), bot("No, never."), user("Three?"), bot("Both.", weight=3.0)],
    [user("Alone?"), bot("Quite so.", weight=0.5)],
    [user("Plain?"), bot("Yes.")],
]
ROWS = [{"messages": chat} for chat in CHATS]


def by_hand(model, folder, ending):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    total = divisor = 0
    for chat in CHATS:
        for index in range(1, len(chat), 2):
            logprobs = turn_logprobs(model, tokenizer, chat[: index + 1], first=index, ending=ending)
            total -= chat[index].get("weight", 1) * logprobs.sum()
            divisor += chat[index].get("weight", 1) * len(logprobs)
    return total / divisor


def weighted_row(renderer, *weights):
    messages = []
    for weight in weights:
        messages += [text_message("user", "?"), text_message("assistant", "ab") | weight]
    return renderer.row("here", Example(messages[:1], [Candidate(messages[1:], [*range(0, len(messages), 2)])]))


def test_each_scored_token_has_its_turns_weight_through_cutting_and_storing(tiny):
    row = weighted_row(renderer_for(tiny("llama"), max_length=20), {"weight": 0.5}, {}, {"weight": 2.0})
    (answer,) = Row.from_json(json.loads(json.dumps(row.to_json()))).answers
    assert answer.weights == [0.5] * 3 + [1.0] * 3 + [2.0] * 2  # a, b and the end, which the last turn has lost


def test_a_row_without_weights_has_no_list_of_them(tiny):
    row = weighted_row(renderer_for(tiny("llama")), {}, {})
    assert row.answers[0].weights is None


@pytest.mark.parametrize("passes", ["train.layout=padded", "train.layout=shared", "train.micro_batch_tokens=8"])
@pytest.mark.parametrize(("family", "ending"), [("llama", "</s>"), ("reasoning", "<|close|>")])
def test_a_step_and_the_held_out_loss_are_the_weighted_mean(train, tiny, family, ending, passes):
    held_out = [{"messages": [user("Other?"), bot("One.", weight=0.1), user("And?"), bot("Another.", weight=4.0)]}]
    write_jsonl("held.jsonl", held_out)
    trained = train(family, "method=sft", ALL, *ONE_STEP, passes, "data.eval=held.jsonl", rows=ROWS)
    model = plain_model(tiny(family))
    assert_one_sgd_step(trained, model, by_hand(model, tiny(family), ending))

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny(family))
    chat = held_out[0]["messages"]
    first, second = (turn_logprobs(model, tokenizer, chat[: n + 1], first=n, ending=ending) for n in (1, 3))
    expected = -(0.1 * first.sum() + 4 * second.sum()) / (0.1 * len(first) + 4 * len(second))
    close(trained.summary["eval_after"]["eval/loss"], expected.item(), 1e-5)


def test_the_divisor_is_over_both_ranks(configure, tiny):
    config = load_config(configure("llama", ROWS), ["method=sft", ALL, *ONE_STEP, "output_dir=two"])
    assert on_two_ranks(lambda rank: run(config)) == [0, 0]
    model = plain_model(tiny("llama"))
    assert_one_sgd_step(Run("two"), model, by_hand(model, tiny("llama"), "</s>"))


@pytest.mark.parametrize("weight", [2.0**-200, 2.0**200])
def test_only_the_weights_ratios_matter_even_beyond_float32(steps, weight):
    plain, scaled = (
        steps("llama", "method=sft", *ONE_STEP, rows=[{"messages": [user("?"), bot("Yes.", **mark)]}]).weights
        for mark in ({}, {"weight": weight})
    )
    assert all(torch.equal(plain[name], scaled[name]) for name in plain)
