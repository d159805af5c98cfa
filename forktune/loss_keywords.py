"""The keywords of the built-in losses, and the values that each takes. Their defaults are in the signatures.

The losses and the config both check against this. It stands outside `losses/` so that the config can do so without
importing torch.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple


class Keyword(NamedTuple):
    meaning: str
    type: Any  # what a config must give. A caller from Python may also give a tensor.
    expected: str  # completes "beta must be ..."
    is_allowed: Callable[[Any], bool] = lambda value: True


def _is_positive(value: float) -> bool:
    return 0 < value < math.inf


def _is_not_negative(value: float) -> bool:
    return 0 <= value < math.inf


KEYWORDS = {
    "beta": Keyword(
        "The scale of the log-ratios. A higher one keeps the policy closer to the reference. For `jsd`, it is the "
        "teacher's share of the mixture, and must be below 1.",
        float,
        "a number greater than 0",
        _is_positive,
    ),
    "label_smoothing": Keyword(
        "The fraction of the labels that is taken to be flipped.",
        float,
        "at least 0 and below 0.5",
        lambda value: 0 <= value < 0.5,
    ),
    "reference_free": Keyword("Leaves the reference out of the loss, but not out of the metrics.", bool, "a boolean"),
    "simpo_gamma": Keyword("The margin by which the chosen answer should win.", float, "a number"),
    "discopop_tau": Keyword(
        "The temperature of the blend between the logistic and the exponential loss.",
        float,
        "a number greater than 0",
        _is_positive,
    ),
    "loss_type": Keyword(
        "Chooses `sigmoid` or `hinge`.", str, "'sigmoid' or 'hinge'", lambda value: value in ("sigmoid", "hinge")
    ),
    "desirable_weight": Keyword("The weight of a good answer's loss.", float, "at least 0", _is_not_negative),
    "undesirable_weight": Keyword("The weight of a bad answer's loss.", float, "at least 0", _is_not_negative),
    "media_weight": Keyword(
        "The weight of mDPO's preference for the real media.", float, "at least 0", _is_not_negative
    ),
    "anchor_weight": Keyword("The weight of mDPO's anchor.", float, "at least 0", _is_not_negative),
    "weights": Keyword(
        "A weight for the data's preference, and then one for each reward.",
        list[float],
        "a list with weights[0] greater than 0",
        lambda weights: len(weights) > 0 and weights[0] > 0,
    ),
}


# These take no keywords from the `loss` section: their clips are `ppo.clip` and `ppo.clip_high`.
POLICY_LOSSES = ("cispo", "clipped", "gspo")
