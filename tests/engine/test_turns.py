"""`data.train_on: all` against one plain pass for each turn, and the marks that choose turns."""

import datetime
import json
import re
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn.functional import logsigmoid

from benchmarks.random_models import chat_template
from forktune.data.errors import InputError
from forktune.data.fork import Fork
from forktune.engine.cli import main as forktune
from tests import support
from tests.support import (
    LORA,
    PPO,
    SGD,
    bot,
    call,
    close,
    marked,
    plain_logprobs,
    plain_model,
    prepared,
    renderer_for,
    user,
)

ALL = "data.train_on=all"
ONE_STEP = (*SGD, "train.steps=1", "train.eval_samples=0")
RESULT = {"role": "tool", "content": "5 m"}
CHATS = [
    [user("One?"), bot("Yes.", reasoning_content="Hm."), user("Two?"), bot("No."), user("Three?"), bot("Both.")],
    [user("Tide?"), bot("", tool_calls=[call("tide", {"x": 1})]), RESULT, bot("It is 5 m.", reasoning_content="So.")],
    [user("Alone?"), bot("Quite.")],
]


def without(chat, *keys):
    return [{key: value for key, value in message.items() if key not in keys} for message in chat]


def use_template(name):
    return f"model.chat_template={support.TEMPLATES / name}.jinja"


def turn_logprobs(model, tokenizer, chat, first=0, ending="<|close|>", **kwargs):
    """One plain pass for each assistant turn from message `first` on, through transformers' own template call."""
    logprobs = []
    for index, message in enumerate(chat):
        if message["role"] == "assistant" and index >= first and message.get("weight") != 0:
            prompt = tokenizer.apply_chat_template(chat[:index], add_generation_prompt=True, tokenize=False, **kwargs)
            whole = tokenizer.apply_chat_template(chat[: index + 1], tokenize=False, **kwargs)
            assert whole.startswith(prompt)
            text = whole[len(prompt) :].partition(ending)[0] + ending
            ids = [tokenizer.encode(part, add_special_tokens=False) for part in (prompt, text)]
            logprobs.append(plain_logprobs(model, Fork(ids[0], []), ids[1]))
    return torch.cat(logprobs)


def assert_one_sgd_step(run, model, loss):
    close(run.metrics[0]["loss"], loss.item(), 1e-5)
    loss.backward()
    torch.optim.SGD(model.parameters(), 1e-2).step()
    close(plain_model(run.final).state_dict(), model.state_dict(), 1e-6)


@pytest.mark.parametrize("layout", ["shared", "padded"])
@pytest.mark.parametrize("family", ["reasoning", "reasoning_window"])
@pytest.mark.parametrize("thinking", [True, False])
def test_sft_on_every_turn_is_one_plain_pass_for_each(train, tiny, family, layout, thinking):
    chats = CHATS if thinking else [without(chat, "reasoning_content") for chat in CHATS]
    kwargs = f"model.chat_template_kwargs={{enable_thinking: {json.dumps(thinking)}}}"
    rows = [{"messages": chat} for chat in chats]
    run = train(family, "method=sft", ALL, kwargs, *ONE_STEP, f"train.layout={layout}", rows=rows)
    model, tokenizer = plain_model(tiny(family)), transformers.AutoTokenizer.from_pretrained(tiny(family))
    logprobs = torch.cat([turn_logprobs(model, tokenizer, chat, enable_thinking=thinking) for chat in chats])
    assert_one_sgd_step(run, model, -logprobs.mean())
    assert (run.summary["row_notes"]["assistant turns are scored"], run.summary["layout"]) == (6, layout)


@pytest.mark.parametrize("layout", ["shared", "padded"])
@pytest.mark.parametrize(("family", "ending"), [("reasoning", "<|close|>"), ("llama", "</s>")])
def test_dpo_on_chats_that_part_at_any_turn(train, tiny, family, ending, layout):
    chosen = CHATS[0] if family == "reasoning" else without(CHATS[0], "reasoning_content")
    rejected = {  # by the index of the first message that differs
        1: [chosen[0], bot("Never."), user("Why?"), bot("Just so.")],
        2: [*chosen[:2], user("Other?"), bot("Hardly.", weight=0), user("Well?"), bot("Fine.")],
        5: [*chosen[:5], bot("Neither.")],
    }
    rows = [{"chosen": chosen, "rejected": other} for other in rejected.values()]
    run = train(family, ALL, *ONE_STEP, "loss.sft_weight=0.5", f"train.layout={layout}", rows=rows)
    model, tokenizer = plain_model(tiny(family)), transformers.AutoTokenizer.from_pretrained(tiny(family))
    sides = [
        [turn_logprobs(model, tokenizer, chat, first, ending) for chat in (chosen, other)]
        for first, other in rejected.items()
    ]
    gaps = torch.stack([better.sum() - worse.sum() for better, worse in sides])
    nll = -torch.cat([better for better, _ in sides]).mean()
    assert_one_sgd_step(run, model, -logsigmoid(0.1 * (gaps - gaps.detach())).mean() + 0.5 * nll)
    close(run.metrics[0]["logps/chosen"] - run.metrics[0]["logps/rejected"], gaps.mean().item())


def test_a_reward_model_scores_a_chat_at_its_end_and_so_does_modpo_with_it(train, tiny):
    chosen, rejected = without(CHATS[0], "reasoning_content"), [user("One?"), bot("No."), user("Oh?"), bot("Yes.")]
    rows = [{"chosen": chosen, "rejected": rejected}]
    judge = train("llama", "method=reward", ALL, eval_data=rows)
    model, head = plain_model(judge.final), load_file(Path(judge.final, "reward_head.safetensors"))["weight"][0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(judge.final)
    chats = [tokenizer.apply_chat_template(chat, return_tensors="pt") for chat in (chosen, rejected)]
    expected = [(model(**chat, output_hidden_states=True).hidden_states[-1][0, -1] @ head).item() for chat in chats]
    close([judge.summary["eval_after"][f"eval/rewards/{name}"] for name in ("chosen", "rejected")], expected)

    def margins(reward):
        settings = ("method=modpo", ALL, LORA, "loss.weights=[1, 1]", f"rewards=[{reward}]")
        (first,) = train("llama", *settings, rows=rows).metrics
        return [-first["rewards/chosen"], -first["rewards/rejected"]]

    close(margins(f"{{type: classifier, name: {judge.final}}}"), expected)
    assert margins("{type: length}") == [-len("Yes.No.Both.") - 3, -len("No.Yes.") - 2]
    tuned = train("llama", ALL, rows=rows).final
    ratios = [
        turn_logprobs(plain_model(tuned), tokenizer, chat, ending="</s>").sum()
        - turn_logprobs(plain_model(tiny("llama")), tokenizer, chat, ending="</s>").sum()
        for chat in (chosen, rejected)
    ]
    close(margins(f"{{type: implicit, name: {tuned}}}"), [0.1 * ratio.item() for ratio in ratios])


def test_a_chat_costs_one_pass_and_a_rewritten_one_little_more(tiny):
    chat = [turn for n in range(8) for turn in (user(f"Question {n}?"), bot(f"Answer {n}."))]
    for family, answers, extra in (("llama", 1, ""), ("reasoning", 8, "<think>\n\n</think>\nAnswer 0.<|close|>")):
        renderer = renderer_for(tiny(family))
        (fork,) = prepared(renderer, [{"messages": chat}], "completion", train_on="all")[0].forks
        whole = renderer.tokenizer.apply_chat_template(chat, tokenize=False).rstrip()
        once, each_turn = (len(renderer.tokenizer.encode(text, add_special_tokens=False)) for text in (whole, extra))
        assert (len(fork.answers), fork.tokens) == (answers, once + 7 * each_turn)


@pytest.mark.parametrize("layout", ["shared", "padded"])
@pytest.mark.parametrize(
    ("family", "template"),
    [
        ("llava", None),
        ("llava", "rewriting"),
        ("gemma3", None),
        ("idefics2", None),
        ("qwen2_audio", None),
        ("paligemma", "plain"),
    ],
)
def test_media_in_later_turns(train, tiny, family, template, layout):
    ((column, files),) = support.media(family, 0, 1).items()
    slot = "<image>" if column == "images" else "<audio>"
    chat = [user(f"{slot}One?"), bot("Yes."), user("Two?"), bot("No."), user(f"And {slot}?"), bot("Both.")]
    source = None if template is None else chat_template("<image>")
    if template == "rewriting":
        source = source.replace("{{ eos_token", "{{ '!' if loop.last }}{{ eos_token")
    given = [f"model.chat_template={support.write_text('chat.jinja', source)}"] if source else []
    rows = [{"messages": chat, column: files}]
    run = train(family, "method=sft", ALL, *given, *ONE_STEP, f"train.layout={layout}", rows=rows)

    # Rows with one scored turn each, which the other tests compare with plain transformers.
    one_each = [{"messages": chat[:length], column: files[:count]} for length, count in ((2, 1), (4, 1), (6, 2))]
    renderer, model = renderer_for(run.final), plain_model(tiny(family))
    forks = [renderer.forks(row)[0] for row in prepared(renderer, one_each, "completion")]
    loss = -torch.cat([plain_logprobs(model, fork, fork.answers[0]) for fork in forks]).mean()
    close(run.metrics[0]["loss"], loss.item(), 1e-5)
    loss.backward()
    language_model = torch.nn.ModuleList([model.get_decoder(), model.get_output_embeddings()])
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in language_model.parameters()])
    close(run.metrics[0]["grad_norm"], norm.item())


def test_mdpo_corrupts_the_media_of_every_chosen_turn_and_later_media_are_refused_in_pairs(train, tiny):
    chosen, rejected = [user("One?"), bot("Yes."), user("Two?"), bot("No.")], [user("One?"), bot("Never.")]
    own, other = support.media("llava", 0), support.media("llava", 5)
    row = {"chosen": chosen, "rejected": rejected, **own, "corrupted_images": other["images"]}
    (first,) = train("llava", "method=mdpo", ALL, rows=[row]).metrics
    forks = support.forks_of(
        tiny("llava"), [{"prompt": chosen[:n], "chosen": [chosen[n]], "rejected": "-", **other} for n in (1, 3)]
    )
    close(first["logps/corrupted"], support.summed_logprobs(tiny("llava"), forks)[:, 0].sum().item())
    with pytest.raises(InputError, match="comes after chosen and rejected diverge"):
        train("llava", ALL, rows=[{"chosen": [*chosen[:2], user("<image>"), chosen[3]], "rejected": rejected, **own}])


@pytest.mark.parametrize("mark", [{"weight": 0}, {"loss_weight": 0.0}, {"loss": False}, {"train": False}], ids=str)
def test_each_turn_follows_its_own_mark(tiny, mark):
    renderer = renderer_for(tiny("llama"))

    def spans(train_on, *marks):
        chat = [turn for name, own in zip("abc", marks, strict=True) for turn in (user("?"), bot(name, **own))]
        (text,) = marked(renderer, prepared(renderer, [{"messages": chat}], "completion", train_on=train_on)[0])
        return "".join(re.findall("⟦(.)</s>⟧", text))

    assert [spans("all", {}, mark, {}), spans("all", mark, {}, mark), spans("all", {}, {}, {})] == ["ac", "b", "abc"]
    assert [spans("last", {}, {"weight": 1}, mark), spans("last", {}, mark, {})] == ["b", "c"]
    with pytest.raises(InputError, match="1 skipped: the answer is marked as not to be learned"):
        spans("last", mark, mark, mark)


def test_a_long_chat_keeps_the_turns_that_fit(tiny):
    chat = [turn for name in ("aaaa", "bbbb", "cccc") for turn in (user("?"), bot(name))]
    renderer = renderer_for(tiny("llama"), max_length=15)
    rows = prepared(renderer, [{"messages": chat}], "completion", train_on="all")
    assert marked(renderer, rows[0]) == ["<|user|>?\n<|assistant|>⟦aaaa</s>⟧<|user|>?\n<|assistant|>⟦bb⟧"]
    assert rows.report.notes == {"have an answer that was cut at max_length": 1, "assistant turns are scored": 2}


def test_check_marks_every_scored_span_and_last_names_its_key(configure, capsys):
    file = configure("llama", [{"messages": without(chat, "reasoning_content")} for chat in (CHATS[2], CHATS[0])])
    assert forktune(["check", file, "method=sft", "data.train_on=last"]) == 0
    assert (
        "1 have earlier assistant turns, which are context and not scored; see data.train_on" in capsys.readouterr().out
    )
    assert forktune(["check", file, "method=sft"]) == 0
    assert re.findall("⟦([^ ⟧]+)⟧", capsys.readouterr().out) == ["Yes.</s>", "No.</s>", "Both.</s>"]
    assert forktune(["check", file, *PPO, ALL]) == 2


def test_template_kwargs_reach_sampling_rewards_and_generate(train, tiny, monkeypatch):
    kwargs = "model.chat_template_kwargs={enable_thinking: false}"
    judge = train("reasoning", "method=reward", LORA, kwargs).final
    prompts, forward = [], transformers.LlamaForCausalLM.forward
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny("reasoning"))

    def noting(self, input_ids=None, **more):
        prompts.extend(text for text in tokenizer.batch_decode(input_ids) if "Say" in text and "<|assistant|>" in text)
        return forward(self, input_ids=input_ids, **more)

    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", noting)
    run = train("reasoning", *PPO, LORA, kwargs, f"rewards=[{{type: classifier, name: {judge}}}]", "train.steps=1")
    seen_in_training = len(prompts)
    assert forktune(["generate", str(run.path), "--prompt", "Say it", "--max-new-tokens", "2"]) == 0
    assert 0 < seen_in_training < len(prompts)
    assert all("<|assistant|><think>\n\n</think>\n" in text for text in prompts)
    assert forktune(["export", str(run.path), "out"]) == 0
    chat, plain = [{"role": "user", "content": "Hi"}], {"add_generation_prompt": True, "tokenize": False}
    exported = transformers.AutoTokenizer.from_pretrained("out").apply_chat_template(chat, **plain)
    assert exported == tokenizer.apply_chat_template(chat, enable_thinking=False, **plain)
    assert exported != tokenizer.apply_chat_template(chat, **plain)
    with pytest.raises(InputError, match=r"does not read this\. Did you mean enable_thinking"):
        train("reasoning", "model.chat_template_kwargs={enable_thinkng: false}")


def test_a_run_keeps_its_date(train):
    settings = ("reasoning", use_template("channels"), "data.eval=0.25", "train.schedule=constant")
    expected = train(*settings, "train.steps=2")
    train(*settings, "train.steps=1", "output_dir=out")
    with patch("forktune.engine.store.provenance.datetime") as calendar:
        calendar.date.today.return_value = datetime.date(2031, 2, 3)
        calendar.date.fromisoformat = datetime.date.fromisoformat
        close(train(*settings, "train.steps=2", "output_dir=out").weights, expected.weights, 0)
        assert forktune(["evaluate", "out"]) == 0
        assert train(*settings, "train.steps=2").metrics != expected.metrics
