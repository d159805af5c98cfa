"""SFT, reward models, DPO, mDPO and MODPO, end to end, against plain passes and hand arithmetic."""

import dataclasses
import functools
import json
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import logsigmoid

import forktune
from forktune import InputError, load_config, losses
from forktune.models import families
from tests import support
from tests.support import (
    LORA,
    MODPO,
    SGD,
    close,
    forks_of,
    held_out,
    pairs,
    plain_logprobs,
    plain_model,
    summed_logprobs,
)
from tests.tiny import MEDIA_FAMILIES

LN2 = math.log(2)

BUILT_IN_LOSSES = [name for name in losses.names() if losses.get(name).__module__.startswith("forktune.")]


@pytest.mark.parametrize("layout", ["shared", "padded"])
def test_three_sgd_steps_end_at_the_weights_of_a_plain_loop(train, tiny, layout):
    rows = pairs(count=12)
    run = train("llama", *SGD, "data.shuffle=false", "loss.sft_weight=0.5", f"train.layout={layout}", rows=rows)
    model, forks = plain_model(tiny("llama")), forks_of(tiny("llama"), rows)
    reference, optimizer = summed_logprobs(tiny("llama"), forks), torch.optim.SGD(model.parameters(), 1e-2)
    for start, metrics in zip((0, 4, 8), run.metrics, strict=True):
        batch = forks[start : start + 4]
        logprobs = torch.stack(
            [torch.stack([plain_logprobs(model, f, answer).sum() for answer in f.answers]) for f in batch]
        )
        rewards = 0.1 * (logprobs - reference[start : start + 4])
        nll = -logprobs[:, 0].sum() / sum(len(fork.answers[0]) for fork in batch)
        loss = -logsigmoid(rewards[:, 0] - rewards[:, 1]).mean() + 0.5 * nll
        found = [
            metrics[key] for key in ("loss", "logps/chosen", "logps/rejected", "rewards/chosen", "rewards/rejected")
        ]
        close(found, [loss.item(), *logprobs.mean(0).tolist(), *rewards.mean(0).tolist()])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    close(plain_model(run.final).state_dict(), model.state_dict(), 1e-6)


def test_adams_betas_are_the_configs(train, tiny):
    settings = ["train.adam_betas=[0.5, 0.6]", "train.schedule=constant", "train.max_grad_norm=null"]
    run = train("llama", "method=sft", *settings, "train.learning_rate=1e-3", "train.epochs=3", rows=pairs(count=1))
    model, (fork,) = plain_model(tiny("llama")), forks_of(tiny("llama"), pairs(count=1))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, betas=(0.5, 0.6))
    for _ in range(3):
        optimizer.zero_grad()
        (-plain_logprobs(model, fork, fork.answers[0]).mean()).backward()
        optimizer.step()
    close(plain_model(run.final).lm_head.weight, model.lm_head.weight, 1e-5)


@pytest.mark.parametrize("family", ["llama", "gpt2", "dropout", *MEDIA_FAMILIES])
def test_dpo_starts_at_ln_2_and_its_adapter_loads_with_peft(train, tiny, family):
    run = train(family, LORA, "train.epochs=3")
    assert run.metrics[0]["loss"] == pytest.approx(LN2, abs=1e-6) and run.summary["layout"] == "shared"
    forks = forks_of(run.final, pairs(family))
    gains = summed_logprobs(run.final, forks) - summed_logprobs(tiny(family), forks)
    assert (gains[:, 0] > gains[:, 1]).all()
    assert not any("vision" in name or "tower" in name for name in run.weights)


def test_dropout_is_off_and_the_saved_config_keeps_it(train):
    run = train("dropout")
    assert run.metrics[0]["loss"] == pytest.approx(LN2, abs=1e-6)
    assert json.loads(Path(run.final, "config.json").read_text())["attention_dropout"] == 0.5


@pytest.mark.parametrize("layout", ["shared", "padded"])
@pytest.mark.parametrize("family", MEDIA_FAMILIES)
def test_mdpo_starts_at_three_ln_2(steps, family, layout):
    first, second = steps(family, LORA, "method=mdpo", f"train.layout={layout}").metrics
    assert first["loss"] == pytest.approx(3 * LN2, abs=1e-5) and second["rewards/corrupted"] != 0
    assert second["loss"] == pytest.approx(sum(second[f"loss/{term}"] for term in ("preference", "media", "anchor")))


def test_mdpo_weighs_its_terms_and_is_dpo_without_the_added_two(steps):
    _, second = steps("llava", LORA, "method=mdpo", "loss={media_weight: 2, anchor_weight: 0.5}").metrics
    close(second["loss"], second["loss/preference"] + 2 * second["loss/media"] + 0.5 * second["loss/anchor"], 1e-6)
    without = steps("llava", *SGD, "method=mdpo", "loss={media_weight: 0, anchor_weight: 0}")
    close(without.weights, steps("llava", *SGD).weights, 1e-6)


@pytest.mark.parametrize("family", ["llava", "qwen2_audio"])
def test_mdpo_scores_the_users_own_corruption(steps, tiny, family):
    ((column, files),) = support.media(family, 50).items()
    row = pairs(family, 1)[0]
    (metrics,) = steps(family, "method=mdpo", rows=[row | {f"corrupted_{column}": files}]).metrics
    close(
        metrics["logps/corrupted"],
        summed_logprobs(tiny(family), forks_of(tiny(family), [row | {column: files}]))[0, 0].item(),
    )


def test_mdpo_can_take_another_rows_picture_from_outside_the_batch(train, tiny):
    first, second = ([support.picture(seed, (20, 20))] for seed in (1, 2))
    rows = [row | {"images": images} for row, images in zip(pairs(count=3), (first, first, second), strict=True)]
    settings = ["method=mdpo", "corruption.image=other", "data.shuffle=false", "train.batch_size=2", "train.steps=1"]
    (metrics,) = train("llava", *settings, rows=rows).metrics
    swapped = forks_of(tiny("llava"), [row | {"images": second} for row in rows[:2]])
    close(metrics["logps/corrupted"], summed_logprobs(tiny("llava"), swapped)[:, 0].mean().item())
    with pytest.raises(InputError, match="no other row of its data has another image"):
        train("llava", *settings, rows=rows[:2])


@pytest.mark.parametrize("family", ["llama", *MEDIA_FAMILIES])
def test_sft_loss_is_the_mean_over_answer_tokens(steps, tiny, family):
    forks = forks_of(tiny(family), rows := pairs(family, 4))
    expected = -summed_logprobs(tiny(family), forks)[:, 0].sum() / sum(len(fork.answers[0]) for fork in forks)
    close(steps(family, "method=sft", rows=rows).metrics[0]["loss"], expected.item())


@pytest.mark.parametrize(
    "method",
    [
        *(
            [f"loss.name={name}", "loss.sft_weight=0.3"]
            for name in BUILT_IN_LOSSES
            if name not in ("mdpo", "modpo", "kto")
        ),
        *(["method=sft"], ["method=reward"], ["method=mdpo"], MODPO, support.PPO, support.GRPO),
    ],
    ids=lambda method: method[0],
)
def test_micro_batch_size_and_layout_do_not_change_the_result(steps, method):
    family = "llava" if method == ["method=mdpo"] else "llama"
    cuts = [["train.micro_batch_tokens=1"], ["train.micro_batch_tokens=75"], ["train.layout=padded"]]
    settings = [
        *method,
        *SGD,
        "train.learning_rate=1e-3",
        "train.max_grad_norm=5",
        "train.batch_size=8",
        "train.steps=2",
    ]
    alone, *others = (steps(family, *settings, *cut) for cut in cuts)
    assert alone.metrics[1]["grad_norm"] > 0
    for other in others:
        close(other.weights, alone.weights, 1e-6)
        close(*([[metrics[key] for key in ("loss", "grad_norm")] for metrics in run.metrics] for run in (alone, other)))


@pytest.mark.parametrize("method", [["method=sft"], ["method=dpo"], ["method=mdpo"], ["method=reward"], MODPO], ids=str)
@pytest.mark.parametrize("family", ["llava", "qwen2_audio"])
def test_other_media_give_another_gradient(steps, family, method):
    one, other = (steps(family, *method, rows=[pairs(count=1)[0] | support.media(family, seed)]) for seed in (0, 84))
    assert one.metrics[0]["grad_norm"] != pytest.approx(other.metrics[0]["grad_norm"], rel=1e-3)


def test_media_reliance_is_the_gap_to_the_other_rows_media(train, tiny):
    rows = held_out("llava")[::3]
    own = forks_of(tiny("llava"), rows)
    swapped = [dataclasses.replace(fork, media=other.media) for fork, other in zip(own, own[::-1], strict=True)]
    run = train("llava", eval_data=rows)
    for folder, when in ((tiny("llava"), "eval_before"), (run.final, "eval_after")):
        gap = (summed_logprobs(folder, own) - summed_logprobs(folder, swapped))[:, 0].mean()
        close(run.summary[when]["eval/media_reliance"], gap.item())


@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("part", ["projector", "encoder"])
@pytest.mark.parametrize("family", ["llava", "idefics2", "qwen2_audio"])
def test_final_holds_a_trained_projector_or_encoder(train, tiny, family, part, lora):
    rows = held_out(family)
    run = train(
        family,
        f"model.train_{part}=true",
        LORA if lora else "model.train_language_model=false",
        "train.steps=2",
        rows=pairs(family, 4),
        eval_data=rows,
    )
    start, tuned = (plain_model(folder) for folder in (tiny(family), run.final))
    before, after = (summed_logprobs(folder, forks_of(run.final, rows)) for folder in (tiny(family), run.final))
    close(run.summary["eval_after"]["eval/rewards/chosen"], 0.1 * (after - before)[:, 0].mean().item())
    tuned = tuned.merge_and_unload() if lora else tuned
    for name, find in (("projector", families.projectors), ("encoder", families.towers)):
        old, new = (
            torch.nn.utils.parameters_to_vector(torch.nn.ModuleList(find(model)).parameters())
            for model in (start, tuned)
        )
        assert torch.equal(old, new) == (name != part)


def test_a_checkpoint_without_a_template_can_be_given_one(train):
    template = (
        "{% for m in messages %}{{ m.role }}: {% for p in m.content %}{{ p.text or '<image>' }}{% endfor %}{% endfor %}"
    )
    support.write_text("chat.jinja", template + "{{ 'assistant: ' if add_generation_prompt }}")
    run = train(
        "paligemma", "model.chat_template=chat.jinja", rows=[row | {"system": "Hi"} for row in pairs("paligemma")]
    )
    renderer = support.renderer_for(run.final)
    assert "user: Say 1!assistant: " in renderer.text(forks_of(run.final, pairs(count=2))[1].prompt)


def test_a_mixture_of_experts_adds_its_router_loss(steps):
    first = steps("mixtral", LORA).metrics[0]
    assert first["router_loss"] > 0.1 and first["loss"] == pytest.approx(LN2 + first["router_loss"], abs=1e-5)


def test_modpo_with_a_single_weight_is_dpo_exactly(steps):
    close(steps("llama", "method=modpo", "loss.weights=[1]").weights, steps("llama").weights, 0)


@pytest.mark.parametrize(("loss_type", "expected"), [("sigmoid", math.log(1 + math.exp(0.4))), ("hinge", 1.4)])
def test_three_objectives_by_hand(steps, loss_type, expected):
    """Margins are (-4, 2 × 3) and (-2, 2 × 1), so Rc - Rr = -(0.3 × -2 + 0.2 × 4) / 0.5 = -0.4."""
    row = {"prompt": "?", "chosen": "abc", "rejected": "a", "safe_c": 3, "safe_r": 1}
    rewards = "rewards=[{type: length}, {type: column, chosen: safe_c, rejected: safe_r, scale: 2}]"
    run = steps(
        "llama", "method=modpo", rewards, f"loss={{weights: [0.5, 0.3, 0.2], loss_type: {loss_type}}}", rows=[row]
    )
    assert run.metrics[0]["loss"] == pytest.approx(expected)


@pytest.mark.parametrize("family", ["llama", "llava", "qwen2_audio"])
def test_a_reward_model_learns_and_scores_as_a_plain_pass_does(train, family):
    rows = held_out(family)
    run = train(family, "method=reward", LORA, "train.epochs=4", eval_data=rows)
    assert run.metrics[0]["loss"] == pytest.approx(LN2) and run.summary["eval_after"]["eval/rewards/accuracies"] == 1
    model, head = plain_model(run.final), load_file(Path(run.final, "reward_head.safetensors"))["weight"][0]
    passes = [support.plain_pass(model, f, f.answers[0], output_hidden_states=True) for f in forks_of(run.final, rows)]
    expected = torch.stack([output.hidden_states[-1][0, -1] @ head for output in passes]).mean()
    close(run.summary["eval_after"]["eval/rewards/chosen"], expected.item())


def test_a_users_loss_gets_its_keywords(steps):
    support.write_text(
        "my_losses.py",
        "import losses\n@losses.register('shifted')\n"
        "def any_name(policy_chosen, policy_rejected, ref_chosen, ref_rejected, *, shift=0.0):\n"
        "    out = losses.dpo(policy_chosen, policy_rejected, ref_chosen, ref_rejected)\n"
        "    return out._replace(losses=out.losses + shift)\n",
    )
    assert steps("llama", "loss={name: my_losses.py:shifted, shift: 2}").metrics[0]["loss"] == pytest.approx(2 + LN2)


def test_bfloat16_keeps_updates_that_it_could_not_hold(train, tiny):
    run = train("llama", "model.dtype=bfloat16", "train.learning_rate=1e-6", "train.steps=1")
    assert run.metrics[0]["loss"] == pytest.approx(LN2, abs=1e-6)
    moved = plain_model(run.final).model.norm.weight - plain_model(tiny("llama")).model.norm.weight
    assert (moved != 0).all() and moved.abs().max() < 2e-6


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [1, 2, 2, 2, 2]), ("linear", [1, 2, 2, 4 / 3, 2 / 3]), ("cosine", [1, 2, 2, 1.5, 0.5])],
)
def test_schedules(train, schedule, rates):
    run = train("llama", f"train={{schedule: {schedule}, warmup_steps: 0.4, steps: 5, learning_rate: 2e-3}}")
    assert [metrics["learning_rate"] * 1e3 for metrics in run.metrics] == pytest.approx(rates)


def test_clipping_bounds_the_update(train, tiny):
    run = train("llama", *SGD, "train.max_grad_norm=0.01", "train.learning_rate=1", "train.steps=1")
    old, new = (
        torch.nn.utils.parameters_to_vector(plain_model(folder).parameters()) for folder in (tiny("llama"), run.final)
    )
    assert run.metrics[0]["grad_norm"] > 0.1 and (new - old).norm().item() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("settings", [(), (LORA, "train.gradient_checkpointing=true")], ids=str)
def test_compiled_blocks_train_the_same_weights_and_later_steps_reuse_their_graphs(configure, monkeypatch, settings):
    graphs = []

    def backend(graph, inputs, options):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)  # all but the writing of kernels

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    file, settings = configure("deep", support.pairs(count=16)), [*settings, *SGD]
    counts = []
    compiled = load_config(file, [*settings, "train.compile=true", "output_dir=compiled"])
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        forktune.run(compiled, on_step=lambda step, metrics: counts.append(len(graphs)))
    forktune.run(load_config(file, [*settings, "output_dir=plain"]))
    close(support.Run("compiled").weights, support.Run("plain").weights, 1e-5)
    assert counts[0] > 0 and counts == [counts[0]] * 4
