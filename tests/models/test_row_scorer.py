"""forktune.Scorer, around models that transformers and peft loaded."""

import inspect
import re
import subprocess
import sys

import datasets
import pandas
import peft
import pytest
import torch
import transformers

from forktune import InputError, Scorer, losses
from forktune.models.scoring import layouts
from tests import support
from tests.engine.ranks import on_two_ranks
from tests.support import ROOT, bot, close, forks_of, pairs, plain_logprobs, plain_model, user


def adapted(folder, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **settings)
    return peft.get_peft_model(plain_model(folder), config)


def plain_sums(model, forks):
    return torch.stack(
        [torch.stack([plain_logprobs(model, fork, one).sum() for one in fork.answers]) for fork in forks]
    )


def gradients(model):
    # A tower's unused layer has none in a plain pass. Ours is 0, so that every rank reduces the same gradients.
    found = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    found = {name: gradient for name, gradient in found.items() if gradient.any()}
    model.zero_grad()
    assert any(gradient.abs().max() > 1e-3 for gradient in found.values())
    return found


def plain_dpo_gradients(model, forks):
    with torch.no_grad(), model.disable_adapter():
        reference = plain_sums(model, forks)
    ratios = plain_sums(model, forks) - reference
    (-torch.nn.functional.logsigmoid(0.1 * (ratios[:, 0] - ratios[:, 1]))).mean().backward()
    return gradients(model)


def test_the_manuals_loop_is_short_and_gives_a_vision_model_the_gradients_of_plain_passes(tiny, monkeypatch):
    code = re.search(r"## In your own loop.*?```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)[1]
    assert len(code.splitlines()) < 20
    found = []

    def compare_and_move(optimizer):
        variables["model"].eval()
        ours = gradients(variables["model"])
        close(ours, plain_dpo_gradients(variables["model"], forks_of(tiny("idefics3"), variables["rows"])), 1e-5)
        found.append(ours)

    monkeypatch.setattr(torch.optim.AdamW, "step", compare_and_move)
    variables = {}
    exec(support.with_tiny_models(code, tiny), variables)
    assert found and any("vision_model" in name for name in found[0])


@pytest.mark.parametrize(
    ("family", "is_checkpointed"),
    [("llava", False), ("llava", True), ("qwen2_audio", False), ("gemma2", False), ("bloom", False)],
)
def test_dpo_gradients_are_those_of_plain_passes(tiny, family, is_checkpointed):
    model, rows = adapted(tiny(family)).train(), pairs(family, 4)
    if is_checkpointed:
        model.gradient_checkpointing_enable()
    scorer = Scorer(model, transformers.AutoProcessor.from_pretrained(tiny(family)))
    with torch.no_grad(), model.disable_adapter():
        reference = scorer(rows)
    with support.counted(layouts, "shared") as shared_passes:
        policy = scorer(rows)
    losses.dpo(*policy.unbind(1), *reference.unbind(1)).losses.mean().backward()
    assert shared_passes.called == (family != "bloom" and not is_checkpointed)
    close(gradients(model), plain_dpo_gradients(model, forks_of(tiny(family), rows)), 1e-5)


def test_all_the_weights_train_under_the_users_autocast(tiny):
    model = plain_model(tiny("llama"))
    scorer = Scorer(model, transformers.AutoTokenizer.from_pretrained(tiny("llama")))
    exact = scorer(pairs(count=3))
    exact.sum().backward()
    ours = gradients(model)
    plain_sums(model, forks_of(tiny("llama"), pairs(count=3))).sum().backward()
    close(ours, gradients(model))
    with torch.autocast("cpu", torch.bfloat16):
        rounded = scorer(pairs(count=3))
    assert rounded.dtype == torch.float32 and 0 < (rounded - exact).abs().max() < 0.5


@torch.inference_mode()
def scored(scorer, rows):
    return scorer(rows)


def test_the_forms_of_rows(tiny):
    model, tokenizer = plain_model(tiny("llama")), transformers.AutoTokenizer.from_pretrained(tiny("llama"))
    scorer = Scorer(model, tokenizer)
    expected = support.summed_logprobs(tiny("llama"), forks_of(tiny("llama"), pairs(count=2)))
    dataset = datasets.Dataset.from_list(pairs(count=2))
    for rows in (dataset, dataset[:], dataset.to_pandas()):
        close(scored(scorer, rows), expected)
    close(scored(scorer, [{"prompt": "Say 0", "completion": "no", "label": False}]), expected[:1, 1:])
    close(scored(scorer, [{"prompt": "Say 0", "chosen": "no", "rejected": "no"}]), expected[:1, [1, 1]])
    answers = [{"answer": "no", "rank": 3}, {"answer": "yes 0", "rank": 1}, {"answer": "?", "rank": 2}]
    close(scored(scorer, [{"prompt": "Say 0", "answers": answers}])[:, [0, 2]], expected[:1])

    chat = [user("a"), bot("b"), user("c"), bot("d")]
    by_turn = scored(scorer, [{"messages": chat[:2]}, {"messages": chat}])
    close(scored(Scorer(model, tokenizer, train_on="all"), [{"messages": chat}]), by_turn.sum(0, keepdim=True))
    for rows, message in (
        ([*pairs(count=1), {"prompt": "a", "completion": "b"}], "Row 2 has 1 answer"),
        ([{"prompt": "a"}], 'Row 1: there is no "completion"'),
        ([{"prompt": "a", "completion": "b" * model.config.max_position_embeddings}], "Row 1 is longer"),
        (pairs()[0], "several rows"),
    ):
        with pytest.raises(InputError, match=message):
            scorer(rows)


UNTOUCHED = """
import logging, os, sys, threading, torch, transformers
from accelerate.state import PartialState
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]).train()
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])

def settings():
    logger = logging.getLogger("forktune")
    of_model = [(type(m), m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()]
    return (
        torch.get_rng_state().tolist(), torch.backends.cuda.cudnn_sdp_enabled(), dict(os.environ), list(sys.path),
        list(logger.handlers), logger.propagate, dict(PartialState._shared_state), threading.active_count(),
        of_model, model.config._attn_implementation, [(p.requires_grad, p.grad) for p in model.parameters()],
    )

before = settings()
from forktune import Scorer
Scorer(model, tokenizer)([{"prompt": "a", "chosen": "b", "rejected": "c"}])
assert [(old, new) for old, new in zip(before, settings()) if old != new] == []
assert not os.path.exists(os.environ["FORKTUNE_CACHE"])
"""


@pytest.mark.slow
def test_it_changes_nothing_of_the_process_or_the_model(tiny):
    done = subprocess.run([sys.executable, "-c", UNTOUCHED, tiny("llama")], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_ddp_averages_its_gradients(tiny):
    model, rows = adapted(tiny("llama"), modules_to_save=["lm_head"]), pairs(count=4)
    beta = 0.1  # those of the plain sums reach 55, where float32 alone rounds by more than the tolerance
    (beta * plain_sums(model, forks_of(tiny("llama"), rows)).mean()).backward()
    expected = gradients(model)

    def work(rank):
        torch.distributed.init_process_group("gloo")
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        scorer = Scorer(wrapped, transformers.AutoTokenizer.from_pretrained(tiny("llama")))
        (beta * scorer(rows[rank::2]).mean()).backward()
        close(gradients(model), expected)

    assert on_two_ranks(work) == [0, 0]


def test_a_table_gives_the_scores_of_a_list_whatever_nulls_and_arrays_it_adds(tiny):
    calls = [support.call("tide", {"port": "Brest"}), support.call("moon", {"day": 3})]
    rows = [{"prompt": "?", "completion": [support.bot("", tool_calls=[one])]} for one in calls]
    rows[0]["system"] = "Be brief."
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny("llama"))
    tokenizer.chat_template = support.template("forgets_reasoning")
    scorer = Scorer(plain_model(tiny("llama")), tokenizer)
    table = datasets.Dataset.from_list(rows)
    table.to_parquet("a.parquet")
    for given in (table, table[:], pandas.read_parquet("a.parquet"), pandas.DataFrame(rows)):
        close(scorer(given), scorer(rows))


@pytest.mark.parametrize("family", ["llama", "llava", "gemma2"])
def test_tokens_and_logits_are_those_of_plain_passes(tiny, family):
    model, rows = adapted(tiny(family)), pairs(family, 3)
    scorer = Scorer(model, transformers.AutoProcessor.from_pretrained(tiny(family)))
    scores, with_logits = scorer.tokens(rows), scorer.tokens(rows, logits=True)
    assert scores.logits is None and with_logits.logits.requires_grad
    close(with_logits.logprobs, scores.logprobs)
    for row, fork in enumerate(forks_of(tiny(family), rows)):
        for side, answer in enumerate(fork.answers):
            mask = scores.mask[row, side]
            assert scores.ids[row, side][mask].tolist() == answer.ids
            close(scores.logprobs[row, side, : len(answer)], plain_logprobs(model, fork, answer))
            logits = support.plain_pass(model, fork, answer).logits[0, -len(answer) - 1 : -1]
            close(with_logits.logits[row, side][mask], logits)
    assert not scores.logprobs[~scores.mask].any()


def test_it_feeds_every_loss(tiny):
    model, rows = adapted(tiny("llava")), [row for row in pairs("llava", 3) if row.get("images")]
    scorer = Scorer(model, transformers.AutoProcessor.from_pretrained(tiny("llava")))
    corrupted = [row | support.media("llava", 20) for row in rows]
    policy, policy_corrupted = scorer.tokens(rows, logits=True), scorer(corrupted)[:, 0]
    with torch.no_grad(), model.disable_adapter():
        reference, ref_corrupted = scorer.tokens(rows, logits=True), scorer(corrupted)[:, 0]
    inputs = {
        "policy_corrupted": policy_corrupted,
        "ref_corrupted": ref_corrupted,
        "policy": policy.logprobs[:, 0].sum(-1),
        "ref": reference.logprobs[:, 0].sum(-1),
        "logprobs": policy.logprobs[:, 0],
        "old_logprobs": policy.logprobs[:, 0].detach(),
        "mask": policy.mask[:, 0],
        "student_logits": policy.logits[:, 0],
        "teacher_logits": reference.logits[:, 0],
        # These are the user's own.
        "desirable": torch.tensor([True, False]),
        "baseline": torch.tensor(0.0),
        "advantages": torch.tensor([1.0, -1.0]),
        "weights": [0.5, 0.5],
    }
    for number, side in enumerate(("chosen", "rejected")):
        inputs[f"policy_{side}"] = policy.logprobs[:, number].sum(-1)
        inputs[f"ref_{side}"] = reference.logprobs[:, number].sum(-1)
        inputs[f"{side}_lengths"] = policy.mask[:, number].sum(-1)
        inputs[f"margin_{side}"] = torch.zeros(2, 1)
    names = [name for kind in ("pair", "unpaired", "policy", "divergence") for name in losses.names(kind=kind)]
    assert {"simpo", "kto", "gspo", "jsd"} < set(names)
    for loss in map(losses.get, names):
        result = loss(**{name: inputs[name] for name in inspect.signature(loss).parameters if name in inputs})
        result.losses.sum().backward(retain_graph=True)
        assert any(weight.grad is not None and weight.grad.any() for weight in model.parameters()), loss
        model.zero_grad()
