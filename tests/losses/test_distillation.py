"""The divergences against TRL 1.20's `GKDTrainer.generalized_jsd_loss`, and against hand arithmetic."""

import json
import math
from pathlib import Path

import pytest
import torch

from forktune import losses

REFERENCE = json.loads((Path(__file__).parent / "reference/distillation.json").read_text())


def by_trls_beta(beta):
    return {0: losses.forward_kl, 1: losses.reverse_kl}.get(beta, lambda *logits: losses.jsd(*logits, beta=beta))


@pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda case: str(case["beta"]))
def test_values_and_gradients_are_trls(case):
    student, teacher = (torch.tensor(REFERENCE[name], dtype=torch.float64, requires_grad=True) for name in "pq")
    found = by_trls_beta(case["beta"])(student, teacher).losses
    found.sum().backward()
    torch.testing.assert_close(found, torch.tensor(case["losses"], dtype=torch.float64))
    torch.testing.assert_close(student.grad, torch.tensor(case["gradient"], dtype=torch.float64))
    assert teacher.grad is None


@pytest.mark.parametrize(("beta", "expected"), [(0, 0.376584), (0.1, 0.034316), (0.5, 0.103295), (1, 0.515682)])
def test_a_token_that_neither_model_may_write_changes_nothing(beta, expected):
    student = torch.tensor([[[0.5, 0.3, 0.2, 0.0]]]).log().requires_grad_()
    found = by_trls_beta(beta)(student, torch.tensor([[[0.1, 0.6, 0.3, 0.0]]]).log()).losses
    found.sum().backward()
    assert found.item() == pytest.approx(expected, abs=1e-6)
    assert student.grad.isfinite().all() and student.grad[0, 0, 3] == 0
    if beta == 1:
        assert student.grad[0, 0, 0].item() == pytest.approx(0.5 * (math.log(5) - expected), abs=1e-6)


def test_bfloat16_logits_are_summed_in_float32():
    student, teacher = torch.randn(2, 1, 3, 50_000, generator=torch.Generator().manual_seed(0)).bfloat16()
    exact = losses.reverse_kl(student.double(), teacher.double()).losses
    torch.testing.assert_close(losses.reverse_kl(student, teacher).losses, exact.float(), atol=1e-4, rtol=0)


def test_other_shapes_and_the_ends_of_beta_are_refused():
    logits = torch.zeros(1, 2, 3)
    with pytest.raises(ValueError, match=r"teacher_logits is \[1, 1, 3\]"):
        losses.forward_kl(logits, logits[:, :1])
    with pytest.raises(ValueError, match="use forward_kl and reverse_kl"):
        losses.jsd(logits, logits, beta=1)
