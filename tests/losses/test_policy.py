import json
import math
from pathlib import Path

import pytest
import torch

from forktune import losses

CASES = json.loads((Path(__file__).parent / "reference/policy.json").read_text())["cases"]
NAMES = pytest.mark.parametrize("name", ["cispo", "clipped", "gspo"])


def tensors(case):
    inputs = {name: torch.tensor(value, dtype=torch.float64) for name, value in case["inputs"].items()}
    inputs["logprobs"].requires_grad_()
    return inputs


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_values_and_gradients_match_trls(case):
    inputs, params = tensors(case), case["params"]
    mask = inputs["mask"]
    per_token = losses.get(params["loss"])(**inputs, **{key: params[key] for key in params if "clip" in key}).losses
    loss = {
        "tokens": per_token.sum() / mask.sum(),
        "responses": (per_token.sum(1) / mask.sum(1)).mean(),
        "constant": per_token.sum() / len(mask) / params.get("max_new_tokens", 1),
    }[params["average"]]
    loss.backward()
    assert loss.item() == pytest.approx(case["expected"]["loss"], rel=1e-9)
    expected = torch.tensor(case["expected"]["grad_logprobs"], dtype=torch.float64)
    torch.testing.assert_close(inputs["logprobs"].grad, expected, rtol=1e-7, atol=1e-12)


@NAMES
@pytest.mark.parametrize("padding", [math.nan, -math.inf, 1000])
def test_nothing_off_the_mask_reaches_a_loss_or_a_gradient(name, padding):
    clean = tensors(CASES[0])
    clean["mask"][0] = 0  # a response without tokens
    off = clean["mask"] == 0
    dirty = clean | {
        "logprobs": clean["logprobs"].detach().masked_fill(off, padding).requires_grad_(),
        "advantages": clean["advantages"][:, None].masked_fill(off, padding),
    }
    expected, found = losses.get(name)(**clean), losses.get(name)(**dirty)
    (expected.losses.sum() + found.losses.sum()).backward()
    assert torch.equal(found.losses, expected.losses) and torch.equal(dirty["logprobs"].grad, clean["logprobs"].grad)
    assert not found.losses[off].any() and not found.is_clipped[off].any() and not dirty["logprobs"].grad[off].any()


def test_clips_by_hand():
    inputs = torch.tensor([[0.5, 1.25, 2.0]]).log(), torch.zeros(1, 3), torch.tensor([[-1.0, 1, 1]]), torch.ones(1, 3)
    assert losses.clipped(*inputs).losses[0].tolist() == pytest.approx([0.8, -1.2, -1.2])
    higher = losses.clipped(*inputs, clip_high=0.28)
    assert higher.losses[0].tolist() == pytest.approx([0.8, -1.25, -1.28])
    assert higher.is_clipped.tolist() == [[True, False, True]]
    assert losses.cispo(*inputs, clip_high=0.5).is_clipped.tolist() == [[False, False, True]]


@NAMES
def test_bad_arguments(name):
    ones = torch.ones(2, 3)
    with pytest.raises(ValueError, match="same shape"):
        losses.get(name)(ones, ones, ones[0], ones)
    with pytest.raises(ValueError, match=r"\[B, T\]"):
        losses.get(name)(*[ones[0]] * 4)
    with pytest.raises(ValueError, match="clip_high must be at least 0"):
        losses.get(name)(*[ones] * 4, clip_high=-1)


def test_the_three_advantages_by_hand():
    scores = torch.tensor([[1.0, 2, 6], [0.1, 0.1, 0.1]])
    expected = {"centered": [-2, -1, 3], "standardized": [-2 / 7**0.5, -1 / 7**0.5, 3 / 7**0.5]}
    for estimator, first in (expected | {"leave_one_out": [1 - 4, 2 - 3.5, 6 - 1.5]}).items():
        found = losses.group_advantages(scores, estimator=estimator).tolist()
        assert found[0] == pytest.approx(first, abs=1e-5) and found[1] == [0, 0, 0]


def test_a_name_belongs_to_one_loss_whatever_its_kind():
    assert losses.names(kind="policy")[:3] == ["cispo", "clipped", "gspo"]
    with pytest.raises(ValueError, match="rename yours"):
        losses.register("clipped")(lambda policy_chosen: None)


@NAMES
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_ratio_too_large_for_its_type_leaves_the_loss_and_the_gradient_finite(name, dtype):
    logprobs = torch.full((3, 1), -1.0, dtype=dtype, requires_grad=True)
    old_logprobs, advantages = torch.full((3, 1), -101.0, dtype=dtype), torch.tensor([1.0, 0, -1], dtype=dtype)
    found = losses.get(name)(logprobs, old_logprobs, advantages, torch.ones(3, 1), clip_high=1).losses
    found.sum().backward()
    # The ratio is capped at 2. Only CISPO keeps a gradient there, of −A × the cap.
    loss, gradient = (2, -2) if name == "cispo" else (-2, 0)
    assert found[:2, 0].tolist() == [loss, 0] and logprobs.grad[:2, 0].tolist() == [gradient, 0]
    assert found.isfinite().all() and logprobs.grad.isfinite().all()
