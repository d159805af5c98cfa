"""KTO, end to end, against a plain loop."""

import pytest
import torch

from forktune import InputError, load_config
from forktune.data.fork import Answer
from forktune.engine.cli import main as forktune
from forktune.engine.loading.user_code import load_user_code
from tests import support
from tests.support import LORA, SGD, bot, close, labelled, pairs, plain_logprobs, plain_model, user

KTO = ("method=kto", *SGD, "data.shuffle=false")


def plain_kto(folder, batches, rate, weights=(1.0, 1.0)):
    """Each batch has, for each row, its fork and its answers' labels. Return the model, and each step's metrics."""
    model, reference = plain_model(folder), plain_model(folder)
    optimizer, figures = torch.optim.SGD(model.parameters(), rate), []

    def log_ratio(fork, answer):
        return plain_logprobs(model, fork, answer).sum() - plain_logprobs(reference, fork, answer).sum().detach()

    for batch in batches:
        forks = [fork for fork, _ in batch]
        mismatched = [log_ratio(fork, answer) for n, fork in enumerate(forks) for answer in forks[n - 1].answers]
        baseline = torch.stack(mismatched).mean().clamp(min=0).detach()
        terms = []
        for fork, labels in batch:
            for answer, is_good in zip(fork.answers, labels, strict=True):
                gain = 0.1 * (log_ratio(fork, answer) - baseline)
                terms.append(weights[0] * (1 - gain.sigmoid()) if is_good else weights[1] * (1 - (-gain).sigmoid()))
        loss = torch.stack(terms).mean()
        figures.append([loss.item(), baseline.item()])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model, figures


def forks_of(folder, rows):
    renderer = support.renderer_for(folder)
    return [renderer.forks(row)[0] for row in support.prepared(renderer, rows, "labelled")]


@pytest.mark.parametrize(
    ("family", "budgets"), [("llama", (1, 45, 1000)), ("llava", (1,)), ("qwen2_audio", (1000,))], ids=str
)
def test_three_steps_end_at_the_weights_of_a_plain_loop_for_any_micro_batch(train, tiny, family, budgets):
    rows = labelled(family, 12)
    entries = [(fork, [row["label"]]) for fork, row in zip(forks_of(tiny(family), rows), rows, strict=True)]
    model, figures = plain_kto(tiny(family), [entries[start : start + 4] for start in (0, 4, 8)], 0.1, (1.5, 0.5))
    assert figures[0] == [pytest.approx((3 * 1.5 + 0.5) / 8), 0] and max(baseline for _, baseline in figures) > 0.01
    settings = [*KTO, "train.learning_rate=0.1", "loss={desirable_weight: 1.5, undesirable_weight: 0.5}"]
    settings += ["model.train_encoder=true", "model.train_projector=true"] * (family != "llama")
    for budget in budgets:
        run = train(family, *settings, f"train.micro_batch_tokens={budget}", rows=rows)
        close([[metrics["loss"], metrics["kto/baseline"]] for metrics in run.metrics], figures, 2e-4)
        close(plain_model(run.final).state_dict(), model.state_dict(), 2e-5)


def test_a_pair_is_a_good_and_a_bad_answer(train, tiny, capsys):
    entries = [(fork, [True, False]) for fork in forks_of(tiny("llama"), pairs())]
    model, figures = plain_kto(tiny("llama"), [entries[:4], entries[4:]], 1e-2)
    run = train("llama", *KTO)
    assert run.metrics[0]["loss"] == 0.5 and run.summary["labels"] == {"good": 8, "bad": 8}
    close(run.metrics[1]["loss"], figures[1][0])
    close(plain_model(run.final).state_dict(), model.state_dict(), 1e-6)
    assert "8 good and 8 bad answers are trained on. The loss's weights suit that." in capsys.readouterr().err


def test_it_starts_at_a_half_under_lora_and_every_command_takes_its_run(train, capsys):
    run = train("llama", "method=kto", LORA, "data.eval=0.25", "loss.sft_weight=0.5", rows=labelled(count=12))
    first = run.metrics[0]
    assert (first["loss"] - 0.5 * first["loss/sft"], first["kto/baseline"]) == (pytest.approx(0.5), 0)
    assert forktune(["evaluate", str(run.path)]) == forktune(["export", str(run.path), "out"]) == 0
    assert support.read_json(run.path / "evaluation.json")["tuned"] == pytest.approx(
        run.summary["eval_after"], abs=1e-4
    )
    assert forktune(["check", str(run.path / "config.yaml"), "output_dir=new"]) == 0
    assert "good, 6 tokens: " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("good", "bad", "advice"),
    [
        (9, 3, "loss.undesirable_weight from 2.25 to 3 "),
        (3, 9, "loss.desirable_weight from 3 to 4 "),
        (3, 0, "one kind"),
    ],
)
def test_the_weights_that_would_suit_the_labels_are_given(configure, capsys, good, bad, advice):
    rows = [{"prompt": f"p{n}", "completion": "a", "label": n < good} for n in range(good + bad)]
    command = ["check", configure(rows=rows), "method=kto"]
    assert forktune(command) == 0
    assert f"{good} good and {bad} bad" in (shown := capsys.readouterr().out) and advice in shown
    if bad:
        key, _, weight = advice.split()[:3]
        assert forktune([*command, f"{key}={weight}"]) == 0 and "weights suit that" in capsys.readouterr().out


def test_in_a_chat_of_several_turns_the_mismatched_answer_is_the_first_one(train, tiny):
    rows = [
        {"messages": [user(f"q{n}"), bot("a" * (n + 1)), user("more"), bot(f"b{n}")], "label": True} for n in range(2)
    ]
    one_step = train("llama", *KTO, "data.train_on=all", "train.steps=1", rows=rows).final
    second = train("llama", *KTO, "data.train_on=all", "train.steps=2", rows=rows).metrics[1]
    first_turns = forks_of(tiny("llama"), [row | {"messages": row["messages"][:2]} for row in rows])
    swapped = [fork.with_answers([Answer(first_turns[n - 1].answers[0].ids)]) for n, fork in enumerate(first_turns)]
    gains = support.summed_logprobs(one_step, swapped) - support.summed_logprobs(tiny("llama"), swapped)
    assert gains.mean() > 0
    close(second["kto/baseline"], gains.mean().item())


def test_a_loss_of_ones_own(steps):
    source = "def mine(policy, desirable):\n    return -policy * desirable, policy.detach()"
    run = steps(
        "llama", "method=kto", f"loss.name={support.write_text('mine.py', source)}:mine", rows=labelled(count=4)
    )
    close(run.metrics[0]["loss"], -run.metrics[0]["logps/chosen"] * 3 / 4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["method=kto", "train.batch_size=1"], "needs 2 or more"),
        (["method=kto", "loss.name=dpo"], "goes with method dpo"),
        (["loss.name=kto"], "goes with method kto"),
        (["method=kto", "data.pairs=all"], "would ignore this"),
    ],
)
def test_mistakes_in_the_config(overrides, message):
    with pytest.raises(InputError, match=message):
        load_user_code(load_config({"model": {"name": "m"}}, overrides))
