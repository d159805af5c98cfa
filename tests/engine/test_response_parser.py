"""Responses whose parts are marked by special tokens, as gpt-oss's are, are learned and scored as they were sampled."""

import shutil

import pytest
import torch
import transformers

from forktune.data.example import text_message
from forktune.data.fork import Fork
from forktune.data.rendering.renderer import Renderer
from forktune.data.response_parser import ResponseParser
from forktune.engine.cli import main as forktune
from forktune.engine.commands.keeping import SampleFilter
from forktune.engine.rollouts.local_sampler import LocalSampler
from forktune.models.sampling.interface import Completion
from tests import support
from tests.tiny import MARKERS, tokenizer

NOTES = "<|via|>notes<|body|> It may be 12.\n"
ANSWER = "<|via|>reply<|body|>It is 15."
REASONED = f"{NOTES}<|close|><|turn|>assistant{ANSWER}"
CALL = '<|via|>tide<|body|>{"port": "Brest"}'


def renderer_with(template, max_length=2048):
    tokens = tokenizer(*MARKERS, words=["<think>", "</think>"], chat_template=template, add_bos=False)
    return Renderer(tokens, max_length)


def written_by_sample(renderer, text):
    keeper = SampleFilter("all", [], renderer)
    rows = keeper.columns_for([{"answer": text, "score": 0, "rewards": {}, "finished": True}])
    return [{"prompt": "?", **row} for row in rows]


@pytest.mark.parametrize(
    ("template", "text", "end"),
    [
        ("channels", REASONED, "</s>"),
        ("channels", ANSWER, "</s>"),
        ("channels", CALL, "<|invoke|>"),
        ("opens_reasoning", "It may be 12.</think>It is 15.", "<|close|>"),
        ("forgets_reasoning", "<think>\nIt may be 12.\n</think>\nIt is 15.", "<|close|>"),
    ],
)
def test_sft_learns_the_tokens_that_were_sampled(template, text, end):
    renderer = renderer_with(support.template(template))
    file = support.write_jsonl("sampled.jsonl", written_by_sample(renderer, text))
    (row,) = support.prepared(renderer, file, "completion")
    assert row.answers[0].scored_ids == renderer.tokenizer.encode(text + end, add_special_tokens=False)


@pytest.mark.parametrize(
    "text",
    [NOTES, f"{ANSWER}<|close|>{ANSWER}", "Hi<|turn|>user", '<|via|>tide<|body|>{"port":', "<|via|>" * 50_000],
    ids=range(5),
)
def test_sample_leaves_out_what_the_template_cannot_write(text):
    assert written_by_sample(renderer_with(support.template("channels")), text) == []


def test_a_short_max_length_a_stop_string_and_a_missing_header_do_not_get_in_the_way():
    parser = ResponseParser(renderer_with(support.template("channels"), max_length=8))
    answer = text_message("assistant", "It is 15.")
    assert parser.parse(REASONED) == answer | {"reasoning_content": " It may be 12.\n"}
    assert parser.parse("It is 15.") == answer
    assert parser.parse(f"{CALL}<|invoke|>")["tool_calls"] == [support.call("tide", {"port": "Brest"})]


def test_gpt_oss_may_name_a_calls_recipient_after_the_channel():
    template = support.template("channels").replace(
        "<|via|>{{ m.tool_calls[0].function.name }}",
        "{{ ' to=functions.' + m.tool_calls[0].function.name }}<|channel|>commentary json",
    )
    text = '<|channel|>commentary to=functions.tide <|constrain|>json<|body|>{"port":"Brest"}'
    assert ResponseParser(renderer_with(template)).parse(text)["tool_calls"] == [
        support.call("tide", {"port": "Brest"})
    ]


@pytest.fixture
def with_channels(tiny):
    """Return the override for a model with that template."""
    shutil.copytree(tiny("reasoning"), "channels")
    support.write_text("channels/chat_template.jinja", support.template("channels"))
    return "model.name=./channels"


def make_the_policy_write(monkeypatch, texts):
    tokens = transformers.AutoTokenizer.from_pretrained("channels")
    sampled = [tokens.encode(text + tokens.eos_token, add_special_tokens=False) for text in texts]
    completions = [Completion(ids, [0.0] * len(ids), "stop", [1.0] * len(ids)) for ids in sampled]
    monkeypatch.setattr(
        LocalSampler, "sample", lambda self, requests, params: [completions[: one.count] for one in requests]
    )


def test_the_sample_command_writes_reasoning_as_a_field(configure, with_channels, monkeypatch):
    make_the_policy_write(monkeypatch, [REASONED])
    config = configure("reasoning", [{"prompt": "?"}])
    assert forktune(["sample", config, "out.jsonl", with_channels, "rollout.samples_per_prompt=1"]) == 0
    (row,) = support.read_jsonl("out.jsonl")
    assert row["completion"] == [support.bot("It is 15.", reasoning_content=" It may be 12.\n")]


def scores_of(train, monkeypatch, model, reward, texts):
    """Return what a reward gives a policy that writes these texts."""
    make_the_policy_write(monkeypatch, texts)
    settings = ["method=rloo", f"rollout.samples_per_prompt={len(texts)}", f"rewards=[{reward}]"]
    return [sample["reward"] for sample in train("reasoning", model, *settings, rows=[{"prompt": "?"}]).samples]


def prompt_and_answers(texts):
    tokens = transformers.AutoTokenizer.from_pretrained("channels")
    prompt = tokens.apply_chat_template([support.user("?")], add_generation_prompt=True, return_dict=False)
    return prompt, [tokens.encode(text + tokens.eos_token, add_special_tokens=False) for text in texts]


@torch.no_grad()
def plain_rewards(run, prompt, answers):
    assert forktune(["export", str(run.path), "exported"]) == 0
    model = transformers.AutoModelForSequenceClassification.from_pretrained("exported")
    return [model(torch.tensor([prompt + ids])).logits.item() for ids in answers]


def test_a_reward_run_scores_the_sampled_tokens(train, with_channels, monkeypatch):
    run = train("reasoning", with_channels, "method=reward")
    texts = [REASONED, ANSWER]
    found = scores_of(train, monkeypatch, with_channels, f"{{type: classifier, name: {run.path}}}", texts)
    assert found == pytest.approx(plain_rewards(run, *prompt_and_answers(texts)), abs=1e-4) and found[0] != found[1]


def test_a_reward_run_picks_and_shows_answers_by_their_sampled_tokens(train, with_channels, monkeypatch):
    run = train("reasoning", with_channels, "method=reward")
    texts = [REASONED, ANSWER, REASONED.replace("15.", "it"), ANSWER.replace("15.", "so!")]
    expected = plain_rewards(run, *prompt_and_answers(texts))
    make_the_policy_write(monkeypatch, texts)
    prompts = support.write_jsonl("prompts.jsonl", [{"prompt": "?"}])
    assert forktune(["evaluate", str(run.path), f"data.eval={prompts}", "eval_rewards=[{type: length}]"]) == 0
    (row,) = support.read_jsonl(run.path / "evaluation.jsonl")
    assert row["tuned"]["response"] == texts[expected.index(max(expected))]
    assert forktune(["generate", str(run.path), "--prompt", "?", "--out", "shown.jsonl"]) == 0
    assert support.read_jsonl("shown.jsonl")[0]["reward"] == pytest.approx(expected[0], abs=1e-4)


def test_an_implicit_reward_scores_the_sampled_tokens(train, with_channels, monkeypatch):
    run = train("reasoning", with_channels, support.LORA)
    texts = [REASONED, ANSWER]
    found = scores_of(train, monkeypatch, with_channels, f"{{type: implicit, name: {run.path}, beta: 1}}", texts)
    prompt, answers = prompt_and_answers(texts)
    forks = [Fork(prompt, support.answers(*answers))]
    expected = support.summed_logprobs(run.final, forks) - support.summed_logprobs("channels", forks)
    assert found == pytest.approx(expected[0].tolist(), abs=1e-3)


def test_a_reward_run_whose_template_has_no_channels_scores_the_answer_alone(train, with_channels, monkeypatch):
    run = train("llama", "method=reward")
    texts = [REASONED, "It is 15.", CALL, 'tool call: tide({"port": "Brest"})', NOTES, "Hi<|turn|>"]
    found = scores_of(train, monkeypatch, with_channels, f"{{type: classifier, name: {run.path}}}", texts)
    assert found[0] == pytest.approx(found[1]) and found[2] == pytest.approx(found[3]) and found[0] != found[2]
