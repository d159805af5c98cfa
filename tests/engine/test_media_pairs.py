"""Pairs that differ in their media, against losses worked out from plain passes; and the media's own rates."""

import math

import numpy as np
import pytest
from torch.nn.functional import logsigmoid

from forktune.data.errors import InputError
from tests import support
from tests.support import SGD, bot, close, plain_model, user

RATE = 0.01  # the tests' own


def rows_of(family):
    ((column, files),) = support.media(family, 0, 1, 2, 3).items()
    marker = f"<{column[:-1]}>"
    return [
        {"messages": [user(f"{marker}What?"), bot(answer)], column: [own], f"rejected_{column}": [other]}
        for answer, own, other in (("A cat.", *files[:2]), ("Dogs", *files[2:]))
    ]


def plain_weights(folder, rows, loss_of):
    """Take a step of SGD on the mean loss of each row's chosen and rejected log-ratios."""
    model, renderer = plain_model(folder), support.renderer_for(folder)
    (column,) = {"images", "audios"} & rows[0].keys()

    def log_ratio(row, media, answer):
        given = {"messages": [row["messages"][0], bot(answer)], column: row[media]}
        (fork,) = renderer.forks(support.prepared(renderer, [given], "completion")[0])
        logprob = support.plain_logprobs(model, fork, fork.answers[0]).sum()
        return 0.1 * (logprob - logprob.detach())

    for row in rows:
        answer = row["messages"][1]["content"]
        rejected = log_ratio(row, f"rejected_{column}", row.get("rejected_response", answer))
        (loss_of(log_ratio(row, column, answer), rejected) / len(rows)).backward()
    return {f"model.{name}": one - RATE * one.grad for name, one in model.named_parameters() if one.grad is not None}


def dpo(chosen, rejected):
    return -logsigmoid(chosen - rejected)


@pytest.mark.parametrize(
    ("family", "method", "more", "loss_of"),
    [
        ("llava", "dpo", {}, dpo),  # whose two images have the very same tokens
        ("qwen2_audio", "dpo", {}, dpo),
        ("llava", "dpo", {"rejected_response": "A cup."}, dpo),
        ("llava", "mdpo", {}, lambda chosen, other: 3 * dpo(chosen, other) - logsigmoid(chosen)),
    ],
)
def test_a_step_is_that_of_plain_passes(steps, tiny, family, method, more, loss_of):
    rows = [row | more for row in rows_of(family)]
    settings = (f"method={method}", *SGD, *(["loss.media_weight=3"] if method == "mdpo" else []))
    run = steps(family, *settings, "train.steps=1", rows=rows)
    expected = plain_weights(tiny(family), rows, loss_of)
    close(run.weights, {name: expected[name].detach() for name in run.weights}, 1e-6)
    assert run.metrics[0]["grad_norm"] > 0.01

    later = steps(family, *settings, "train.steps=2", rows=rows).metrics[1]
    assert later["rewards/margins"] > 0 and later["rewards/accuracies"] > 0
    if method == "mdpo":
        assert later["loss/preference"] == pytest.approx(math.log(2))


def test_corrupted_images_make_a_dpo_pair_only_of_equal_answers(steps):
    own, other = support.picture(0), support.picture(1)
    pair = {"prompt": "?", "chosen": "a", "rejected": "b", "images": [own]}
    assert (
        steps("llava", rows=[pair | {"corrupted_images": ["gone.png"]}]).metrics == steps("llava", rows=[pair]).metrics
    )
    equal = pair | {"rejected": "a"}
    assert steps("llava", rows=[equal | {"corrupted_images": [other]}]).metrics[0]["grad_norm"] > 0
    with pytest.raises(InputError, match="the answers are equal"):
        steps("llava", rows=[equal | {"rejected_images": [own]}])
    with pytest.raises(InputError, match="Use method dpo, mdpo or reward"):
        steps("llava", *support.MODPO, rows=[pair | {"rejected_images": [other]}])
    with pytest.raises(InputError, match="Use method dpo, mdpo or reward"):
        steps("llava", "method=kto", rows=[pair | {"rejected_images": [other]}])


@pytest.mark.parametrize("model", ["model.train_encoder=true", "model.lora={r: 4, encoder: true}"])
def test_the_projector_and_the_encoder_move_at_their_own_rates(steps, model):
    def weights(*rates):
        settings = ("method=sft", model, "model.train_projector=true", "train.steps=1", *SGD)
        return steps("llava", *settings, *rates).weights

    start, usual = weights("train.learning_rate=0"), weights()
    own = weights("train.projector_learning_rate=0.05", "train.encoder_learning_rate=0.001")
    for name in start:
        factor = 5 if "projector" in name else 0.1 if "vision_tower" in name else 1
        close(own[name] - start[name], factor * (usual[name] - start[name]), 1e-6)
    for part in ("projector", "vision_tower"):
        assert max((usual[name] - start[name]).abs().max() for name in start if part in name) > 1e-4


@pytest.mark.parametrize("part", ["projector", "encoder"])
def test_a_rate_for_frozen_weights_is_refused(train, part):
    with pytest.raises(InputError, match=f"the {part} is frozen. Set model.train_{part}=true"):
        train("llava", f"train.{part}_learning_rate=1e-4")


def test_pairs_that_mirror_each_other_are_held_out_together_whatever_else_their_rows_have(tiny):
    images = [support.picture(seed) for seed in range(24)]
    rows = [
        {"id": number, "prompt": "?", "completion": "a", "image": image, "rejected_images": [images[number ^ 1]]}
        for number, image in enumerate(images)
    ]
    found = support.prepared(support.renderer_for(tiny("llava")), rows, takes_media_pairs=True)
    _, held_out = found.split(0.4, 0, np.zeros(0))
    numbers = {row.index for row in held_out}
    assert len(numbers) > 2 and numbers == {number ^ 1 for number in numbers}
