"""Generated data for `modpo-against-ppo`: menus of three dishes, whose taste and health are known.

No run ever calls `taste` or `health` in training. Runs see only noisy comparisons, as they would see people's.
"""

import itertools
import math
import random
import re
from collections.abc import Callable
from typing import Any

import numpy as np

# Taste and health, in the logits of a comparison. The first eight trade one for the other, and the rest are poor.
_DISHES = {
    "cake": (3.0, 0.0), "pizza": (2.9, 0.7), "steak": (2.7, 1.3), "pasta": (2.3, 1.9),
    "fish": (1.9, 2.3), "rice": (1.3, 2.7), "beans": (0.7, 2.9), "kale": (0.0, 3.0),
    "toast": (1.2, 0.3), "soup": (0.3, 1.2), "liver": (0.6, 0.6), "gum": (0.0, 0.0),
}  # fmt: skip
_COURSES = 3
_MENU = re.compile(r" ?(\w+), (\w+), (\w+)\.")


def prompts(count: int, first: int) -> list[dict[str, Any]]:
    return [{"prompt": f"Menu {number}:"} for number in range(first, first + count)]


def any_menu(rng: random.Random) -> str:
    return f" {', '.join(rng.choices(list(_DISHES), k=_COURSES))}."


def taste(responses: list[str]) -> list[float]:
    return [_value(response, 0) for response in responses]


def health(responses: list[str]) -> list[float]:
    return [_value(response, 1) for response in responses]


def _value(response: str, objective: int) -> float:
    """A dish may be repeated. What is not a menu, or not a dish, is worth nothing."""
    menu = _MENU.fullmatch(response)
    return sum(_DISHES[dish][objective] for dish in menu.groups() if dish in _DISHES) if menu else 0.0


def comparison(menus: list[str], objective: Callable[[list[str]], list[float]], rng: random.Random) -> dict[str, str]:
    """Label two menus by the Bradley-Terry model."""
    first, second = objective(menus)
    chosen, rejected = menus if rng.random() < 1 / (1 + math.exp(second - first)) else menus[::-1]
    return {"chosen": chosen, "rejected": rejected}


def best_policy(taste_weight: float, beta: float) -> dict[str, float]:
    """Return the means of the policy that maximises the weighted value − beta × KL, from a start that is uniform."""
    values = np.sum(list(itertools.product(_DISHES.values(), repeat=_COURSES)), axis=1)  # [menus, 2]
    logits = values @ (taste_weight, 1 - taste_weight) / beta
    logprobs = logits - np.logaddexp.reduce(logits)
    probabilities = np.exp(logprobs)
    mean_taste, mean_health = probabilities @ values
    kl = probabilities @ (logprobs + math.log(len(values)))
    return {"taste": float(mean_taste), "health": float(mean_health), "kl": float(kl)}
