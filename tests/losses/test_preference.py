import inspect
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from forktune import losses

REFERENCE = Path(__file__).parent / "reference"
CASES = [
    pytest.param(file, case, id=f"{file}/{case['name']}")
    for file in ("dpo", "mdpo", "modpo")
    for case in json.loads((REFERENCE / f"{file}.json").read_text())["cases"]
]
BUILT_IN = [name for name in losses.names() if name in losses.__all__]


@pytest.mark.filterwarnings("ignore:exo_pair")
@pytest.mark.parametrize(("file", "case"), CASES)
def test_values_and_gradients_match_the_original_code(file, case):
    params = {key: value for key, value in case["params"].items() if key != "quirk"}
    function = losses.get(params.pop("loss_type").replace("sigmoid", "dpo") if file == "dpo" else file)
    declared = inspect.signature(function).parameters
    assert not any(params[key] for key in params.keys() - declared), "a keyword in use must be declared"
    inputs = {
        name: torch.tensor(value, dtype=torch.float64, requires_grad=True) for name, value in case["inputs"].items()
    }

    result = function(**{name: value for name, value in (inputs | params).items() if name in declared})
    result.losses.mean().backward()

    found = result._asdict() | {"loss": result.losses.mean()} | {f"grad_{name}": x.grad for name, x in inputs.items()}
    for name, expected in case["expected"].items():
        if not name.startswith("mean_"):  # statistics that the original logs, and that are no part of the result
            torch.testing.assert_close(found[name], torch.tensor(expected, dtype=torch.float64), rtol=1e-7, atol=1e-9)
    assert not result.chosen_rewards.requires_grad and not result.rejected_rewards.requires_grad


def arguments(name, **changes):
    """Three pairs, with gaps of +1000, -1000 and 0."""
    chosen, rejected = torch.tensor([-1.0, -1001, 0]), torch.tensor([-1001.0, -1, 0])
    everything = {
        "policy_chosen": chosen.requires_grad_(),
        "policy_rejected": rejected.requires_grad_(),
        "policy_corrupted": rejected,
        **dict.fromkeys(("ref_chosen", "ref_rejected", "ref_corrupted"), torch.full((3,), -1.0)),
        **dict.fromkeys(("chosen_lengths", "rejected_lengths"), torch.ones(3)),
        **dict.fromkeys(("margin_chosen", "margin_rejected"), torch.zeros(3, 1)),
        "weights": [0.5, 0.5],
    }
    declared = inspect.signature(losses.get(name)).parameters
    return {key: value for key, value in everything.items() if key in declared} | changes


@pytest.mark.parametrize("beta", [0.1, 1.0])
@pytest.mark.parametrize("name", BUILT_IN)
def test_float32_stays_finite_at_gaps_of_a_thousand(name, beta):
    given = arguments(name, beta=beta)
    result = losses.get(name)(**given)
    result.losses.sum().backward()
    assert torch.cat([*result, given["policy_chosen"].grad, given["policy_rejected"].grad]).isfinite().all()


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_loss_refuses_beta_zero_and_mismatched_shapes(name):
    with pytest.raises(ValueError, match="beta must be a number greater than 0"):
        losses.get(name)(**arguments(name, beta=0))
    with pytest.raises(ValueError, match=r"policy_rejected is \[3, 1\]"):
        losses.get(name)(**arguments(name, policy_rejected=torch.zeros(3, 1)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights": [0, 1]}, r"weights\[0\] greater than 0"),
        ({"weights": [1, 1, 1]}, r"must have shape \[3, 2\]"),
        ({"loss_type": "ipo"}, "'sigmoid' or 'hinge'"),
    ],
)
def test_modpo_refuses_bad_keywords(changes, message):
    with pytest.raises(ValueError, match=message):
        losses.modpo(**arguments("modpo", **changes))


def test_the_registry_suggests_a_name_and_protects_its_own():
    with pytest.raises(ValueError, match="Did you mean 'hinge'"):
        losses.get("hing")
    with pytest.raises(ValueError, match="already comes from"):
        losses.register("dpo")(lambda: None)


def test_importing_losses_loads_nothing_that_torch_does_not():
    code = "import sys, torch; old = set(sys.modules); import losses; print(*(set(sys.modules) - old))"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {name.partition(".")[0] for name in loaded} - set(sys.stdlib_module_names) == {"forktune", "losses"}
