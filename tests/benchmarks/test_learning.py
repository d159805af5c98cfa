"""The experiments' generated data and their statistics. The experiments themselves need real models."""

import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageChops

from benchmarks.learning import clip_descriptions, commands, menus, spread
from benchmarks.learning.scenes import OPENINGS, SHAPES, Scenes, named_in
from forktune import losses

pytestmark = pytest.mark.slow


def test_a_rejected_description_replaces_one_shape_and_its_wording_often_gives_it_away():
    rows = Scenes(Path("scenes"), seed=0).pairs(200, "pairs", given_away=0.75)
    for row in rows:
        present, rejected = set(row["shapes"]), named_in(row["rejected"])
        assert named_in(row["chosen"]) == present and len(rejected - present) == len(present - rejected) == 1
        changed = ImageChops.difference(*(Image.open(f"scenes/{row[key][0]}") for key in ("images", "replaced")))
        left, top, right, bottom = changed.getbbox()
        assert max(right - left, bottom - top) <= 128  # within one cell
    told = [row["chosen"].startswith(OPENINGS[0]) and row["rejected"].startswith(OPENINGS[1]) for row in rows]
    assert np.mean(told) == pytest.approx(0.75, abs=0.07)


def test_partners_come_together_only_in_the_starting_models_scenes():
    def has_partners(row):
        return any({*SHAPES[first : first + 2]} <= {*row["shapes"]} for first in range(0, 8, 2))

    scenes = Scenes(Path("scenes"), seed=0)
    assert all(map(has_partners, scenes.with_partners(50)))
    by_chance = (1 / 7 + 3 / 7) / 2  # of two shapes among eight, and of three
    assert np.mean([*map(has_partners, scenes.pairs(200, "test", 0))]) == pytest.approx(by_chance, abs=0.07)


def test_a_menu_is_worth_its_dishes_and_comparisons_follow_bradley_terry():
    assert menus.taste([" cake, cake, toast.", " cake, toast", " cake, bricks, gum."]) == [7.2, 0, 3]
    rng, pair = random.Random(0), [" soup, gum, kale.", " toast, gum, kale."]
    wins = [menus.comparison(pair, menus.health, rng)["chosen"] == pair[0] for _ in range(4000)]
    assert np.mean(wins) == pytest.approx(1 / (1 + math.exp(-0.9)), abs=0.02)


def test_the_best_policy_goes_from_the_uniform_to_the_best_menu():
    assert menus.best_policy(1, beta=1e6) == pytest.approx({"taste": 4.225, "health": 4.225, "kl": 0}, abs=1e-4)
    best = {"taste": 3 * 3, "health": 0, "kl": 3 * math.log(12)}
    assert menus.best_policy(1, beta=0.005) == pytest.approx(best, abs=1e-4)


@pytest.mark.parametrize("weight", [0.1, 0.5, 0.9])
def test_with_exact_labels_and_margins_modpo_ends_at_the_best_policy(weight):
    """The courses are independent, so one course's table of logits stands for the policy."""
    taste, health = torch.tensor(list(menus._DISHES.values()), dtype=torch.float64).T
    chosen, rejected = torch.cartesian_prod(torch.arange(12), torch.arange(12)).T
    logits = torch.zeros(12, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([logits], max_iter=200, tolerance_change=0, line_search_fn="strong_wolfe")

    def expected_loss():
        optimizer.zero_grad()
        uniform = torch.zeros_like(logits[chosen])
        margins = health[chosen, None], health[rejected, None]
        result = losses.modpo(
            logits[chosen], logits[rejected], uniform, uniform, *margins, [weight, 1 - weight], beta=0.5
        )
        loss = result.losses @ (taste[chosen] - taste[rejected]).sigmoid()
        loss.backward()
        return loss

    optimizer.step(expected_loss)
    shares, best = logits.detach().softmax(0), menus.best_policy(weight, beta=0.5)
    assert (3 * shares @ taste, 3 * shares @ health) == pytest.approx((best["taste"], best["health"]), abs=1e-3)


def test_an_interval_counts_the_seeds_as_well_as_the_rows():
    by_seed = np.array([[3.0], [15], [23]])
    assert spread.with_interval(by_seed + np.zeros(100))["interval"] == pytest.approx([-11.34, 38.67], abs=0.01)
    draws = np.random.default_rng(0).normal
    trials = [draws(size=(3, 1)) / 10 + draws(size=(1, 100)) + draws(size=(3, 100)) for _ in range(1000)]
    false_alarms = [spread.paired_difference(one, np.zeros((1, 100)))["is clear"] for one in trials]
    assert 0 < np.mean(false_alarms) < 0.05
    assert spread.paired_difference(trials[0] + 2, np.zeros((1, 100)))["is clear"]


def test_classes_are_told_by_their_mean_description():
    pictures = torch.tensor([[[1.0, 0], [0, 1]], [[0, 1], [0.1, 0.9]]])
    texts = torch.tensor([[[1.0, 0], [0.6, 0.8]], [[0, 1], [0, 1]]])
    assert clip_descriptions._is_classified_rightly(pictures, texts).tolist() == [1, 0, 1, 1]


def test_the_lowest_rate_that_ties_with_the_best_is_chosen():
    noise = np.tile([1.0, -1], 50)  # a standard error of 0.1
    assert spread.lowest_among_best({1e-4: 6.9 + noise, 3e-4: 6.97 - noise / 100, 1e-3: np.full(100, 7.0)}) == 1e-4
    assert spread.lowest_among_best({1e-4: 6.7 + noise, 3e-4: 6.9 - noise, 1e-3: np.full(100, 7.0)}) == 3e-4
    assert spread.lowest_among_best({1e-4: 6.7 + noise, 1e-3: np.full(100, 7.0)}) == 1e-3


def test_an_experiment_does_not_reuse_the_files_of_another_design():
    assert commands.write_rows(Path("rows.jsonl"), [{"a": 1}]) == commands.write_rows(Path("rows.jsonl"), [{"a": 1}])
    with pytest.raises(RuntimeError, match="another design"):
        commands.write_rows(Path("rows.jsonl"), [{"a": 2}])
