import json
from pathlib import Path

import pytest
import torch

from forktune import losses
from forktune.engine.config.schema import Ppo
from forktune.engine.methods.controllers import KlController, RunningMoments, adjusted_scores
from forktune.losses.ppo import clipped_surrogate

CASES = json.loads((Path(__file__).parent / "reference" / "ppo.json").read_text())["cases"]


def cases(function, without=""):
    chosen = [case for case in CASES if case["params"]["function"] == function and case["name"] != without]
    values = [pytest.param(case["params"], case["inputs"], case["expected"], id=case["name"]) for case in chosen]
    assert values
    return pytest.mark.parametrize(("params", "inputs", "expected"), values)


def tensors(inputs):
    return {k: torch.tensor(v, dtype=torch.bool if k == "mask" else torch.float64) for k, v in inputs.items()}


def close(found, expected, mask=...):
    found, expected = (torch.as_tensor(value, dtype=torch.float64)[mask] for value in (found, expected))
    torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-9)


@cases("kl_penalty")
def test_kl_penalty(params, inputs, expected):
    close(losses.kl_penalty(**tensors(inputs), estimator=params["kl_penalty"]), expected["kl"])


@cases("compute_rewards")
def test_shaped_rewards(params, inputs, expected):
    x = tensors(inputs)
    penalties = losses.kl_penalty(x["logprobs"], x["ref_logprobs"], estimator=params["kl_penalty"])
    close(
        losses.shaped_rewards(x["scores"], penalties, x["mask"], kl_coef=params["kl_coef"]),
        expected["rewards"],
        x["mask"],
    )


@cases("compute_advantages", without="compute_advantages/whiten_right_padded")  # a bug in the original
def test_advantages(params, inputs, expected):
    x = tensors(inputs)
    rewards = losses.whiten(x["rewards"], x["mask"], shift_mean=False) if params["whiten_rewards"] else x["rewards"]
    advantages, returns = losses.gae(rewards, x["values"], x["mask"], gamma=params["gamma"], lam=params["lam"])
    close(losses.whiten(advantages, x["mask"]), expected["advantages"], x["mask"])
    close(returns, expected["returns"], x["mask"])


def test_padding_does_not_leak_into_whitened_advantages():
    def advantages(width):
        rewards, mask = torch.tensor([[1.0, 4, 2, 9, 9]])[:, :width], (torch.arange(width) < 3)[None]
        return losses.gae(losses.whiten(rewards, mask, shift_mean=False), rewards / 2, mask)[0][0, :3]

    close(advantages(5), advantages(3))


@cases("masked_whiten")
def test_whiten(params, inputs, expected):
    x = tensors(inputs)
    close(losses.whiten(**x, shift_mean=params["shift_mean"]), expected["whitened"], x["mask"])


@cases("loss")
def test_clipped_losses(params, inputs, expected):
    x = tensors(inputs)
    logprobs, values, mask = x["logprobs"].requires_grad_(), x["new_values"].requires_grad_(), x["mask"]
    clip = params["cliprange"]
    policy, clipped = clipped_surrogate((logprobs - x["old_logprobs"]).exp(), x["advantages"], clip, clip)
    value = losses.clipped_value_loss(values, x["old_values"], x["returns"], clip=params["cliprange_value"])
    close(clipped[mask].double().mean(), expected["stats"]["policy/clipfrac"])
    # The original zeroes the loss past its ratio threshold. Here the engine skips the update instead.
    kept = float((logprobs - x["old_logprobs"]).exp()[mask].mean() <= params["ratio_threshold"])
    loss = kept * (policy + params["vf_coef"] * value)[mask].mean()
    loss.backward()
    close(kept * policy[mask].mean(), expected["policy_loss"])
    close(loss, expected["loss"])
    close(logprobs.grad, expected["grad_logprobs"])
    close(values.grad, expected["grad_new_values"])


@cases("score_scaling")
def test_running_score_moments(params, inputs, expected):
    moments = RunningMoments()
    settings = Ppo(
        scale_scores=params["use_score_scaling"],
        center_scores=params["use_score_norm"],
        clip_scores=params["score_clip"],
    )
    for step, batch in enumerate(inputs["score_batches"]):
        scores = torch.tensor(batch, dtype=torch.float64)
        close(adjusted_scores(scores, scores.isfinite(), moments, settings), expected["scores"][step])
        close([moments.mean, moments.std], [expected["running_mean"][step], expected["running_std"][step]])


@cases("adaptive_kl")
def test_adaptive_kl(params, inputs, expected):
    adaptive = KlController(params["init_kl_coef"], params["target"], params["horizon"])
    fixed = KlController(params["init_kl_coef"], None, params["horizon"])
    for kl, responses, coef in zip(inputs["observed_kl"], inputs["n_steps"], expected["kl_coef"], strict=True):
        adaptive.update(kl, responses)
        fixed.update(kl, responses)
        close([adaptive.coef, fixed.coef], [coef, params["init_kl_coef"]])


def test_group_advantages_are_standard_scores_and_zero_for_a_tie():
    found = losses.group_advantages(torch.tensor([[1.0, 2, 3], [0.1, 0.1, 0.1]]))
    torch.testing.assert_close(found, torch.tensor([[-1.0, 0, 1], [0, 0, 0]]))
